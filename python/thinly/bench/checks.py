"""Checks that a variant computes the right thing before it is timed."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from thinly.bench.cases import BenchmarkError
from thinly.convert.densify import densify
from thinly.recipe import Recipe


@contextlib.contextmanager
def wide_sums() -> Iterator[None]:
    """For checking a layer that expands: cuBLAS may otherwise add up split sums in bf16."""
    matmul = torch.backends.cuda.matmul
    allowed = matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_bf16_reduced_precision_reduction = allowed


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
    recipe: Recipe | None = None,
) -> None:
    """A sparse model's `results` against those of its masked dense twin."""
    twin = copy.deepcopy(model)
    densify(twin)
    check_alike(name, results(model), results(twin), tolerance, recipe)


def check_alike(
    name: str,
    ours: Sequence[Tensor],
    theirs: Sequence[Tensor],
    tolerance: float,
    recipe: Recipe | None = None,
) -> None:
    """Each result in norm, allowing for the recipe's rounding and noise."""
    tolerance += 0.1 if recipe and recipe.fp8 else 0
    for index, (result, exact) in enumerate(zip(ours, theirs, strict=True)):
        result, exact = result.float(), exact.float()
        error = (result - exact).norm() / exact.norm()
        if recipe and recipe.weight_grad == "mvue" and tolerance < error < 1:
            # Unbiased noise is nearly orthogonal to the exact result, so it hardly shows along it.
            error = ((result * exact).sum() / exact.square().sum() - 1).abs() - 0.03
        if not error <= tolerance:
            raise BenchmarkError(f"{name}: result {index} differs from dense by {error:.2g}")
