"""Each sparse product on the CPU by itself, in fp32, with the rate of its useful arithmetic."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Amount, Case
from thinly.bench.checks import check_product
from thinly.bench.fma_peak import fma_peak
from thinly.bench.suites import cpu
from thinly.ops import _pattern, _planned
from thinly.sparsifiers import NM, Blocks, Random

_RULES = {
    "unstructured 90%": Random(0.9),
    "unstructured 80%": Random(0.8),
    "blocks of 32, 80%": Blocks(0.8, 32),
    "2:4": NM(2, 4),
}


def run(timer: Timer) -> Iterator[Case | Amount]:
    if peak := fma_peak(cpu.in_short_bursts(timer)):
        yield Amount("FMA peak", peak, " GFLOP/s")
    for name, rule in _RULES.items():
        weight = torch.randn(cpu.SHAPES[0])
        yield from _products(cpu.in_short_bursts(timer), name, weight * rule(weight))


def _products(timer: Timer, name: str, weight: Tensor) -> Iterator[Case | Amount]:
    pattern = _pattern.from_mask(name, weight != 0)
    values = _planned.gather(pattern, weight)
    grad, x = (torch.randn(cpu.TOKENS, features) for features in weight.shape)
    # Each is also a @ b^T, as a dense product.
    products = {
        "output": (x, weight, lambda: _planned.linear(pattern, values, x, None, False, False)),
        "input gradient": (
            grad,
            weight.t(),
            lambda: _planned.linear(pattern, values, grad, None, True, False),
        ),
        "weight gradient": (grad.t(), x.t(), lambda: _planned.sampled(pattern, grad, x)),
    }
    for product, (result, (a, b, sparse)) in enumerate(products.items()):
        if _planned.plan(pattern, product, x.dtype, cpu.TOKENS)[0] == _planned.EXPAND:
            continue
        y = sparse()
        if product == _planned.SAMPLED:
            y = torch.where(weight != 0, _planned.expand(pattern, y), a @ b.t())
        check_product(f"{name}, {result}", y, a, b)
        times = _beside_dense(timer, sparse, a, b)
        rate = 2e-3 * cpu.TOKENS * pattern.count_kept() / times[SUBJECT]
        yield Case(f"{name}, {result}", times)
        yield Amount(f"{name}, {result}", rate, " GFLOP/s")


def _beside_dense(
    timer: Timer, sparse: Callable[[], Tensor], a: Tensor, b: Tensor
) -> dict[str, float]:
    return timer.measure({"dense": lambda _: a @ b.t(), SUBJECT: lambda _: sparse()})
