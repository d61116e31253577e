"""Choosing among the sparse kernels and expansion, for one product on a fixed pattern."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinly._timer import Timer
from thinly.ops import _by_torch, _planned
from thinly.ops._pattern import Pattern
from thinly.tuning.cache import Cache, Times
from thinly.tuning.reference import check, spread_over


def family(pattern: Pattern) -> tuple[object, ...]:
    """Patterns that differ only a little in their count are timed as one."""
    return *pattern.sizes[:5], f"{pattern.slots:.1e}"


def choose(
    timer: Timer, cache: Cache, pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> None:
    """Makes the fastest way the plan for this problem, in the whole process."""
    if pattern.too_large_to_expand:
        return
    key = _planned.problem_of(pattern, product, dtype, tokens)
    options = _planned.sparse_choices(pattern, product, dtype, tokens)
    options["expand"] = (_planned.EXPAND, 0)

    def measure() -> Times:
        run, some, exact, size = _trial(pattern, product, dtype, tokens)

        def using(name: str) -> Tensor:
            _planned.choices[key] = options[name]
            return run()

        for name in options:
            problem = f"a {pattern.shape} pattern with {tokens} tokens"
            check(name, problem, using(name)[some], exact, size)
        return timer.race({name: lambda _, n=name: using(n) for name in options})

    try:
        problem = (sorted(options), family(pattern), product, dtype, tokens)
        times = cache.times(timer.device, problem, set(options), measure)
    finally:
        _planned.choices.pop(key, None)
    _planned.choices[key] = options[min(options, key=times.__getitem__)]


def _trial(
    pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> tuple[Callable[[], Tensor], slice, Tensor, Tensor]:
    """The product on random operands, a part of its result, and that part and its size in fp64."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=pattern.first.device)

    if product == _planned.SAMPLED:
        left, right = (random(tokens, features) for features in pattern.shape)
        a, b = left.double().t(), right.double()
        size = a.norm(dim=1)[:, None] * b.norm(dim=0)
        exact, size = (_by_torch.gather(pattern, matrix) for matrix in (a @ b, size))
        return lambda: _planned.sampled(pattern, left, right), slice(None), exact, size

    transposed = product == _planned.TRANSPOSED
    values, x = random(*pattern.values_shape), random(tokens, pattern.shape[not transposed])
    weight, some = _by_torch.expand(pattern, values.double()), spread_over(tokens)
    a, b = x[some].double(), weight if transposed else weight.t()
    exact, size = a @ b, a.abs() @ b.abs()
    return lambda: _planned.linear(pattern, values, x, None, transposed, False), some, exact, size
