"""Checking and timing layers with a fixed pattern beside dense ones."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from thinly._timer import Timer, Variant
from thinly.bench.cases import SUBJECT, BenchmarkError
from thinly.bench.checks import check_alike, check_product
from thinly.bench.passes import Passes, rotation
from thinly.layers.sparse_linear import SparseLinear
from thinly.ops import _planned
from thinly.ops._pattern import Pattern

# So many that no part of a weight stays in L2, whatever its kernel asks of the cache.
_WEIGHT_COPIES = 12

Rule = Callable[[Tensor], Tensor]


def layers(
    like: Tensor, shape: tuple[int, int], rule: Rule, bias: bool = False
) -> tuple[nn.Linear, SparseLinear]:
    """A dense layer with the masked weight, and the sparse one."""
    dense = nn.Linear(shape[1], shape[0], bias, like.device, like.dtype)
    weight = dense.weight.data.normal_(std=shape[1] ** -0.5)
    mask = rule(weight)
    weight *= mask
    return dense, SparseLinear.from_dense(dense, mask)


def unpruned(dense: nn.Linear) -> nn.Linear:
    """The baseline is a layer that was never pruned. Zeros would save the card power."""
    other = copy.deepcopy(dense)
    other.weight.data.normal_(std=dense.in_features**-0.5)
    return other


def kernel_of(layer: SparseLinear, tokens: int) -> str:
    plan = _planned.plan(layer._pattern(), _planned.LINEAR, layer.values.dtype, tokens)
    return "expand" if plan.kernel == _planned.EXPAND else plan.words


@contextlib.contextmanager
def never_expanding(
    pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> Iterator[str]:
    """Makes the sparse kernel that planning prefers the plan, and gives its name."""
    key = _planned.problem_of(pattern, product, dtype, tokens)
    options = _planned.sparse_choices(pattern, product, dtype, tokens)
    name = next(iter(options))
    _planned.choices[key] = options[name]
    try:
        yield name
    finally:
        _planned.choices.pop(key, None)


@torch.no_grad()
def time_forward(
    timer: Timer,
    dense: nn.Linear,
    sparse: nn.Module,
    tokens: int,
    peers: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> dict[str, float]:
    """With inputs, or weights where they are larger, rotated out of L2."""
    weight = dense.weight
    if tokens >= len(weight) // 8:
        inputs, copies = rotation(tokens * dense.in_features * weight.element_size()), 1
    else:
        inputs, copies = 1, _WEIGHT_COPIES
    xs = [weight.new_empty(tokens, dense.in_features).normal_() for _ in range(inputs)]
    sides: dict[str, list[Callable[[Tensor], Tensor]]] = {
        "dense": [unpruned(dense) for _ in range(copies)],
        SUBJECT: [sparse, *(copy.deepcopy(sparse) for _ in range(copies - 1))],
        **{name: [peer] for name, peer in (peers or {}).items()},
    }
    variants: dict[str, Variant] = {}
    for name, side in sides.items():
        if name != "dense":
            check_product(name, side[0](xs[0]), xs[0], weight)
        variants[name] = lambda i, s=side: s[i % len(s)](xs[i % inputs])  # type: ignore[misc]
    return timer.measure(variants, calls=max(inputs, copies))


def time_both_ways(
    timer: Timer, dense: nn.Linear, sparse: SparseLinear, tokens: int
) -> dict[str, float]:
    passes = Passes.random(dense.weight, (tokens, dense.out_features, dense.in_features))
    expected, results = passes.run(dense), passes.run(sparse)
    expected[2] = _planned.gather(sparse._pattern(), expected[2])
    if results[2].shape != expected[2].shape:
        raise BenchmarkError("the gradient of the values has the wrong shape")
    check_alike(SUBJECT, results, expected, 2 * torch.finfo(dense.weight.dtype).eps)
    return passes.measure(timer, {"dense": unpruned(dense), SUBJECT: sparse})
