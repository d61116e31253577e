"""The operations of `_planned` with gradients.

Each one's gradients are again among the four, so derivatives of any order are exact and sparse.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from thinly._autograd import eager_function, traceable_operator
from thinly._library import DTYPES, bare_operator, restored
from thinly._modes import is_plain_eager, needs_torch_operations
from thinly.ops import _by_torch, _derived, _planned
from thinly.ops._pattern import Pattern

_column_sums = bare_operator("column_sums")

_PLAIN_TYPES = (Tensor, nn.Parameter)
_PATTERN_SCHEMA = "Tensor first, Tensor? columns, Tensor? sources, SymInt[] sizes"


def is_direct(x: Tensor) -> bool:
    """Whether nothing traces or transforms the call, so that it can go straight to the library."""
    return is_plain_eager(x) and type(x) in _PLAIN_TYPES


def _expandable(pattern: Pattern) -> Pattern:
    if pattern.too_large_to_expand:
        raise ValueError(
            "torch.func, forward-mode gradients, and nested or sparse inputs need the dense "
            f"matrix, but {pattern.shape} is too large; use plain tensors and backward()"
        )
    return pattern


def linear(
    pattern: Pattern,
    values: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
    column_major: bool = False,
) -> Tensor:
    if is_direct(x):
        return direct_linear(pattern, values, x, bias, transposed, column_major)
    if needs_torch_operations(x):
        weight = _by_torch.expand(_expandable(pattern), values)
        if weight.requires_grad and not torch.compiler.is_compiling():
            weight.register_hook(partial(_add_to_watchers, pattern))
        bias = None if bias is None else bias.to(x.dtype)
        y = F.linear(x, weight.t() if transposed else weight, bias)
        return y.t().contiguous() if column_major else y
    return _linear.traceable(*pattern.parts(), values, x, bias, transposed, column_major)


def direct_linear(
    pattern: Pattern,
    values: Tensor,
    x: Tensor,
    bias: Tensor | None,
    transposed: bool,
    column_major: bool,
) -> Tensor:
    """`linear`, for a caller that has asked `is_direct`."""
    if is_grad_enabled() and (
        values.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _linear.eager(pattern, values, x, bias, transposed, column_major)
    return _planned.linear(pattern, values, x, bias, transposed, column_major)


def _add_to_watchers(pattern: Pattern, grad: Tensor) -> None:
    for total in _planned.watching(pattern):
        total += grad.detach()


def sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    if is_direct(left):
        return (_sampled.eager if is_grad_enabled() else _planned.sampled)(pattern, left, right)
    if needs_torch_operations(left):
        product = _planned.as_matrix(left).t() @ _planned.as_matrix(right)
        return _by_torch.gather(_expandable(pattern), product)
    return _sampled.traceable(*pattern.parts(), left, right)


def expand(pattern: Pattern, values: Tensor) -> Tensor:
    if is_direct(values):
        return (_expand.eager if is_grad_enabled() else _planned.expand)(pattern, values)
    if needs_torch_operations(values):
        return _by_torch.expand(pattern, values)
    return _expand.traceable(*pattern.parts(), values)


def gather(pattern: Pattern, dense: Tensor) -> Tensor:
    if is_direct(dense):
        return (_gather.eager if is_grad_enabled() else _planned.gather)(pattern, dense)
    if needs_torch_operations(dense):
        return _by_torch.gather(pattern, dense)
    return _gather.traceable(*pattern.parts(), dense)


def _check_unchanged(pattern: Pattern, overwrites: int) -> None:
    """Autograd would miss this where it has saved a copy of the values, as under autocast."""
    if _derived.overwritten_since(pattern, overwrites):
        raise RuntimeError(
            f"a sparse layer's {pattern.shape} pattern was modified by an inplace operation "
            "between forward and backward; call update_mask or load_state_dict after backward"
        )


class _Operation:
    """One operation as a Function, which costs the host least, and as an operator for compilers.

    `save` and `gradients` see only the operands that follow the pattern. The pattern is kept as an
    attribute, because DDP's sending it again would count as a change to a saved tensor.
    """

    def __init__(
        self,
        plain: Callable[..., Tensor],
        operands: str,
        shape: Callable[..., Tensor],
        save: Callable[..., None],
        gradients: Callable[..., tuple[Tensor | None, ...]],
    ) -> None:
        def forward(ctx: Any, pattern: Pattern, *arguments: Any) -> Tensor:
            ctx.pattern, ctx.overwrites = pattern, _derived.overwrites
            save(ctx, *arguments)
            return plain(pattern, *arguments)

        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            if ctx.overwrites != _derived.overwrites:
                _check_unchanged(ctx.pattern, ctx.overwrites)
            try:
                return None, *gradients(ctx, ctx.needs_input_grad[1:], grad)
            except (RuntimeError, ValueError) as error:
                raise restored(error) from None

        name = f"pattern_{plain.__name__}"
        self.eager = eager_function(name.title(), forward, backward)

        def pattern_in(inputs: tuple[Any, ...]) -> Pattern:
            return Pattern(inputs[0], inputs[1], inputs[2], tuple(inputs[3]))

        def run(*inputs: Any) -> Tensor:
            try:
                return plain(pattern_in(inputs), *inputs[4:])
            except (RuntimeError, ValueError) as error:
                raise restored(error) from None

        def save_traced(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.pattern = pattern_in(inputs)
            save(ctx, *inputs[4:])

        def backward_traced(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            return None, None, None, None, *gradients(ctx, ctx.needs_input_grad[4:], grad)

        self.traceable = traceable_operator(
            name,
            f"({_PATTERN_SCHEMA}, {operands}) -> Tensor",
            run=run,
            fake=lambda *inputs: shape(pattern_in(inputs), *inputs[4:]),
            save=save_traced,
            backward=backward_traced,
        )


def _linear_shape(
    pattern: Pattern, values: Tensor, x: Tensor, bias: Any, transposed: bool, column_major: bool
) -> Tensor:
    features = pattern.shape[transposed]
    return x.new_empty((features, x.shape[0]) if column_major else (*x.shape[:-1], features))


def _save_linear(
    ctx: Any, values: Tensor, x: Tensor, bias: Tensor | None, transposed: bool, column_major: bool
) -> None:
    ctx.save_for_backward(values, x if values.requires_grad else None)
    ctx.settings = None if bias is None else bias.dtype, transposed, column_major


def _sum_tokens(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """On a GPU the library's sums take half the time of torch's, but have no gradient."""
    if not grad.is_cuda or is_grad_enabled() or not is_direct(grad):
        return grad.sum(0, dtype=dtype)
    return _column_sums(grad.contiguous(), DTYPES.index(dtype))


def _linear_gradients(ctx: Any, needs: tuple[bool, ...], grad: Tensor) -> tuple[Tensor | None, ...]:
    values, x = ctx.saved_tensors
    bias_dtype, transposed, column_major = ctx.settings
    grad = grad.t() if column_major else grad
    of_values = of_x = of_bias = None
    if needs[2]:
        of_bias = _sum_tokens(_planned.as_matrix(grad), bias_dtype)
    if needs[1]:
        of_x = linear(ctx.pattern, values, grad, None, not transposed, column_major)
        of_x = of_x.t() if column_major else of_x
    if needs[0]:
        of_values = sampled(ctx.pattern, *((x, grad) if transposed else (grad, x)))
    return of_values, of_x, of_bias, None, None


def _sampled_gradients(
    ctx: Any, needs: tuple[bool, ...], grad: Tensor
) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors

    def gradient(other: Tensor, transposed: bool) -> Tensor:
        # Operands that are transposed views get gradients of the same kind.
        column_major = other.dim() == 2 and other.stride(0) == 1
        result = linear(ctx.pattern, grad, other, None, transposed, column_major)
        return result.t() if column_major else result

    return gradient(right, False) if needs[0] else None, gradient(left, True) if needs[1] else None


_linear = _Operation(
    _planned.linear,
    "Tensor values, Tensor x, Tensor? bias, bool transposed, bool column_major",
    _linear_shape,
    _save_linear,
    _linear_gradients,
)
_sampled = _Operation(
    _planned.sampled,
    "Tensor left, Tensor right",
    lambda pattern, left, right: left.new_empty(pattern.values_shape),
    lambda ctx, left, right: ctx.save_for_backward(left, right),
    _sampled_gradients,
)
_expand = _Operation(
    _planned.expand,
    "Tensor values",
    lambda pattern, values: values.new_empty(pattern.shape),
    lambda ctx, values: None,
    lambda ctx, needs, grad: (gather(ctx.pattern, grad),),
)
_gather = _Operation(
    _planned.gather,
    "Tensor dense",
    lambda pattern, dense: dense.new_empty(pattern.values_shape),
    lambda ctx, dense: None,
    lambda ctx, needs, grad: (expand(ctx.pattern, grad),),
)
