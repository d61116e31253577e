"""The layers that stand for one 3-D parameter of pruned experts.

The experts' (out, in) matrices are stacked along the rows, into one 2:4 weight. So its pattern is
stored, changed, guarded and sharded as that of a linear layer is.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from thinly import functional, weights
from thinly._two_four import plans
from thinly.layers._packed import Packed
from thinly.layers.base import Layer, SharedWeights
from thinly.layers.quantized import QuantizedSparseLinear, make_quantized
from thinly.layers.sparse_linear import SparseLinear
from thinly.weights import Pattern


class PackedExperts(Packed):
    """`out_features` counts the rows of all the experts. Their biases stay in their module."""

    experts: int

    _products: ClassVar = {"linear": "the output"}
    _replaces_weight = False
    _split_over = Layer._split_over

    def forward(self, rows: Tensor, ends: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiplies rows that are sorted by expert. `ends` has the end of each expert's."""
        return functional.grouped_linear(rows, ends, self._stack(rows.dtype, bias))

    def _stack(self, dtype: torch.dtype, bias: Tensor | None) -> functional.Stack:
        bitmask, scales = weights.unwatched(self._buffers["bitmask"]), self._buffers.get("scales")
        values: Any = self._parameters.get("values")
        values = self.values if values is None else values
        if scales is None and values.dtype is not dtype:
            values = values.to(dtype)
        return functional.Stack(bitmask, values, bias, scales)

    def _who(self) -> str:
        shape = f"{type(self).__name__}({self.experts} x {self.in_features}, {self._rows()})"
        return shape if is_compiling() or not self._name else f"{shape} {self._name!r}"

    def _rows(self) -> int:
        return self.out_features // self.experts

    def _check_change(self, pattern: Pattern, new_values: bool = False) -> bool:
        if pattern.format != "2:4":
            raise ValueError(
                f"{self._who()}: experts take only a 2:4 pattern, and this is {pattern.format}"
            )
        return super()._check_change(pattern, new_values)

    def _plans(self, tokens: int, dtype: torch.dtype) -> dict[str, str]:
        shape, fp8 = (tokens, self.out_features, self.in_features), "scales" in self._buffers
        found = plans(self._pattern().device, dtype, shape, fp8=fp8, groups=self.experts)
        return {"linear": ": ".join(filter(None, [found.chosen, found.reason]))}

    def to_dense(self) -> Any:
        """The masked weights, as (experts, out, in). Under FSDP2, every rank must call it."""
        return self._dense_weight().unflatten(0, (self.experts, self._rows()))

    def _prepare_densify(self, masked: bool, shared: SharedWeights) -> Callable[[], None]:
        raise ValueError(f"{self._who()}: pass the module that holds these experts")

    def extra_repr(self) -> str:
        return f"experts={self.experts}, in_features={self.in_features}, rows={self._rows()}"


class SparseExperts(PackedExperts, SparseLinear):  # type: ignore[misc]
    """Experts with fixed 2:4 masks, whose `values` train. `thinly.prune` makes them."""

    def dense_grad(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(f"{self._who()}: experts have no dense_grad; use thinly.sparsify")


class QuantizedSparseExperts(PackedExperts, QuantizedSparseLinear):  # type: ignore[misc]
    """Experts with frozen 2:4 weights in FP8. `thinly.quantize` makes them."""


def sparse_experts(name: str, experts: int, pattern: Pattern, values: nn.Parameter) -> Any:
    layer: Any = SparseLinear._holding(pattern, values.detach(), None)
    layer.__class__ = SparseExperts
    layer.experts, layer._name, layer.values = experts, name, values
    return layer


def make_quantized_experts(
    layer: Any, name: str, pattern: Pattern, values: Tensor, scales: Tensor
) -> None:
    """Turns pruned experts into quantised ones in place."""
    make_quantized(layer, name, pattern, values, scales)
    layer.__class__ = QuantizedSparseExperts
