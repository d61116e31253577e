"""Checks that a variant computes the right thing before it is timed."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from thinly.bench.cases import BenchmarkError
from thinly.convert.densify import densify


def check_product(name: str, y: Tensor, x: Tensor, w: Tensor) -> None:
    """y against x w^T in fp64, element by element, on tokens spread over the whole result."""
    tokens = torch.arange(len(x) - 1, -1, -max(1, len(x) // 200) | 1, device=x.device)
    x64, w64 = x[tokens].double(), w.double()
    exact = x64 @ w64.t()
    allowed = torch.finfo(y.dtype).eps * exact.abs() + 1e-5 * (x64.abs() @ w64.abs().t())
    wrong = ~((y[tokens].double() - exact).abs() <= allowed + torch.finfo(y.dtype).tiny)
    if wrong.any() or not y.isfinite().all():
        raise BenchmarkError(f"{name} is wrong at {int(wrong.sum())} of {wrong.numel()} elements")


def check_beside_twin(
    name: str,
    model: nn.Module,
    results: Callable[[nn.Module], Sequence[Tensor]],
    tolerance: float,
) -> None:
    """A sparse model's `results` against those of its masked dense twin, each in norm."""
    twin = copy.deepcopy(model)
    densify(twin)
    for index, (ours, theirs) in enumerate(zip(results(model), results(twin), strict=True)):
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        if not error <= tolerance:
            raise BenchmarkError(f"{name}: result {index} differs from dense by {error:.2g}")
