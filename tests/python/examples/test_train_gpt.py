"""examples/train_gpt.py."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from thinly.bench import results

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "train_gpt.py")


@pytest.mark.parametrize(
    ("activation", "recipes"),
    [
        ("squared_relu", ["activations", "weights:0.6,none:0.4"]),
        ("swiglu", ["weights:0.6,activations:0.4"]),
    ],
)
def test_every_recipe_learns(tmp_path, monkeypatch, device, activation, recipes):
    sizes = "--width 64 --depth 1 --context 16 --batch 8 --steps 20 --seeds 1"
    sizes += f" --activations {activation} --rates 1e-05 0.01 --recipes {' '.join(recipes)}"
    data = ["--data", str(Path(torch.__file__).parent / "nn"), "--device", device.type]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *sizes.split(), *data])
    runpy.run_path(EXAMPLE, run_name="__main__")
    (entry,) = results.read(tmp_path / "thinly-bench.json")
    ends = [curve[-1][1] for name, curve in entry.curves.items() if name.endswith("seed 1")]
    assert len(ends) == 2 + len(recipes)
    assert max(ends) < 4, "learning nothing scores 5.5"
    assert {amount.name: amount.value for amount in entry.amounts}["learning rate"] == 0.01
    assert f"train_gpt.py {sizes}" in entry.command
    assert (tmp_path / "thinly-gpt.png").exists()


@pytest.mark.parametrize("recipe", ["weight", "weights:0.5", "weights:most", "none:2,weights:-1"])
def test_a_bad_recipe_is_refused_before_any_run(monkeypatch, recipe):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--recipes", recipe])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(EXAMPLE, run_name="__main__")


def test_a_loss_is_turned_into_the_steps_that_would_make_it_up():
    example = runpy.run_path(EXAMPLE)
    ends = {
        ("none", 100): (1.4, 1.6),
        ("none", 25): (2.4, 2.6),
        ("activations", 100): (2.0, 2.0),
        ("weights", 100): (9.0, float("nan")),
    }
    runs = [example["Run"]("swiglu", "none", 100, 0, 0.9, [(100, 7.0)])]
    for (recipe, steps), losses in ends.items():
        for seed, loss in enumerate(losses, 1):
            runs.append(example["Run"]("swiglu", recipe, steps, seed, 0.5, [(steps, loss)]))
    assert {amount.name: amount.value for amount in example["figures"](runs)} == pytest.approx(
        {
            "learning rate": 0.5,
            "seeds": 2,
            "loss between the dense seeds": 0.2,
            "activations: steps needed": 2.0,
            "activations: standard error": 0.2773,
        },
        rel=1e-3,
    )
