"""The column of text in a table, through the datasets library."""

import contextlib
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinly._printing import printable
from thinly._text import UNPACKERS, text_in

KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_USUAL = ("text", "messages", "conversations", "conversation", "content", "document", "sentence")
_SEPARATORS = ",;\t|"
# It is in no text, so each line of a CSV with one column stays whole.
_NO_SEPARATOR = "\x1f"


def in_file(file: Path, kind: str, column: str | None, encoding: str | None, folder: Path) -> Any:
    """Its rows, mapped from `folder`. These readers, unlike load_dataset, use no network."""
    name, tables = printable(file), _datasets().Dataset
    # Under a plain name, because the library takes a path for a glob.
    plain = folder / f"table{kind}"
    settings: dict[str, Any] = {"cache_dir": str(folder)}
    folder.mkdir()
    if kind in (".parquet", ".arrow"):
        with _explained(f"cannot read {name}"):
            _unpack(file, plain)
            if kind == ".arrow":
                table = tables.from_file(str(plain))
            else:
                table = tables.from_parquet(str(plain), **settings)
        return _column(name, table, column)

    with open(plain, "w", encoding="utf-8") as copy:
        copy.writelines(text_in(file, encoding))
    with open(plain, encoding="utf-8") as lines:
        header = next((line for line in lines if line.strip()), None)
    if header is None:
        return []
    if kind not in (".csv", ".tsv"):
        with _explained(f"{name} is not a list of JSON records"):
            table = tables.from_json(str(plain), **settings)
        return _column(name, table, column)
    separator = max(_NO_SEPARATOR + _SEPARATORS, key=header.count)
    # Excel names the separator on a line above the headings.
    settings["skiprows"] = int(header.strip().lower() == f"sep={separator}")
    with _explained(f"{name} is not a table under one line of headings"), warnings.catch_warnings():
        # pandas only warns when it drops the cells that have no heading.
        warnings.filterwarnings("error", "Length of header")
        table = tables.from_csv(
            str(plain), sep=separator, index_col=False, keep_default_na=False, **settings
        )
    # One column may as well be a title above the headings.
    return _column(name, table, column, may_guess=separator != _NO_SEPARATOR)


def by_name(text: str, column: str | None, for_scoring: bool) -> Any:
    """A data set of the Hugging Face hub, as NAME, NAME:SUBSET or NAME:SUBSET:SPLIT."""
    name, subset, split = [*text.split(":"), "", ""][:3]
    datasets = _datasets()
    with _explained(f"{name} is no file or folder, and cannot be fetched as NAME:SUBSET:SPLIT"):
        table = datasets.load_dataset(name, subset or None, split=split or None)
    if not split:
        wanted = ("test", "validation") if for_scoring else ("train",)
        splits = [each for each in wanted if each in table] or list(table)
        table = table[splits[0]]
    return _column(text, table, column)


def _column(name: str, table: Any, asked: str | None, may_guess: bool = True) -> Any:
    # Pictures and sound beside the text would be decoded, for nothing.
    media = (_datasets().Image, _datasets().Audio)
    keys = [key for key, kind in table.features.items() if not isinstance(kind, media)]
    start = table.select_columns(keys)[:100]
    textual = [key for key, rows in start.items() if any(map(_is_text, rows))]
    plain = {key.strip().lower(): key for key in textual}
    if asked is not None:
        found = asked if asked in textual else plain.get(asked.strip().lower())
    else:
        only = textual[0] if len(textual) == 1 and may_guess else None
        found = next((plain[key] for key in _USUAL if key in plain), only)
    if found is None:
        listing = ", ".join(map(repr, table.column_names))
        if not textual:
            raise ValueError(f"{name} has no column of text or chats, only {listing}")
        fault = (
            "which holds the text" if asked is None else f"one with text, which {asked!r} is not"
        )
        raise ValueError(f"{name} has the columns {listing}; say with --column {fault}")
    return _Column(table.select_columns(found), found)


class _Column:
    def __init__(self, table: Any, key: str) -> None:
        self._table, self._key = table, key

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, row: int) -> Any:
        return self._table[row][self._key]


def _is_text(value: Any) -> bool:
    """Or a list of texts, or a chat."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and first is not value:
        return first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"}
    return isinstance(first, str) and bool(first.strip())


def _unpack(file: Path, plain: Path) -> None:
    if unpacker := UNPACKERS.get(file.suffix.lower()):
        with unpacker(file, "rb") as source, open(plain, "wb") as copy:
            shutil.copyfileobj(source, copy)
    else:
        plain.symlink_to(file.resolve(strict=True))


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """The library wraps errors of many types in one that says nothing, and logs them too."""
    logging = _datasets().logging
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        words = printable(" ".join(str(cause).split()))
        raise ValueError(f"{what}: {words or type(cause).__name__}") from error
    finally:
        logging.set_verbosity(level)


def _datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise ValueError("tables and data sets need datasets: run `pip install datasets`") from None
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets
