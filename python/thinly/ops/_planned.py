"""The four operations on a fixed pattern, each as the core plans it. None has a gradient here.

W is the matrix with `values` on the pattern. Operands have one dtype, and autocast does not apply.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinly._library import DTYPES, backend_caches, bare_operator, skip_autograd
from thinly.ops._derived import derived, trusted
from thinly.ops._pattern import TWO_FOUR, Pattern
from thinly.records import TUNED_TO_EXPAND

# In the order of the core's enums.
LINEAR, TRANSPOSED, SAMPLED = range(3)
EXPAND, _GAPS = 0, 4


def _operator(name: str) -> Callable[..., Any]:
    skip_autograd(name)
    return bare_operator(name)


_plan = bare_operator("sparse_plan")
_plans = bare_operator("sparse_plans")
_linear = _operator("sparse_linear")
_sampled = _operator("sparse_sampled")
_expand = _operator("sparse_expand")
_gather = _operator("sparse_gather")

# By the address of a pattern: the dense matrices to which its sampled products are added.
watchers: dict[int, list[Tensor]] = {}

# A kernel and its setting.
Choice = tuple[int, int]
_UNCHOSEN = (-1, 0)

# What `tune` has found, by device, sizes, product, dtype and tokens.
choices: dict[tuple[object, ...], Choice] = {}


class Plan(NamedTuple):
    kernel: int
    setting: int
    needs_csr: bool
    words: str  # The kernel's name, or else why it expands.
    flipped: tuple[int, ...] | None  # The transpose's sizes, if it is used as a 2:4 pattern.


def problem_of(
    pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> tuple[object, ...]:
    return pattern.first.get_device(), pattern.sizes, product, dtype, tokens


def _flips(pattern: Pattern, product: int, dtype: torch.dtype) -> bool:
    if product != TRANSPOSED or pattern.sizes[0] != TWO_FOUR or not pattern.first.is_cuda:
        return False
    return dtype.itemsize == 2 and derived(pattern).both_ways


def _asked(problem: tuple[Any, ...], flips: bool) -> tuple[Any, ...]:
    """The problem as the core takes it."""
    device, sizes, product, dtype, tokens = problem
    if flips:
        sizes, product = (TWO_FOUR, sizes[2], sizes[1], *sizes[3:6], 1), LINEAR
    return sizes, product, DTYPES.index(dtype), tokens, device


@functools.lru_cache(4096)
def _plan_of(problem: tuple[object, ...], flips: bool, choice: Choice) -> Plan:
    if choice[0] == EXPAND:
        return Plan(EXPAND, 0, False, TUNED_TO_EXPAND, None)
    asked = _asked(problem, flips)
    kernel, setting, needs_csr, words = _plan(*asked, *choice)
    return Plan(kernel, setting, needs_csr, words, asked[0] if flips else None)


backend_caches.append(_plan_of)


def plan(pattern: Pattern, product: int, dtype: torch.dtype, tokens: int) -> Plan:
    problem = problem_of(pattern, product, dtype, tokens)
    choice = choices.get(problem, _UNCHOSEN) if choices else _UNCHOSEN
    return _plan_of(problem, _flips(pattern, product, dtype), choice)


def sparse_choices(
    pattern: Pattern, product: int, dtype: torch.dtype, tokens: int
) -> dict[str, Choice]:
    """Every sparse kernel and setting that applies, by name, the likeliest to win first."""
    asked = _asked(problem_of(pattern, product, dtype, tokens), _flips(pattern, product, dtype))
    fields = (line.split(" ", 2) for line in _plans(*asked).splitlines())
    return {name: (int(kernel), int(setting)) for kernel, setting, name in fields}


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(
    pattern: Pattern,
    values: Tensor,
    x: Tensor,
    bias: Tensor | None,
    transposed: bool,
    column_major: bool,
) -> Tensor:
    """x W^T + bias, or x W if `transposed`. `column_major` gives the transpose of that matrix."""
    tokens = x.shape[:-1].numel()
    chosen = plan(pattern, TRANSPOSED if transposed else LINEAR, x.dtype, tokens)
    if chosen.kernel != EXPAND:
        narrow = None
        if chosen.flipped:
            form = Pattern(pattern.first, None, None, chosen.flipped)
        elif transposed:
            form = derived(pattern).transposed
        elif chosen.needs_csr:
            known = derived(pattern)
            form, narrow = known.indexed, known.narrow_columns if tokens == 1 else None
        else:
            form = trusted(pattern, chosen.kernel == _GAPS)
        return _linear(*form.parts(), values, x, bias, column_major, *chosen[:2], narrow)

    features, depth = pattern.shape[transposed], pattern.shape[not transposed]
    if x.shape[-1] != depth:
        raise ValueError(f"the dense operand has {x.shape[-1]} features, but must have {depth}")
    result = x.new_empty((features, tokens) if column_major else (*x.shape[:-1], features))
    # cuBLASLt refuses the strides that one token's result would have as a transpose.
    y = result.t() if column_major and tokens != 1 else result.view(tokens, features)
    if tokens == 0:
        return result
    weight = expand(pattern, values)
    weight = weight if transposed else weight.t()
    # With `out`, a product ignores autocast.
    if bias is None:
        torch.mm(as_matrix(x), weight, out=y)
    else:
        torch.addmm(bias.to(x.dtype), as_matrix(x), weight, out=y)
    return result


def watching(pattern: Pattern) -> Sequence[Tensor]:
    return watchers.get(pattern.first.data_ptr(), ()) if watchers else ()


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The values of left^T right. Both have their tokens in the leading dimensions."""
    chosen = plan(pattern, SAMPLED, left.dtype, left.shape[:-1].numel())
    sums = watching(pattern)
    if chosen.kernel != EXPAND and not sums:
        values = _sampled(*derived(pattern).indexed.parts(), left, right, *chosen[:2])
        return _shaped(pattern, values)
    dense = torch.mm(as_matrix(left).t(), as_matrix(right), out=left.new_empty(pattern.shape))
    for total in sums:
        total += dense
    return gather(pattern, dense)


def expand(pattern: Pattern, values: Tensor) -> Tensor:
    return _expand(*trusted(pattern).parts(), values)


def gather(pattern: Pattern, dense: Tensor) -> Tensor:
    return _shaped(pattern, _gather(*trusted(pattern).parts(), dense))


def _shaped(pattern: Pattern, values: Tensor) -> Tensor:
    shape = pattern.values_shape
    # Unlike a view, this result may be changed in place after a Function has returned it.
    return values if len(shape) == 1 else values.resize_(*shape)
