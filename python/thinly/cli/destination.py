"""The --out folder: checked before the work starts, and filled only when the work is done."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from thinly._paths import in_utf8
from thinly.checkpoint._manifest import INDEX, SHARD
from thinly.cli.source import PROCESSOR_FILES

_STAGING = ".thinly-out-"
_WEIGHTS = re.compile(
    rf"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|{SHARD.pattern}"
)
_SETTINGS = {
    INDEX,
    *PROCESSOR_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
}


@contextlib.contextmanager
def staged(out: Path, overwrite: bool, source: Path | None) -> Iterator[Path]:
    """Gives an empty folder to write to. If all goes well, its files then move to `out`."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out is {out}, which is a file; name a folder")
    if source is not None and out.exists() and out.samefile(source):
        raise ValueError(f"--out is {out}, which is the model's own folder; choose another")
    if _contents(out) and not overwrite:
        raise ValueError(f"{out} is not empty; choose another --out, or pass --overwrite")

    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    staging = None
    try:
        try:
            out.mkdir(parents=True, exist_ok=True)
            staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=out))
        except OSError as error:
            raise ValueError(f"cannot write to {out}: {error.strerror}") from None
        (staging / "model").mkdir()
        with in_utf8(staging.absolute() / "model") as folder:
            yield folder
    except BaseException:
        if staging is not None:
            shutil.rmtree(staging, ignore_errors=True)
        with contextlib.suppress(OSError):
            for folder in created:
                folder.rmdir()
        raise
    if _contents(out) and not overwrite:
        raise ValueError(f"something else has filled {out}, so the result is in {staging}/model")
    _move(staging / "model", out)
    shutil.rmtree(staging)


def _contents(folder: Path) -> list[Path]:
    """Apart from what a run that was killed has left."""
    entries = folder.iterdir() if folder.exists() else []
    return [entry for entry in entries if not entry.name.startswith(_STAGING)]


def _move(staging: Path, out: Path) -> None:
    """The rest of an older model goes, or a loader might take it for the new one's."""
    new = {entry.name for entry in staging.iterdir()}
    had_model = (out / "config.json").exists() or (out / INDEX).exists()
    old = {entry.name for entry in _contents(out)} if had_model else set()
    # An index comes after the shards that it names.
    for name in sorted(new, key=lambda name: name.endswith(".json")):
        if (staging / name).is_file():
            # safetensors makes its files private, whatever the umask.
            with contextlib.suppress(OSError):
                (staging / name).chmod(staging.stat().st_mode & 0o666)
        elif (out / name).is_dir():
            shutil.rmtree(out / name)
        (staging / name).replace(out / name)
    for name in old - new:
        if name in _SETTINGS or _WEIGHTS.fullmatch(name):
            (out / name).unlink()
