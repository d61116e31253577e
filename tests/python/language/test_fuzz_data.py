"""Damaged and odd data files. Each gives tokens, or is refused in words that name it."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest

from fuzzing import fuzz
from thinly import language

pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from tiny_models import letter_tokenizer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*is not Unicode")

TURNS = [{"role": "user", "content": "hi"}], [{"from": "human", "value": "hi"}]
CELLS = ["plain text", "a naïve\ncafé; 'b', \"c\"", ["one", "two"], *TURNS]
ODD = [None, "", "\0", "\ud800", "\x1b[2J", 7, 0.5, True, [], [None], [[]], {}, {"text": "a"}]
ODD += [[{"from": "gpt"}], [{"role": None}], [TURNS[0][0], TURNS[1][0]], [TURNS[0][0], None]]
KEYS = ["text", "messages", "id", "", " Text", "\x1b[2J", "a.b"]
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def random_rows(rng):
    usual = {key: rng.choice(CELLS) for key in rng.sample(KEYS, rng.randint(1, 3))}
    rows = [dict(usual) for _ in range(rng.randint(1, 5))]
    for _ in range(rng.choice([0, 1, 3])):
        rng.choice(rows)[rng.choice([*usual, rng.choice(KEYS)])] = rng.choice(ODD)
    return rows


def written(rng, kind, rows):
    if kind == ".parquet":
        plain = [{"id": index, "text": json.dumps(row)} for index, row in enumerate(rows)]
        datasets.Dataset.from_list(plain).to_parquet(stream := io.BytesIO())
        return stream.getvalue()
    text = io.StringIO()
    if kind == ".csv":
        keys = list(dict.fromkeys(key for row in rows for key in row))
        writer = csv.writer(text, delimiter=rng.choice(",;\t"))
        cells = ([str(row.get(key, "")).replace("\0", "") for key in keys] for row in rows)
        writer.writerows([keys, *cells])
    elif kind == ".json":
        json.dump(rng.choice([rows, rows, rows[0], [*rows[0].values()]]), text)
    else:
        text.writelines(f"{json.dumps(row) if kind == '.jsonl' else row}\n" for row in rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), "replace")


def damaged(rng, data):
    data, place = bytearray(data), rng.randrange(len(data))
    how = rng.randrange(3)
    if how == 0:
        del data[max(place, 1) :]
    elif how == 1:
        data[place] ^= 1 << rng.randrange(8)
    else:
        data[place:place] = rng.choice([b"\0", b'"', b"\n", b"[" * 2000, b"\xff\xfe"])
    return bytes(data)


def test_data_files(tmp_path):
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role + m.content }}{% endfor %}"

    def case(rng):
        kind = rng.choice([".txt", ".jsonl", ".jsonl", ".json", ".csv", ".parquet"])
        packing = rng.choice(["", "", *PACKERS])
        data = written(rng, kind, random_rows(rng))
        data = PACKERS[packing](damaged(rng, data) if rng.random() < 0.4 else data)
        file = tmp_path / f"data{kind}{packing}"
        file.write_bytes(damaged(rng, data) if rng.random() < 0.15 else data)
        try:
            with language.read_corpus(file) as corpus:
                tokens = corpus.tokens(tokenizer)
        except ValueError as error:
            message = str(error)
            if file.name not in message and "chat" not in message:
                raise
            assert message.replace("\n", "").isprintable(), repr(message)
            return "refused"
        assert all(0 <= token < len(tokenizer) for token in tokens.tolist())
        return "read"

    assert fuzz(case, 50).keys() == {"read", "refused"}
