"""Texts and chats, from anywhere in which tokens can be taken without tokenizing the rest."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from thinly.language.tokens import tokenize

_STRIDE = 128
_ROLES = {"human": "user", "gpt": "assistant"}


class Corpus:
    """Its parts are running texts, and columns whose rows are each a text or a chat."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        # The places at which a stretch can start: each row, and every so many characters.
        self._sizes = [-(-len(p) // _STRIDE) if isinstance(p, str) else len(p) for p in parts]

    def tokens(self, tokenizer: Any, limit: int | None = None) -> Tensor:
        """All of them, or the first `limit`."""
        return tokenize(tokenizer, self._texts(tokenizer, 0, sum(self._sizes)), limit)

    def stretches(self, tokenizer: Any, count: int, length: int) -> Tensor | None:
        """(count, length) tokens that do not overlap, evenly from all over. None if too few."""
        found, places = [], sum(self._sizes)
        for start, stop in pairwise(index * places // count for index in range(count + 1)):
            found.append(tokenize(tokenizer, self._texts(tokenizer, start, stop), length))
            if len(found[-1]) < length:
                return None
        return torch.stack(found)

    def _texts(self, tokenizer: Any, start: int, stop: int) -> Iterator[str]:
        for part, size in zip(self._parts, self._sizes, strict=True):
            for place in range(max(start, 0), min(stop, size)):
                if isinstance(part, str):
                    yield part[place * _STRIDE : (place + 1) * _STRIDE]
                elif row := part[place]:
                    text = _chat(tokenizer, row) if isinstance(row, list) else str(row)
                    yield text.replace("\r\n", "\n").removesuffix("\n") + "\n"
            start, stop = start - size, stop - size


def _chat(tokenizer: Any, turns: list[Any]) -> str:
    if not all(isinstance(turn, Mapping) for turn in turns):
        return "\n".join(str(turn) for turn in turns if turn)
    if not tokenizer.chat_template:
        raise ValueError(
            "the data holds chats, but the tokenizer has no chat template; "
            "use an instruction-tuned model, or plain text"
        )
    messages = list(map(_message, turns))
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:
        raise ValueError(f"the tokenizer's chat template refuses a chat: {error}") from error
    # A window gets the tokens that open a text in any case.
    opens = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return text.removeprefix(tokenizer.bos_token) if opens else text


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    # Arrow gives every turn the keys that any has.
    own = {key: value for key, value in turn.items() if value is not None}
    if "from" not in own:
        return own
    if "value" not in own or not isinstance(own["from"], str):
        raise ValueError('a turn of a chat in the data needs a name in "from", and a "value"')
    return {"role": _ROLES.get(own["from"], own["from"]), "content": own["value"]}
