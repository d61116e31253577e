"""Layers with a dense weight and a fixed mask on their input or their output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinly import parallel, weights
from thinly._checks import check_matrix
from thinly._library import restored
from thinly._modes import compute_dtype, needs_torch_operations
from thinly.functional import add_bias, bare_apply, expand, fixed_linear, gather, sampled
from thinly.layers import _classes
from thinly.layers._alignment import align_parameters
from thinly.layers._patterned import Patterned
from thinly.layers._shown_weight import MasksTokens
from thinly.layers.base import Layer, SharedWeights, current, dense_linear
from thinly.records import LayerReport
from thinly.weights import CsrPattern, Pattern

Self = TypeVar("Self", bound="_MaskedTokens")

# The 16-bit multiplications that a device does while the host makes one sparse call.
_PRODUCTS_PER_CALL = {"cuda": 2e10}
_DENSE_BATCH = "a batch of several matrices takes one dense product, which beats a call for each"


class _StandIn(torch.autograd.Function):
    """The second tensor, with the first one's place in the graph."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, narrow: Tensor) -> Tensor:
        return narrow.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


_stand_in = bare_apply(_StandIn)


def _for_each(count: int, stored: Any, computed: Any) -> list[Any]:
    """A parameter for each of several products, whose gradients then add up in fp32 or better."""
    narrow = computed is not None and computed.element_size() == 2
    if count == 1 or not (narrow and torch.is_grad_enabled() and stored.requires_grad):
        return [computed] * count
    wide = stored.float()
    if torch.compiler.is_compiling():
        return [wide.to(computed.dtype) for _ in range(count)]
    return [_stand_in(wide, computed.detach()) for _ in range(count)]


class _MaskedTokens(MasksTokens, Patterned):
    """The pattern is (tokens, features). It always has indices, which fix its count."""

    _main_parameter = "weight"
    _side: str
    # Unknown until `tune` has seen an input.
    _reported_rows = 0

    def __init__(self, weight: Any, bias: Any, mask: Any) -> None:
        super().__init__()
        who = type(self).__name__
        check_matrix(who, "the weight", weight)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("weight", weight)
        self.register_parameter("bias", bias)
        align_parameters(self)
        mask = weights.as_mask(who, mask, (None, self._width()), f"(tokens, {self._side})")
        pattern = weights.from_mask(who, mask)
        pattern = pattern if pattern.format == "block" else CsrPattern.of(mask)
        self._set_pattern(pattern.to(weight.device))

    @classmethod
    def from_dense(cls: type[Self], linear: nn.Linear, mask: Any) -> Self:
        """A new layer that shares the Parameters of `linear`."""
        who = f"{cls.__name__}.from_dense"
        if not isinstance(linear, nn.Linear) or isinstance(linear, Layer):
            raise TypeError(f"{who}: expected a plain nn.Linear, not {type(linear).__name__}")
        if not {"weight", "bias"} <= linear._parameters.keys():
            raise ValueError(
                f"{who}: the weight or the bias is computed from other tensors; "
                "remove the parametrization or the pruning hook first"
            )
        return cls(linear.weight, linear.bias, mask).train(linear.training)

    def _width(self) -> int:
        return self.in_features if self._side == "in" else self.out_features

    def forward(self, input: Tensor) -> Tensor:
        stored, pattern = (self._own_weight(), self.bias), self._pattern()
        self._check_input(input, stored[0])
        tokens = input.shape[-2] if input.dim() > 1 else 1
        if tokens != pattern.shape[0]:
            raise ValueError(
                f"{self._who()}: the input has shape {tuple(input.shape)}, but the mask has shape "
                f"{pattern.shape}; they need the same number of tokens"
            )
        dtype = compute_dtype(input)
        x, weight = input.to(dtype), stored[0].to(dtype)
        bias = None if stored[1] is None else stored[1].to(dtype)
        shape = (*x.shape[:-1], self.out_features)
        if x.is_meta or x.numel() == 0 or needs_torch_operations(x) or self._batch_is_dense(x):
            pruned = pattern.mask().logical_not().view(*x.shape[-2:-1], self._width())
            return self._dense(x, weight, bias, pruned)
        try:
            if x.dim() == 2:
                return self._sparse(pattern, x, weight, bias)
            batch = x.reshape(-1, tokens, self.in_features).unbind()
            matrices = _for_each(len(batch), stored[0], weight)
            biases = _for_each(len(batch), stored[1], bias)
            results = [
                self._sparse(pattern, *each) for each in zip(batch, matrices, biases, strict=True)
            ]
        except (RuntimeError, ValueError) as error:
            raise restored(error, self._who()) from None
        return (results[0] if len(results) == 1 else torch.stack(results)).view(shape)

    def _batch_is_dense(self, x: Tensor) -> bool:
        return self._calls_cost_more(x.dtype) and x.numel() != self._layout[0] * self.in_features

    def _calls_cost_more(self, dtype: torch.dtype) -> bool:
        """Whether a sparse call for each matrix of a batch would cost more than it saves."""
        pattern, narrow = self._pattern(), dtype in (torch.float16, torch.bfloat16)
        per_call = _PRODUCTS_PER_CALL.get(pattern.device.type)
        if per_call is None:
            return False
        cost = pattern.slots * (2 if pattern.format == "block" else 40 if narrow else 4)
        saved = (pattern.shape[0] * pattern.shape[1] - cost) * self._tokens(0)
        return saved * (1 if narrow else 14) < per_call

    def _describe(self, name: str) -> LayerReport:
        record, rows = super()._describe(name), self._reported_rows
        if rows == self._layout[0] or not self._calls_cost_more(compute_dtype(self.weight)):
            return record
        if rows > 0:
            return replace(record, kernel="expand", reason=_DENSE_BATCH)
        return replace(record, reason="; ".join(filter(None, [record.reason, _DENSE_BATCH])))

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None, pruned: Tensor) -> Tensor:
        raise NotImplementedError

    def _sparse(self, pattern: Pattern, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def to_dense(self) -> nn.Linear:
        """A new nn.Linear with the same weight. It masks nothing."""
        weight = parallel.whole(current(self, "weight")).clone()
        return dense_linear(self, weight, self.weight.requires_grad)

    def _adopt(self, pattern: Pattern, state: dict[str, Tensor]) -> None:
        if pattern.shape[1] != self._width() or pattern.columns is None:
            raise ValueError(
                f"{self._who()}: the checkpoint's pattern, of shape {pattern.shape}, "
                f"is not that of a mask of (tokens, {self._width()})"
            )

    def _tokens(self, rows: int) -> int:
        # The weight is the dense operand of every product.
        return self.out_features if self._side == "in" else self.in_features

    def _prepare_densify(self, masked: bool, shared: SharedWeights) -> Callable[[], None]:
        if masked:
            raise ValueError(
                f"{self._who()}: no dense layer has the same outputs; "
                "pass masked=False to drop its mask"
            )
        self._check_own("weight", "densify")

        def commit() -> None:
            self._drop_pattern()
            _classes.set_own_class(self, nn.Linear)

        return commit


class SparseInputLinear(_MaskedTokens):
    """`y = (x * mask) W^T + b`. The mask is (tokens, in), and repeats over leading dimensions."""

    _side = "in"
    _products: ClassVar = {
        "linear": "the output",
        "sampled": "the input gradient",
        "transposed": "the weight gradient",
    }

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None, pruned: Tensor) -> Tensor:
        return F.linear(x.masked_fill(pruned, 0), weight, bias)

    def _sparse(self, pattern: Pattern, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = fixed_linear(pattern, gather(pattern, x), weight, column_major=True)
        if bias is None:
            return y
        if not y.is_cuda or y.element_size() != 2 or torch.compiler.is_compiling():
            return y.add_(bias)
        return add_bias(pattern, y, bias)


class SparseOutputLinear(_MaskedTokens):
    """`y = (x W^T + b) * mask`. The mask is (tokens, out), and repeats over leading dimensions."""

    _side = "out"
    _products: ClassVar = {
        "sampled": "the output",
        "linear": "the input gradient",
        "transposed": "the weight gradient",
    }

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None, pruned: Tensor) -> Tensor:
        return F.linear(x, weight, bias).masked_fill(pruned, 0)

    def _sparse(self, pattern: Pattern, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        values = sampled(pattern, x.t(), weight.t())
        if bias is not None:
            values = values + gather(pattern, bias.expand(pattern.shape))
        return expand(pattern, values)
