"""Choosing between the sparse kernel and expansion, for one product on a fixed pattern."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinly.bench.timer import Timer
from thinly.ops import _by_torch, _planned
from thinly.ops._pattern import Pattern
from thinly.tuning.cache import Cache, Times

_OPTIONS = {"sparse": True, "expand": False}


def family(pattern: Pattern) -> tuple[object, ...]:
    """Patterns that differ only a little in their count are timed as one."""
    return *pattern.sizes[:5], f"{pattern.slots:.1e}"


def choose(
    timer: Timer, cache: Cache, pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> None:
    """Makes the faster way the plan for this problem, in the whole process."""
    if pattern.first.is_cuda or _by_torch.too_large_to_expand(pattern):
        return
    key = (pattern.sizes, product, dtype, tokens)

    def measure() -> Times:
        run, check = _trial(pattern, product, dtype, tokens)

        def using(sparse: bool) -> Tensor:
            _planned.choices[key] = sparse
            return run()

        for name, sparse in _OPTIONS.items():
            if not check(using(sparse)):
                raise RuntimeError(
                    f"tune: the {name} product on a {pattern.shape} pattern with {tokens} tokens "
                    f"of {dtype} gave wrong numbers; please report this"
                )
        return timer.measure({name: lambda _, s=s: using(s) for name, s in _OPTIONS.items()})

    try:
        _planned.choices[key] = True
        backend = _planned.plan(pattern, product, dtype, tokens)[2]
        problem = (backend, family(pattern), product, dtype, tokens)
        times = cache.times(timer.device, problem, set(_OPTIONS), measure)
    finally:
        del _planned.choices[key]
    _planned.choices[key] = times["sparse"] <= times["expand"]


def _trial(
    pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> tuple[Callable[[], Tensor], Callable[[Tensor], bool]]:
    """The product on random operands, and a check of its result against fp64."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device="cpu")

    def is_close(actual: Tensor, exact: Tensor, size: Tensor) -> bool:
        number = torch.finfo(dtype)
        allowed = number.eps * (exact.abs() + number.tiny) + 1e-5 * size
        return bool(((actual.double() - exact).abs() <= allowed).all())

    if product == _planned.SAMPLED:
        left, right = (random(tokens, features) for features in pattern.shape)

        def check_values(values: Tensor) -> bool:
            a, b = left.double().t(), right.double()
            size = a.norm(dim=1)[:, None] * b.norm(dim=0)
            return is_close(values, *(_by_torch.gather(pattern, m) for m in (a @ b, size)))

        return lambda: _planned.sampled(pattern, left, right), check_values

    transposed = product == _planned.TRANSPOSED
    values, x = random(*pattern.values_shape), random(tokens, pattern.shape[not transposed])

    def check_tokens(y: Tensor) -> bool:
        weight, some = (
            _by_torch.expand(pattern, values.double()),
            slice(None, None, tokens // 32 | 1),
        )
        a, b = x[some].double(), weight if transposed else weight.t()
        return is_close(y[some], a @ b, a.abs() @ b.abs())

    return lambda: _planned.linear(pattern, values, x, None, transposed, False), check_tokens
