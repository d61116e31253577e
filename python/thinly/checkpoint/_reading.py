"""Opening a checkpoint. Its files are mapped, so no size in a header leads to an allocation."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinly._paths import in_utf8
from thinly._printing import printable
from thinly._text import read_settings
from thinly.checkpoint._manifest import (
    INDEX,
    METADATA_KEY,
    SHARD,
    Manifest,
    PathLike,
    as_path,
    is_one_file,
)


class Checkpoint:
    """An opened checkpoint.

    Attributes:
        who: The start of its error messages.
        files: Those that hold tensors.
        tensors: Views of the files, under every name that they have. Copy any that is to last.
    """

    def __init__(self, caller: str, path: PathLike) -> None:
        self.path = as_path(caller, path)
        self.who = f"{caller}: {printable(self.path)}"
        self.tensors: dict[str, Tensor] = {}
        if not self.path.exists():
            raise FileNotFoundError(f"{self.who}: there is no such file or folder")
        if self.path.is_dir():
            self._open_folder()
        elif self.path.is_file():
            self._open_file()
        else:
            raise ValueError(f"{self.who}: it is a pipe or a device; copy it to a file")
        stored = dict(self.tensors)
        for name, source in self.manifest.tied.items():
            if source not in stored or name in stored:
                problem = "is stored too" if name in stored else "that tensor is missing"
                raise ValueError(f"{self.who}: {name!r} is tied to {source!r}, but {problem}")
            self.tensors[name] = stored[source]

    def companion(self, name: str) -> Path:
        """A file that was saved with a folder's tensors, even if that save stopped half way."""
        staged = self.path / self.manifest.staging / name
        return staged if staged.exists() else self.path / name

    def _open_file(self) -> None:
        if self.path.name == INDEX or SHARD.fullmatch(self.path.name):
            raise ValueError(f"{self.who}: it is only a part of a checkpoint; pass its folder")
        self.files = [self.path]
        metadata = self._map(self.who, self.path)
        if METADATA_KEY not in metadata:
            raise ValueError(
                f"{self.who}: thinly.save did not write it; "
                "use safetensors.torch.load_file and load_state_dict"
            )
        self.manifest = Manifest.from_json(self.who, metadata[METADATA_KEY], of_folder=False)

    def _open_folder(self) -> None:
        index = self.path / INDEX
        if not index.is_file():
            raise FileNotFoundError(
                f"{self.who}: it has no {INDEX}, so thinly has not saved a model in it; "
                "open a dense model with the library that saved it"
            )
        self.manifest = Manifest.from_json(self.who, read_settings(index), of_folder=True)
        self.files = [self.path / name for name in self.manifest.shards]
        for file in self.files:
            if not file.is_file():
                raise FileNotFoundError(f"{self.who}: the shard {file.name} is missing")
            self._map(f"{self.who}/{file.name}", file)

    def _map(self, who: str, file: Path) -> dict[str, str]:
        """Adds a file's tensors, and returns its metadata."""
        # safetensors reports a file that may not be read as a missing one.
        file.open("rb").close()
        try:
            # This checks every offset and shape in the header against the file's length.
            with in_utf8(file) as place, safe_open(place, "pt") as opened:
                names, metadata = opened.keys(), opened.metadata()
                tensors = {name: opened.get_tensor(name) for name in names}
        except (SafetensorError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{who}: it is truncated, damaged or not a safetensors file ({printable(error)})"
            ) from None
        if repeated := tensors.keys() & self.tensors.keys():
            raise ValueError(f"{who}: another shard holds {min(repeated)!r} too")
        self.tensors.update(tensors)
        return metadata or {}


def is_checkpoint(path: PathLike) -> bool:
    """Whether thinly saved this file or folder. It may still be damaged."""
    path = as_path("is_checkpoint", path)
    if not (is_one_file(path) and path.is_file()):
        return (path / INDEX).is_file()
    try:
        with in_utf8(path) as place, safe_open(place, "pt") as opened:
            return METADATA_KEY in (opened.metadata() or {})
    except SafetensorError:
        return False
