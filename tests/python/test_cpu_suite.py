"""The cpu benchmark suite and the RigL example run, at small sizes."""

import gzip
import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from thinly import cli
from thinly._timer import Timer
from thinly.bench.suites import cpu


def bench(*arguments):
    return CliRunner().invoke(cli.app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_the_suite_checks_and_times_every_case(tmp_path, monkeypatch):
    monkeypatch.setattr(cli.benchmarking, "Timer", lambda device: Timer(device, 1e-6, 1))
    monkeypatch.setattr(cpu, "TOKENS", 40)
    monkeypatch.setattr(cpu, "SHAPES", [(128, 256)])
    monkeypatch.setattr(cpu, "ONE_TOKEN_SHAPE", (64, 64))
    (tmp_path / "tiny.smtx.gz").write_bytes(gzip.compress(b"3, 4, 3\r\n0 2 2 3\r\n0 3 1\r\n"))
    bench("cpu", "cpu-kernels", "--data", tmp_path, "--json", tmp_path / "results.json")
    suites = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert all("GFLOP/s" in case["note"] for case in suites["cpu-kernels"]["cases"])
    cases = suites["cpu"]["cases"]
    assert [case["name"] for case in cases if case["floor"] is None] == ["tiny"]
    assert cases[-1]["microseconds"].keys() == {"dense", "torch CSR", "thinly"}


def test_bad_data_is_refused_before_any_timing(tmp_path):
    with pytest.raises(ValueError, match="name a folder of DLMC files"):
        bench("cpu", "--data", tmp_path)
    (tmp_path / "bad.smtx").write_text("2, 2, 1\n0 1 1\n7\n")
    with pytest.raises(ValueError, match=r"bad\.smtx is not a DLMC file.*row 0"):
        bench("cpu", "--data", tmp_path)
    with pytest.raises(ValueError, match="only the cpu and csr suites"):
        bench("--data", tmp_path)


def test_the_rigl_example_learns_and_plots(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/dynamic_sparse_training.py"))
    losses = example["train"]("RigL", 75, "cpu")
    assert losses[75] < losses[25]
    example["main"](2, tmp_path / "rigl.png")
    assert (tmp_path / "rigl.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.count("held-out loss") == 3
