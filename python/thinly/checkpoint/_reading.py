"""Opening a checkpoint. Its files are mapped, so no size in a header leads to an allocation."""

import contextlib
import fcntl
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinly._paths import in_utf8
from thinly._printing import printable
from thinly._text import read_settings
from thinly.checkpoint import _checksums, _plain, folders
from thinly.checkpoint._manifest import METADATA_KEY, Manifest, decoded, object_in, parsed
from thinly.checkpoint._mapping import mapped
from thinly.checkpoint._names import (
    CONFIG,
    INDEX,
    PLAIN_FILE,
    PLAIN_INDEX,
    PLAIN_WEIGHTS,
    SHARD,
    PathLike,
    as_path,
    is_one_file,
)
from thinly.convert import UNMASKED, is_stand_in


class _PlainIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """An opened checkpoint.

    Attributes:
        who: The start of its error messages.
        files: Those that hold tensors.
        tensors: Views of the files, under every name that they have. Copy any that is to last.
        settings: The text of those JSON files beside them that the caller asked for.
        is_plain: Whether another library saved it. Then the model says which tensors are tied.
    """

    manifest: Manifest

    def __init__(self, who: str) -> None:
        self.who, self.is_plain = who, False
        self.files: list[Path] = []
        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, str] = {}
        self._mapped: list[tuple[str, dict[str, Tensor], dict[str, str]]] = []
        self._is_signed = False

    @classmethod
    def open(cls, caller: str, path: PathLike, settings: Collection[str] = ()) -> "Checkpoint":
        path = as_path(caller, path)
        self = cls(f"{caller}: {printable(path)}")
        if not path.exists():
            raise FileNotFoundError(f"{self.who}: there is no such file or folder")
        if path.is_dir():
            # A save may replace the files once they are mapped.
            with folders.locked(path, fcntl.LOCK_SH):
                self._open_folder(path, settings)
        elif path.is_file():
            self._open_file(path)
        else:
            raise ValueError(f"{self.who}: it is a pipe or a device; copy it to a file")
        self._restore_weights()
        return self

    @classmethod
    def of_files(cls, who: str, files: Iterable[Path], config: dict[str, Any]) -> "Checkpoint":
        """The files that transformers has found."""
        self = cls(who)
        self._open_plain(files, config)
        self._restore_weights()
        return self

    def stored(self) -> dict[str, Tensor]:
        """The tensors as the files name them."""
        return {name: t for _, tensors, _ in self._mapped for name, t in tensors.items()}

    def verify(self) -> None:
        """Reads every tensor, if the format has checksums."""
        for who, tensors, metadata in self._mapped if self._is_signed else ():
            _checksums.verify(who, tensors, metadata)

    def _restore_weights(self) -> None:
        """Undoes what was done to each layer's `weight` so that transformers cannot misread it."""
        for name, record in self.manifest.layers.items():
            key, unmasked = record.weight_key(name), record.unmasked_key(name)
            if record.is_packed and is_stand_in(self.tensors.get(key)):
                del self.tensors[key]
            elif not record.is_packed and unmasked in self.tensors:
                self.tensors[key] = self.tensors.pop(unmasked)

    def _open_file(self, path: Path) -> None:
        if path.name == INDEX or SHARD.fullmatch(path.name):
            raise ValueError(f"{self.who}: it is only a part of a checkpoint; pass its folder")
        metadata = self._map(self.who, path)
        if METADATA_KEY not in metadata:
            raise ValueError(
                f"{self.who}: thinly.save did not write it; "
                "use safetensors.torch.load_file and load_state_dict"
            )
        self._read_manifest(metadata[METADATA_KEY])
        self._add_tied()

    def _open_folder(self, folder: Path, settings: Collection[str]) -> None:
        files = folders.current_files(folder)
        if INDEX in files and files[INDEX].is_file():
            self._read_manifest(read_settings(files[INDEX]))
            rivals = sorted(filter(PLAIN_WEIGHTS.fullmatch, files))
            if rivals and (settings or self.manifest.transformers):
                raise ValueError(
                    f"{self.who}: it holds two models, and either may be the newer; delete "
                    f"{INDEX} and thinly-*.safetensors to keep the one in {rivals[0]}, "
                    "or else delete that one's files"
                )
            self._map_shards(files.get(name, folder / name) for name in self.manifest.shards)
            self._add_tied()
            if self.manifest.staging and (staging := folder / self.manifest.staging).is_dir():
                files |= {file.name: file for file in staging.iterdir()}
        else:
            if CONFIG in files and (shards := _plain_shards(self.who, folder, files)):
                self._open_plain(shards, object_in(self.who, files[CONFIG]))
            if not (self.is_plain and self.manifest.layers):
                raise FileNotFoundError(
                    f"{self.who}: it has no {INDEX}, and no sparse layer; "
                    "open a dense model with the library that saved it"
                )
        present = [name for name in settings if name in files and files[name].is_file()]
        self.settings = {name: read_settings(files[name]) for name in present}

    def _open_plain(self, files: Iterable[Path], config: dict[str, Any]) -> None:
        self.is_plain, self.manifest = True, _plain.stated_manifest(self.who, config)
        self._map_shards(files)
        self._is_signed = any(SHARD.fullmatch(file.name) for file in self.files)
        if not self._is_signed:
            # They would be those of an earlier save.
            self.manifest = Manifest(self.manifest.version, self.manifest.layers)
        self.manifest.transformers = str(config.get("transformers_version") or "")
        self._add_tied()
        _plain.translate(self.who, config, self.tensors)
        dtype = config.get("dtype") or config.get("torch_dtype")
        self.manifest.layers = _plain.layers_in(self.who, self.tensors, self.manifest.layers, dtype)

    def _read_manifest(self, text: str) -> None:
        self.manifest = Manifest.parse(self.who, decoded(f"{self.who}: the manifest", text))
        self._is_signed = self.manifest.version > 1

    def _add_tied(self) -> None:
        stored = dict(self.tensors)
        for name, source in self.manifest.tied.items():
            if source not in stored or name in stored:
                problem = "is stored too" if name in stored else "that tensor is missing"
                raise ValueError(f"{self.who}: {name!r} is tied to {source!r}, but {problem}")
            self.tensors[name] = stored[source]

    def _map_shards(self, files: Iterable[Path]) -> None:
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(f"{self.who}: the shard {printable(file.name)} is missing")
            self._map(f"{self.who}/{printable(file.name)}", file)

    def _map(self, who: str, file: Path) -> dict[str, str]:
        """Adds a file's tensors, and returns its metadata."""
        # safetensors reports a file that may not be read as a missing one.
        file.open("rb").close()
        try:
            with _on_the_cpu():
                tensors, metadata = mapped(file)
        except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{who}: it is truncated, damaged or not a safetensors file ({printable(error)})"
            ) from None
        if repeated := tensors.keys() & self.tensors.keys():
            raise ValueError(f"{who}: another shard holds {min(repeated)!r} too")
        self.tensors.update(tensors)
        self.files.append(file)
        self._mapped.append((who, tensors, metadata))
        return metadata


def _on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """A device's context slows every operation within it, so it is entered only if need be."""
    cpu = torch.device("cpu")
    return contextlib.nullcontext() if torch.get_default_device() == cpu else cpu


def _plain_shards(who: str, folder: Path, files: dict[str, Path]) -> list[Path]:
    """The safetensors files that transformers would read."""
    if PLAIN_FILE in files:
        return [files[PLAIN_FILE]]
    if PLAIN_INDEX not in files:
        return []
    index = parsed(f"{who}: {PLAIN_INDEX}", object_in(who, files[PLAIN_INDEX]), _PlainIndex)
    names = sorted(set(index.weight_map.values()))
    for name in names:
        if "/" in name or "\0" in name or not name.endswith(".safetensors"):
            raise ValueError(f"{who}: {PLAIN_INDEX} names {name!r}, which is no shard beside it")
    return [files.get(name, folder / name) for name in names]


def is_checkpoint(path: PathLike) -> bool:
    """Whether thinly saved this file or folder. It may still be damaged."""
    path = as_path("is_checkpoint", path)
    if not (is_one_file(path) and path.is_file()):
        return path.is_dir() and INDEX in folders.current_files(path)
    try:
        with in_utf8(path) as place, safe_open(place, "pt") as opened:
            return METADATA_KEY in (opened.metadata() or {})
    except SafetensorError:
        return False


def is_for_thinly(folder: Path) -> bool:
    """Whether a transformers model's folder is thinly's, or has sparse layers, whoever saved it."""
    if is_checkpoint(folder):
        return True
    who, files = printable(folder), folders.current_files(folder)
    marks = (".pattern_shape", ".compressed", f".{UNMASKED}", f"_proj_{UNMASKED}")
    for file in _plain_shards(who, folder, files):
        # The library that opens a damaged one will say so.
        with contextlib.suppress(SafetensorError, OSError), in_utf8(file) as place:
            with safe_open(place, "pt") as opened:
                names = opened.keys()
            if any(name.endswith(marks) for name in names):
                return True
    return False
