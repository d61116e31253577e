"""Text for transformers' models, as the command line and the examples prepare and score it."""

from thinly._text import read_text
from thinly.language.scoring import perplexity
from thinly.language.tokens import context_of, spread, tokenize, windows

__all__ = ["context_of", "perplexity", "read_text", "spread", "tokenize", "windows"]
