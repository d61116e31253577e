"""thinly demo and thinly bench."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from thinly import cli
from thinly._timer import Timer
from thinly.bench import checks, shape
from thinly.bench.cases import BenchmarkError, Case
from thinly.bench.suites import SUITES
from thinly.demo import show, text, training


@pytest.fixture
def command(command, monkeypatch):
    monkeypatch.setattr(cli.benchmarking, "Timer", lambda device: Timer(device, 0.001, 1))
    monkeypatch.setitem(training.SIZES, "cuda", training.SIZES["cpu"])
    return command


def test_the_demo_trains_both_models(command, tmp_path, device):
    result = command("demo", "--steps", "30", "--device", device.type)
    assert result.error == 0
    for name in ("dense", "2:4"):
        loss = re.search(rf"^{name} +([\d.]+) +[\d.]+ ms", result.output, re.MULTILINE)[1]
        assert 1 < float(loss) < 4, "a model that has learnt nothing scores 5.5"
    assert "blocks.1.mlp.2" in result.output
    assert (tmp_path / "thinly-demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_says_plainly_which_is_faster():
    dense = SimpleNamespace(step_time=2.0, loss=1.0)
    slower = show.verdict(dense, SimpleNamespace(step_time=3.0, loss=1.5))
    assert slower.startswith("2:4 is slower here: its step takes 1.50x as long")
    assert "0.500 higher" in slower
    assert "2.00x as fast" in show.verdict(dense, SimpleNamespace(step_time=1.0, loss=1.0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "my notes é.txt"
    path.write_bytes(f"naïve{line_end}{line_end}text".encode(encoding))
    assert text.read_file(path) == "naïve\n\ntext".encode()


def test_held_out_text_is_never_trained_on():
    train, held_out = text.split(bytes(range(200)), context=8)
    assert (train.tolist(), held_out.tolist()) == (list(range(180)), list(range(180, 200)))


def test_bench_answers_for_a_shape_and_keeps_other_results(command, tmp_path, device):
    results = tmp_path / "thinly-bench.json"
    results.write_text('{"suites": {"tile": {"cases": []}}}')
    result = command("bench", "--shape", "33,20,12", "--device", device.type)
    assert result.error == 0
    assert re.search("2:4 (pays|does not pay) here", result.output)
    suites = json.loads(results.read_text())["suites"]
    case = suites["shape"]["cases"][0]
    assert list(suites) == ["tile", "shape"]
    times = case["microseconds"]
    assert case["speedup"] == pytest.approx(times["dense"] / times["thinly"], abs=0.01)


def test_bench_lists_its_suites(command):
    output = command("bench").output
    assert all(name in output for name in SUITES)


@pytest.mark.parametrize(
    ("speedups", "words"),
    [([1.2], "pays here: "), ([0.7, 1.3], "only from a CUDA graph"), ([1.01, 1.02], "not pay")],
)
def test_the_verdict_on_a_shape(speedups, words):
    assert words in shape.verdict([Case("", {"dense": s, "thinly": 1.0}) for s in speedups])


def test_a_wrong_result_is_never_timed():
    x, w = torch.randn(50, 64), torch.randn(20, 64)
    y = x @ w.t()
    checks.check_product("peer", y, x, w)
    y[-1, 3] += 0.01
    with pytest.raises(BenchmarkError, match="peer is wrong at 1 of"):
        checks.check_product("peer", y, x, w)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo --data missing.txt", "cannot read missing.txt"),
        ("demo --data short.txt", "has 5 bytes; the demo needs at least"),
        ("demo --plot nowhere/plot.png", "--plot is nowhere"),
        ("bench --shape 8,8", "give TOKENS,OUT,IN"),
        ("bench --shape 8,0,8", "at least 1"),
        ("bench --shape 8,8,8 --json short.txt", "not a thinly results file"),
        ("bench produce", "use one of product"),
        ("bench tile --device cpu", "needs a CUDA GPU"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, arguments, message):
    (tmp_path / "short.txt").write_text("short")
    error = command(*arguments.split()).error
    assert message in error
    assert "\n" not in error
    assert (tmp_path / "short.txt").read_text() == "short"
