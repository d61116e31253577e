"""A model's folder as transformers can read it. It takes only UTF-8, in paths and in settings."""

import re
import shutil
import tempfile
import weakref
from pathlib import Path

from thinly._paths import is_utf8
from thinly._text import MOST_JSON_BYTES, read_settings

_SETTINGS = re.compile(r"(\w*config|tokenizer|vocab|\w*tokens\w*|.*\.index)\.json")


def folder_in_utf8(folder: Path, owner: object) -> Path:
    """The folder itself if it will do, and else a stand-in that lasts as long as `owner`."""
    entries = list(folder.absolute().iterdir())
    settings = [entry for entry in entries if _SETTINGS.fullmatch(entry.name) and entry.is_file()]
    recoded = {entry for entry in settings if not _is_plain_utf8(entry)}
    if is_utf8(folder) and not recoded:
        return folder
    stand_in = Path(tempfile.mkdtemp())
    weakref.finalize(owner, shutil.rmtree, stand_in, ignore_errors=True)
    for entry in entries:
        if entry in recoded:
            (stand_in / entry.name).write_text(read_settings(entry), encoding="utf-8")
        else:
            (stand_in / entry.name).symlink_to(entry)
    return stand_in


def _is_plain_utf8(file: Path) -> bool:
    """Of JSON, in which a zero byte shows a wider encoding."""
    if file.stat().st_size > MOST_JSON_BYTES:
        return False
    data = file.read_bytes()
    try:
        return b"\0" not in data and not data.decode().startswith("\ufeff")
    except UnicodeDecodeError:
        return False
