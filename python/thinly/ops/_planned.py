"""The four operations on a fixed pattern, each as the core plans it. None has a gradient here.

W is the matrix with `values` on the pattern. Operands have one dtype, and autocast does not apply.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinly._library import DTYPES, bare_operator, device_index, skip_autograd
from thinly.ops import _by_torch
from thinly.ops._derived import derived, trusted
from thinly.ops._pattern import Pattern

# In the order of the core's enums.
LINEAR, TRANSPOSED, SAMPLED = range(3)
EXPAND = 0


def _operator(name: str) -> Callable[..., Any]:
    skip_autograd(name)
    return bare_operator(name)


_plan = bare_operator("sparse_plan")
_linear = _operator("sparse_linear")
_sampled = _operator("sparse_sampled")
_expand = _operator("sparse_expand")
_gather = _operator("sparse_gather")

# By the address of a pattern: the dense matrices to which its sampled products are added.
watchers: dict[int, list[Tensor]] = {}

# What `tune` has found on the CPU, by sizes, product, dtype and tokens: whether to run sparse.
choices: dict[tuple[tuple[int, ...], int, torch.dtype, int], bool] = {}


def plan(pattern: Pattern, product: int, dtype: torch.dtype, tokens: int) -> tuple[int, bool, str]:
    """The kernel, whether it needs indices, and its back end or else why it expands."""
    first = pattern.first
    device = device_index(first.device) if first.is_cuda else -1
    sparse = (
        choices.get((pattern.sizes, product, dtype, tokens)) if choices and device < 0 else None
    )
    if sparse is False:
        return EXPAND, False, "tuning found a dense product faster"
    return _plan(pattern.sizes, product, DTYPES.index(dtype), tokens, device, bool(sparse))


def uses_torch_sparse(pattern: Pattern) -> bool:
    return pattern.first.is_cuda and _by_torch.too_large_to_expand(pattern)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(
    pattern: Pattern,
    values: Tensor,
    x: Tensor,
    bias: Tensor | None,
    transposed: bool,
    column_major: bool,
) -> Tensor:
    """x W^T + bias, or x W if `transposed`. `column_major` gives the transpose of that matrix."""
    tokens = math.prod(x.shape[:-1])
    kernel, needs_csr, _ = plan(pattern, TRANSPOSED if transposed else LINEAR, x.dtype, tokens)
    if kernel != EXPAND:
        if transposed:
            form = derived(pattern).transposed
        else:
            form = derived(pattern).indexed if needs_csr else trusted(pattern)
        return _linear(*form.parts(), values, x, bias, column_major)

    features, depth = pattern.shape[transposed], pattern.shape[not transposed]
    if x.shape[-1] != depth:
        raise ValueError(f"the dense operand has {x.shape[-1]} features, but must have {depth}")
    result = x.new_empty((features, tokens) if column_major else (*x.shape[:-1], features))
    y = result.t() if column_major else result.view(tokens, features)
    if tokens == 0:
        return result
    if uses_torch_sparse(pattern):
        product = _by_torch.sparse_linear(pattern, values, as_matrix(x), transposed).t()
        y.copy_(product if bias is None else product + bias)
        return result
    weight = expand(pattern, values)
    weight = weight if transposed else weight.t()
    # With `out`, a product ignores autocast.
    if bias is None:
        torch.mm(as_matrix(x), weight, out=y)
    else:
        torch.addmm(bias.to(x.dtype), as_matrix(x), weight, out=y)
    return result


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The values of left^T right. Both have their tokens in the leading dimensions."""
    kernel, _, _ = plan(pattern, SAMPLED, left.dtype, math.prod(left.shape[:-1]))
    sums = watchers.get(pattern.first.data_ptr(), ()) if watchers else ()
    if kernel != EXPAND and not sums:
        values = _sampled(*derived(pattern).indexed.parts(), left, right)
        return values if len(pattern.values_shape) == 1 else _shaped(pattern, values)
    if uses_torch_sparse(pattern) and not sums:
        return _by_torch.sparse_sampled(pattern, as_matrix(left), as_matrix(right))
    dense = torch.mm(as_matrix(left).t(), as_matrix(right), out=left.new_empty(pattern.shape))
    for total in sums:
        total += dense
    return gather(pattern, dense)


def expand(pattern: Pattern, values: Tensor) -> Tensor:
    if values.is_cuda:
        return _by_torch.expand(pattern, values).detach()
    return _expand(*trusted(pattern).parts(), values)


def gather(pattern: Pattern, dense: Tensor) -> Tensor:
    if dense.is_cuda:
        return _by_torch.gather(pattern, dense).detach()
    return _shaped(pattern, _gather(*trusted(pattern).parts(), dense))


def _shaped(pattern: Pattern, values: Tensor) -> Tensor:
    # Unlike a view, this result may be changed in place after a Function has returned it.
    return values.resize_(pattern.values_shape)
