"""The MODEL argument: a folder or a Hugging Face name, saved by transformers or by thinly."""

import contextlib
import shutil
import sys
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinly import checkpoint, language
from thinly._paths import expanded
from thinly.checkpoint._manifest import INDEX
from thinly.checkpoint.pretrained import model_class_named
from thinly.cli.recoding import folder_in_utf8

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Source:
    """Reads no more than is asked for, so that mistakes show before any weight is downloaded.

    It builds only transformers' own classes, and so runs no code that comes with a model.
    """

    def __init__(self, name: str) -> None:
        self._hf, path = _transformers(), expanded(name)
        self.name = name
        self.folder = path if name and path.is_dir() else None
        if self.folder is not None:
            if not (path / "config.json").is_file():
                raise ValueError(f"{name} has no config.json, so it is not a transformers model")
        elif path.is_file():
            raise ValueError(f"{name} is a file; name a model's folder, with its config.json")
        elif not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ValueError(f"there is no folder {name!r}")
        else:
            with self._explained(f"{name} is no folder, and cannot be fetched from Hugging Face"):
                self._hf.utils.cached_file(name, "config.json")
                if self._file(INDEX):
                    from huggingface_hub import snapshot_download

                    self.folder = Path(snapshot_download(name))
        self.is_sparse = self.folder is not None and checkpoint.is_checkpoint(self.folder)
        if (
            self.folder is not None
            and self.is_sparse
            and any(self.folder.glob("model*.safetensors"))
        ):
            warnings.warn(f"{name} holds dense weights too; the packed ones are used", stacklevel=1)

    @cached_property
    def config(self) -> Any:
        with self._explained(f"cannot read the configuration of {self.name}"):
            return self._hf.AutoConfig.from_pretrained(self._place, trust_remote_code=False)

    @cached_property
    def model_class(self) -> Any:
        """The one that it was saved from, so that its head comes along."""
        config = self.config
        if not config.architectures:
            causal = type(config) in self._hf.MODEL_FOR_CAUSAL_LM_MAPPING
            classes = self._hf.MODEL_FOR_CAUSAL_LM_MAPPING if causal else self._hf.MODEL_MAPPING
            with self._explained(f"{self.name} does not name its model class"):
                return classes[type(config)]
        found = model_class_named(config.architectures[0])
        if found is None:
            raise ValueError(
                f"{self.name} is a {config.architectures[0]}, which transformers lacks"
            )
        return found

    @cached_property
    def tokenizer(self) -> Any:
        """None if the model comes without one."""
        names = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
        with self._explained(f"cannot load the tokenizer of {self.name}"):
            # Given no files, transformers would make up a tokenizer with no words.
            if not any(map(self._file, (*names, "tokenizer.model", "spiece.model"))):
                return None
            return self._hf.AutoTokenizer.from_pretrained(self._place, trust_remote_code=False)

    def model(self, device: torch.device, dtype: torch.dtype | None = None) -> Any:
        if self.folder is not None and self.is_sparse:
            model = checkpoint.from_pretrained(self.folder, device=device)
            # As in transformers, buffers such as rotary frequencies keep their precision.
            for parameter in model.parameters():
                if dtype is not None and parameter.is_floating_point():
                    parameter.data = parameter.data.to(dtype)
            return model
        cls = self.model_class
        with self._explained(f"cannot load {self.name}"):
            model, notes = cls.from_pretrained(
                self._place, config=self.config, dtype=dtype or "auto", output_loading_info=True
            )
        if any(key.endswith(".pattern_shape") for key in notes["unexpected_keys"]):
            raise ValueError(
                f"{self.name} is a pruned model that transformers saved, as its Trainer does; "
                "save it with thinly.save_pretrained"
            )
        if missing := sorted(notes["missing_keys"]):
            warnings.warn(
                f"{self.name} lacks {len(missing)} of its tensors, such as {missing[0]}; "
                "they are random",
                stacklevel=1,
            )
        return model.to(device)

    def windows(
        self, text: str, context: int | None, limit: int | None = None, closed: bool = False
    ) -> list[Tensor]:
        """The text as this model reads it."""
        if self.model_class.main_input_name != "input_ids":
            raise ValueError(f"{self.name} is a {self.model_class.__name__}, which reads no text")
        if self.tokenizer is None:
            raise ValueError(f"{self.name} has no tokenizer; save one into its folder")
        context = language.context_of(self.config, self.tokenizer, context)
        tokens = language.tokenize(self.tokenizer, text, limit)
        known = getattr(self.config.get_text_config(), "vocab_size", None)
        if known and (tokens >= known).any():
            raise ValueError(
                f"the tokenizer of {self.name} has more than the model's {known} words"
            )
        return language.windows(self.tokenizer, tokens, context, closed)

    def save_companions(self, folder: Path) -> None:
        """What prepares the model's input: its tokenizer, or its settings for images or sound."""
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        for name in PROCESSOR_FILES:
            if found := self._file(name):
                shutil.copyfile(found, folder / name)

    @cached_property
    def _place(self) -> str:
        return self.name if self.folder is None else str(folder_in_utf8(self.folder, self))

    def _file(self, name: str) -> str | None:
        try:
            return self._hf.utils.cached_file(self._place, name)
        except OSError:
            return None

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        """transformers raises errors of many types, with advice that does not apply here."""
        try:
            yield
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(f"{what}: {cause}") from error


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError(
            "this command needs transformers: run `pip install transformers`"
        ) from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
