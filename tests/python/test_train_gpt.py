"""examples/train_gpt.py."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_gpt.py")


def test_every_variant_learns(tmp_path, monkeypatch, device):
    sizes = "--width 64 --depth 1 --context 16 --batch 8 --steps 24 --learning-rate 0.01"
    data = ["--data", str(Path(torch.__file__).parent / "nn"), "--device", device.type]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *sizes.split(), *data])
    runpy.run_path(EXAMPLE, run_name="__main__")
    runs = json.loads((tmp_path / "thinly-gpt.json").read_text())["runs"]
    assert len(runs) == 13
    assert all(run["losses"][-1] < 4 for run in runs), "learning nothing scores 5.5"
    assert (tmp_path / "thinly-gpt.png").exists()


def test_the_time_to_a_loss_is_read_between_two_runs():
    example = runpy.run_path(EXAMPLE)
    short, long = example["Run"]("", 10, 0, [4.0], [2.0]), example["Run"]("", 40, 0, [16.0], [1.0])
    assert example["seconds_to_reach"](1.5, short, long) == pytest.approx(8.0)
    assert example["seconds_to_reach"](1.5, long, short) == pytest.approx(8.0)
    assert example["seconds_to_reach"](-1.0, short, long) is None
