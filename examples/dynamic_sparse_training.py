"""Dynamic sparse training (RigL) at 90%, beside a static pattern and dense.

Each student learns to imitate a small random network that looks at only a few of its inputs. A
static random pattern spends most of its weights on the others. RigL drops the smallest weights now
and then, and grows as many where the dense gradient is largest, so it finds the inputs that matter.

    python examples/dynamic_sparse_training.py --steps 1500 --plot rigl.png
"""

import contextlib
import math
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from torch import Tensor, nn

import thinly

INPUTS, USED_INPUTS, WIDTH, OUTPUTS, BATCH = 512, 32, 256, 32, 256
SPARSITY = 0.9
UPDATE_EVERY = 25


def regrow(
    layer: thinly.SparseLinear, grad: Tensor, share: float, optimizer: torch.optim.Optimizer
) -> None:
    """Moves a share of the layer's weights, and keeps their number."""
    mask = layer.mask().flatten()
    count = int(share * mask.sum())
    sizes = layer.to_dense().weight.detach().abs().flatten().masked_fill(~mask, math.inf)
    dropped = sizes.topk(count, largest=False).indices
    grown = grad.abs().flatten().masked_fill(mask, -1).topk(count).indices
    mask[dropped], mask[grown] = False, True
    layer.update_mask(mask.view_as(grad), optimizer)


def train(method: str, steps: int, device: str) -> dict[int, float]:
    """The held-out loss by step. Every method sees the same first weights and the same data."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(USED_INPUTS, 32), nn.Tanh(), nn.Linear(32, OUTPUTS))
    model = nn.Sequential(nn.Linear(INPUTS, WIDTH), nn.GELU(), nn.Linear(WIDTH, OUTPUTS))
    teacher.to(device).requires_grad_(False)
    model.to(device)
    if method != "dense":
        thinly.prune(model, thinly.Random(SPARSITY))
    layers = [layer for layer in model if isinstance(layer, thinly.SparseLinear)]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def loss_on(x: Tensor) -> Tensor:
        return F.mse_loss(model(x), teacher(2 * x[:, :USED_INPUTS]))

    held_out, losses = torch.randn(2048, INPUTS, device=device), {}
    for step in range(1, steps + 1):
        # The share that moves falls to zero by three quarters of the run.
        progress = step / (0.75 * steps)
        updates = method == "RigL" and step % UPDATE_EVERY == 0 and progress < 1
        optimizer.zero_grad()
        with contextlib.ExitStack() as stack:
            grads = [stack.enter_context(layer.dense_grad()) for layer in layers if updates]
            loss_on(torch.randn(BATCH, INPUTS, device=device)).backward()
        optimizer.step()
        if step % UPDATE_EVERY == 0 or step == steps:
            with torch.no_grad():
                losses[step] = loss_on(held_out).item()
        for layer, grad in zip(layers, grads, strict=False):
            regrow(layer, grad, 0.15 * (1 + math.cos(math.pi * progress)), optimizer)
    return losses


def main(steps: int = typer.Option(1500, min=1), plot: Path = Path("rigl.png")) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    figure = Figure(layout="tight")
    axes = figure.subplots()
    for method in ("dense", "static", "RigL"):
        losses = train(method, steps, device)
        label = method if method == "dense" else f"{method}, {SPARSITY:.0%} sparse"
        axes.semilogy(list(losses), list(losses.values()), label=label)
        print(f"{label:20} held-out loss {losses[steps]:.4f}")
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend()
    figure.savefig(plot)
    print(f"The plot is in {plot}.")


if __name__ == "__main__":
    typer.run(main)
