"""Choosing among the 2:4 kernel's settings and expansion, for a `SemiSparseLinear`'s products."""

import torch
from torch import Tensor

from thinly._library import DTYPES, device_index, operator
from thinly._timer import Timer
from thinly.layers.semi_sparse import SemiSparseWeight
from thinly.ops import _bitmask
from thinly.ops import _two_four_native as native
from thinly.tuning.cache import Cache, Times
from thinly.tuning.reference import check, spread_over

_forward = operator("semi_sparse_forward")
_backward = operator("semi_sparse_backward")
_prefer = operator("semi_sparse_prefer")
_forget = operator("semi_sparse_forget")

_PLANNED, _EXPANDED = -1, -2


def forget() -> None:
    _forget()
    native.tuned_to_expand.clear()


def choose(
    timer: Timer,
    cache: Cache,
    layer: SemiSparseWeight,
    dtype: torch.dtype,
    tokens: int,
    transposed: bool,
) -> None:
    """Makes the fastest way the plan, in the whole process."""
    stored = layer._oriented(layer.weight.detach())
    shape = (tokens, *(stored.shape[::-1] if transposed else stored.shape))
    names = native.plans(timer.device, dtype, shape).sparse  # type: ignore[arg-type]
    if not names or 0 in shape or not layer.recipe._is_plain:
        return
    ways = {name: way for way, name in enumerate(names)} | {"expand": _EXPANDED}
    key = (device_index(timer.device), DTYPES.index(dtype), *shape)

    def measure() -> Times:
        weight, some = torch.randn_like(stored), spread_over(tokens)
        x = torch.randn(tokens, shape[2], device=timer.device, dtype=dtype)
        saved = _forward(x.new_empty(0, weight.shape[1]), weight, None, 0, False)[1]
        masked = _bitmask.masked(weight, native.choose(weight, 0)).to(dtype).double()
        a, b = x[some].double(), masked if transposed else masked.t()
        exact, size = a @ b, a.abs() @ b.abs()

        def using(name: str) -> Tensor:
            _prefer(*key, ways[name])
            if transposed:
                return _backward(x, None, weight, saved, True, False)[0]
            return _forward(x, weight, None, 0, False)[0]

        for name in ways:
            check(name, f"a 2:4 weight at {shape}", using(name)[some], exact, size)
        return timer.race({name: lambda _, n=name: using(n) for name in ways})

    try:
        times = cache.times(timer.device, ("2:4", names[0], shape, dtype), set(ways), measure)
    finally:
        _prefer(*key, _PLANNED)
        native.tuned_to_expand.discard(key)
    best = min(ways, key=times.__getitem__)
    _prefer(*key, ways[best])
    if best == "expand":
        native.tuned_to_expand.add(key)
