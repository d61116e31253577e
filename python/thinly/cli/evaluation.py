"""`thinly eval`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from thinly import language
from thinly._paths import expanded
from thinly.cli import options
from thinly.cli.source import Source

# Far more than any text has, so that --tokens reads only the start of a huge file.
_MOST_CHARACTERS_PER_TOKEN = 1000


def evaluate(
    model: options.ModelArgument,
    data: Annotated[Path, typer.Option(help="A text file to score.")],
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Score only so many tokens, from the start.")
    ] = None,
    context: options.ContextOption = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Measure the perplexity of a causal language model, pruned or dense."""
    where = options.chosen_device(device)
    limit = None if tokens is None else tokens * _MOST_CHARACTERS_PER_TOKEN
    text, source = language.read_text(expanded(data), limit), Source(model)
    if source.config.is_encoder_decoder or not source.model_class.can_generate():
        raise ValueError(
            f"{model} is a {source.model_class.__name__}, "
            "but a perplexity needs a causal language model"
        )
    windows = source.windows(text, context, tokens)
    result = language.perplexity(source.model(where, options.chosen_dtype(dtype)), windows)
    if math.isnan(result):
        raise ValueError(f"{model} gives NaN; if it is in fp16, try --dtype fp32")
    scored = sum(len(window) - 1 for window in windows)
    options.new_console().print(
        f"Perplexity {result:.3f} on {scored:,} tokens, in windows of {len(windows[0]):,}."
    )
