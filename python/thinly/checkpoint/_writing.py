"""Writing a checkpoint so that one rename replaces the old one, and nothing else touches it."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from thinly._paths import in_utf8
from thinly.checkpoint._manifest import INDEX, METADATA_KEY, SHARD, STAGING, Manifest

# Writes further files into the folder that it is given.
Companions = Callable[[Path], None]


def write_file(path: Path, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but a name like that means one file")
    path = path.resolve()
    prefix = f".{path.name[:50]}"
    with _turn_in(path.parent):
        _remove_stagings(path.parent, prefix)
        staging = path.parent / f"{prefix}.thinly-{secrets.token_hex(8)}"
        staging.mkdir()
        try:
            _write_tensors(staging / "new", tensors, {METADATA_KEY: manifest.to_json()})
            _settle(staging / "new", like=path)
            os.replace(staging / "new", path)
            _flush(path.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_folder(
    folder: Path,
    manifest: Manifest,
    tensors: dict[str, Tensor],
    shard_bytes: int,
    companions: Companions | None,
) -> None:
    """Each save's shards have new names, so the old index stays true until it is replaced."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; end the path in .safetensors to write one")
    token, groups = secrets.token_hex(8), _in_shards(tensors, shard_bytes)
    names = [f"thinly-{token}-{number:05}.safetensors" for number in range(1, len(groups) + 1)]
    staging = folder / f".thinly-{token}"
    with _turn_in(folder):
        try:
            staging.mkdir()
            if companions is not None:
                companions(staging)
            for name, group in zip(names, groups, strict=True):
                _write_tensors(staging / name, group, {})
            index = replace(manifest, shards=names, staging=staging.name).to_json()
            (staging / INDEX).write_text(index, encoding="utf-8")
            for file in staging.iterdir():
                _settle(file, like=folder / (INDEX if file.name in names else file.name))
            for name in names:
                os.replace(staging / name, folder / name)
            _flush(staging)
            _flush(folder)
            os.replace(staging / INDEX, folder / INDEX)
            _flush(folder)
        finally:
            _tidy(folder, staging, names)


def _tidy(folder: Path, staging: Path, shards: list[str]) -> None:
    """Finishes the save if its index is in place, and else undoes it."""
    index = folder / INDEX
    if index.is_file() and staging.name.encode() in index.read_bytes():
        for file in list(staging.iterdir()):
            os.replace(file, folder / file.name)
        _flush(folder)
        _remove_stagings(folder)
        unused = [file.name for file in folder.iterdir() if SHARD.fullmatch(file.name)]
        # Read again, because the lock does not reach other machines.
        named = index.read_bytes()
        unused = [name for name in unused if name.encode() not in named]
    else:
        shutil.rmtree(staging, ignore_errors=True)
        unused = shards
    for name in unused:
        (folder / name).unlink(missing_ok=True)


def _in_shards(tensors: dict[str, Tensor], shard_bytes: int) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > shard_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _write_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        # safetensors refuses views of one allocation.
        plain[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    try:
        with in_utf8(file.parent) as folder:
            save_file(plain, folder / file.name, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(str(error)) from None


@contextlib.contextmanager
def _turn_in(folder: Path) -> Iterator[None]:
    """Makes the folder, and holds it against other saves. If one fails, a new folder goes again."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    except BaseException:
        if created and not any(folder.iterdir()):
            folder.rmdir()
        raise
    finally:
        os.close(descriptor)


def _remove_stagings(folder: Path, prefix: str = "") -> None:
    """Killed saves leave them behind."""
    for entry in list(folder.iterdir()):
        if entry.name.startswith(prefix) and STAGING.fullmatch(entry.name[len(prefix) :]):
            shutil.rmtree(entry, ignore_errors=True)


def _settle(file: Path, like: Path) -> None:
    """Puts it on the disk, with the permissions of the file that it replaces, or the usual ones."""
    # The staging folder was made under the umask, which cannot be read without changing it.
    mode = (like if like.exists() else file.parent).stat().st_mode & 0o666
    _flush(file)
    with contextlib.suppress(OSError):
        file.chmod(mode)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Not every file system can flush a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)
