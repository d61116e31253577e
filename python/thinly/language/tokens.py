"""Cutting text into windows of tokens."""

from typing import Any

import torch
from torch import Tensor

_LONGEST_DEFAULT = 2048
# A tokenizer takes some hundred times the room of the text that it is given.
_CHARACTERS_AT_ONCE = 2_000_000


def context_of(config: Any, tokenizer: Any, asked: int | None = None) -> int:
    """The tokens in a window: as asked, or else the most that the model takes, up to 2048."""
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if asked is None:
        return min(
            size for size in (most, tokenizer.model_max_length, _LONGEST_DEFAULT) if size > 0
        )
    if asked > most > 0:
        raise ValueError(f"the context is {asked} tokens, but the model takes at most {most}")
    return asked


def tokenize(tokenizer: Any, text: str, limit: int | None = None) -> Tensor:
    """The text's tokens, or the first `limit` of them, with no special ones added."""
    parts = [torch.zeros(0, dtype=torch.int64)]
    start = count = 0
    while start < len(text) and (limit is None or count < limit):
        end = start + _CHARACTERS_AT_ONCE
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        ids = tokenizer(text[start:end], add_special_tokens=False, verbose=False)["input_ids"]
        parts.append(torch.tensor(ids, dtype=torch.int64))
        start, count = end, count + len(ids)
    return torch.cat(parts)[:limit]


def windows(tokenizer: Any, tokens: Tensor, context: int, closed: bool = False) -> list[Tensor]:
    """Consecutive windows of `context` tokens. The last may be shorter.

    Each opens with the special tokens that the tokenizer starts a text with, and if `closed` ends
    with those that it ends one with.
    """
    sample = tokenizer("a", return_special_tokens_mask=True)
    ids, special = (
        torch.tensor(sample["input_ids"], dtype=torch.int64),
        sample["special_tokens_mask"],
    )
    opening = ids[: special.index(0)]
    closing = ids[len(ids) - (special[::-1].index(0) if closed else 0) :]
    room = context - len(opening) - len(closing)
    if room < 1:
        raise ValueError(f"a context of {context} leaves no room beside the special tokens")
    return [torch.cat([opening, part, closing]) for part in tokens.split(room) if len(part)]


def spread(parts: list[Tensor], count: int) -> list[Tensor]:
    """At most `count` of the windows, evenly from all over the text."""
    count = min(count, len(parts))
    return [parts[index * len(parts) // count] for index in range(count)]
