"""The --data option, as inputs for one model."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinly import language
from thinly._paths import expanded
from thinly._progress import progress
from thinly.cli.source import Source

Inputs = dict[str, Any]

# One part in so many is held out, up to so many windows or files.
_HELD_ONE_IN, _MOST_HELD = 8, 32
# Far more than any text has, so that --tokens reads only the start of a huge file.
_MOST_CHARACTERS_PER_TOKEN = 1000
_MOST_TRANSCRIBED = 128


@dataclass
class Portions:
    """`lessons` are for distillation, and may share inputs with `calibration`."""

    calibration: list[Inputs]
    held_out: list[Inputs]
    lessons: list[Inputs] = field(default_factory=list)


class Data:
    def __init__(
        self,
        source: Source,
        path: Path,
        column: str | None,
        encoding: str | None,
        context: int | None,
    ) -> None:
        self._source, self._path, self._asked = source, expanded(path), context
        self._reading: dict[str, Any] = {"column": column, "encoding": encoding}
        self._input: str = source.model_class.main_input_name
        self.is_text = self._input == "input_ids"
        if not self.is_text and not language.reads_media(self._input):
            raise ValueError(
                f"{source.name} takes {self._input}, which --data cannot give; call thinly.prune"
            )
        self._two_sided = source.config.is_encoder_decoder
        self.predicts_text = (
            self.is_text and not self._two_sided and source.model_class.can_generate()
        )

    def for_pruning(self, samples: int, lesson_tokens: int) -> Portions:
        held = min(math.ceil(samples / _HELD_ONE_IN), _MOST_HELD)
        if self.is_text:
            return self._text_for_pruning(samples, held, lesson_tokens)
        files = language.media_files(self._path, self._input)
        if lesson_tokens:
            raise ValueError("--distil-tokens counts text; for other data, call thinly.distil")
        if len(files) < 2:
            raise ValueError(f"{self._path} is too little data; give a folder of many files")
        files = language.spread(files, samples + held)
        rest, apart = _held_out(files, min(held, math.ceil(len(files) / _HELD_ONE_IN)))
        return Portions(self._media(rest), self._media(apart))

    def for_scoring(self, limit: int | None) -> list[Inputs]:
        if not self.is_text:
            return self._media(language.media_files(self._path, self._input)[:limit])
        most = limit and limit * _MOST_CHARACTERS_PER_TOKEN
        with language.read_corpus(self._path, for_scoring=True, most=most, **self._reading) as text:
            return self._windows(text.tokens(self._tokenizer, limit))

    def complete(self, inputs: list[Inputs], dense: Any) -> None:
        """Gives pictures and sound the model's dtype, and its decoder what the model writes."""
        for each in [] if self.is_text else progress(inputs, "Preparing the inputs"):
            each |= {key: x.to(dense.dtype) for key, x in each.items() if x.is_floating_point()}
            if self._two_sided and dense.can_generate():
                given = {key: x.to(dense.device) for key, x in each.items()}
                most = min(
                    _MOST_TRANSCRIBED, getattr(dense.config, "max_target_positions", 512) // 2
                )
                written = dense.generate(**given, max_length=most, return_dict_in_generate=True)
                each["decoder_input_ids"] = written["sequences"].cpu()
            elif self._two_sided and hasattr(dense.config, "decoder_start_token_id"):
                each["decoder_input_ids"] = torch.tensor([[dense.config.decoder_start_token_id]])

    def amount(self, inputs: list[Inputs]) -> str:
        count = sum(each["input_ids"].numel() for each in inputs) if self.is_text else len(inputs)
        return f"{count:,} {'token' if self.is_text else 'file'}{'s' * (count != 1)}"

    def _text_for_pruning(self, samples: int, held: int, lesson_tokens: int) -> Portions:
        special = len(self._windows(torch.zeros(1, dtype=torch.int64))[0]["input_ids"][0]) - 1
        room = self._context - special
        lessons = math.ceil(lesson_tokens / room)
        with language.read_corpus(self._path, **self._reading) as text:
            stretches = text.stretches(self._tokenizer, max(samples, lessons) + held, room)
            if stretches is not None:
                rest, apart = map(torch.cat, _held_out(list(stretches), held))
            else:
                tokens = text.tokens(self._tokenizer)
                cut = len(tokens) - min(held * room, len(tokens) // _HELD_ONE_IN)
                rest, apart = tokens[:cut], tokens[cut:]
        # With fewer tokens than a layer has inputs, most of its weights could be anything.
        width = getattr(self._source.config.get_text_config(), "hidden_size", 0)
        if len(rest) < (needed := max(width, lesson_tokens, 2 * _HELD_ONE_IN)):
            use = "--distil-tokens" if needed == lesson_tokens else "this model"
            cause = (
                f"{self._path} is too little data: {len(rest):,} tokens beside those held out"
                if stretches is None
                else f"--samples and --context take only {len(rest):,} tokens"
            )
            raise ValueError(f"{cause}, but {use} needs at least {needed:,}")
        windows = self._windows(rest)
        taught = language.spread(windows, lessons)
        order = torch.randperm(len(taught), generator=torch.Generator().manual_seed(0))
        return Portions(
            language.spread(windows, samples), self._windows(apart), [taught[i] for i in order]
        )

    def _windows(self, tokens: Tensor) -> list[Inputs]:
        source = self._source
        known = getattr(source.config.get_text_config(), "vocab_size", None)
        if known and (tokens >= known).any():
            raise ValueError(
                f"the tokenizer of {source.name} has more than the model's {known} words"
            )
        names = ["input_ids"]
        if self._two_sided:  # For want of targets, a decoder is given the same text.
            names.append("labels" if source.model_class.can_generate() else "decoder_input_ids")
        # A text that a causal model reads does not end with its window.
        windows = language.windows(self._tokenizer, tokens, self._context, not self.predicts_text)
        return [dict.fromkeys(names, window[None]) for window in windows]

    def _media(self, files: list[Path]) -> list[Inputs]:
        if (processor := self._source.processor) is None:
            raise ValueError(f"{self._source.name} has no processor; save one into its folder")
        return [language.media_input(processor, f) for f in progress(files, "Reading the files")]

    @property
    def _tokenizer(self) -> Any:
        if self._source.tokenizer is None:
            raise ValueError(f"{self._source.name} has no tokenizer; save one into its folder")
        return self._source.tokenizer

    @property
    def _context(self) -> int:
        return language.context_of(self._source.config, self._tokenizer, self._asked)


def _held_out(parts: list[Any], count: int) -> tuple[list[Any], list[Any]]:
    """The rest, and `count` of them from all over."""
    apart = {(2 * index + 1) * len(parts) // (2 * count) for index in range(count)}
    return [x for at, x in enumerate(parts) if at not in apart], [parts[at] for at in sorted(apart)]
