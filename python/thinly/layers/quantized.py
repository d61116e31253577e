"""The layer that serves a 2:4 weight in FP8."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinly import functional, weights
from thinly._library import restored
from thinly._modes import as_computed, is_plain_eager, needs_torch_operations
from thinly.functional import LINEAR
from thinly.layers._packed import Packed
from thinly.layers.sparse_linear import SparseLinear, make_sparse
from thinly.records import LayerReport
from thinly.weights import FP8, Pattern, TwoFourPattern

# As integers, no conversion of dtype touches them.
_STORED_AS = {"values": (FP8, torch.uint8), "scales": (torch.float32, torch.int32)}

_PART_VALUES = 2**24


class QuantizedSparseLinear(Packed):
    """`y = x W^T + b`, where W is 2:4 and frozen, and both x and W are rounded to FP8.

    W is `values` times `scales`, which has one number for each row. Each token of x is rounded with
    a scale of its own, so its result does not depend on its batch. Gradients reach the input and
    the bias. Make one with `thinly.quantize`. The constructor gives a layer that keeps no weight,
    for `load_state_dict` to fill.
    """

    values: Tensor
    scales: Tensor
    # What it takes and gives. This follows `.half()` and `.to()`, which leave the weight as it is.
    dtype: torch.dtype

    _products: ClassVar = {"linear": "the output"}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        rows, cols = weights.checked_shape(type(self).__name__, (out_features, in_features))
        self.out_features, self.in_features = rows, cols
        zeros = torch.zeros(rows, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        bits = zeros.new_zeros(rows, weights.ceil_div(cols, 8), dtype=torch.uint8)
        values = bits.new_zeros(rows, 2 * weights.ceil_div(cols, 4)).view(FP8)
        self._set_pattern(TwoFourPattern(bits, None, (rows, cols), values.numel()))
        self._take(values, zeros.new_ones(rows, dtype=torch.float32), zeros.dtype)

    def _take(self, values: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        self._buffers.update(values=values, scales=scales)
        self.dtype = dtype

    def forward(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers
        values, scales = buffers["values"], buffers["scales"]
        plain = "bias" in self._parameters
        bias = self._parameters["bias"] if plain else self.bias
        direct = is_plain_eager(input) and not values.is_meta
        if not direct:
            self._check_input(input, self._like())
            if needs_torch_operations(input):
                raise ValueError(
                    f"{self._who()}: it works neither under torch.func or forward-mode "
                    "differentiation, nor on nested or sparse inputs; use its to_dense() there"
                )
        # A step is often bound by the host, so a bad input is explained only once it has failed.
        try:
            as_it_is = input.dtype is self.dtype and not torch.is_autocast_enabled(
                "cuda" if input.is_cuda else "cpu"
            )
            x = input if as_it_is else as_computed(input, self._like())
            product = LINEAR.eager if direct else LINEAR.twin
            bitmask = weights.unwatched(buffers["bitmask"])
            return product(values, x, bias, scales, bitmask, None, self._layout, False, False)
        except (AttributeError, IndexError, RuntimeError, ValueError) as error:
            self._check_input(input, self._like())
            raise restored(error, self._who()) from None

    def _like(self) -> Tensor:
        return self.scales.new_empty(0, dtype=self.dtype)

    def _dense_weight(self) -> Tensor:
        return self._masked_weight(self._like())

    def _masked_weight(self, stored: Tensor) -> Tensor:
        values = weights.widened(self.values, self.scales, stored.dtype)
        return functional.expand(self._pattern(), values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        dtype, moved = fn(self._like()).dtype, {}
        for name, (own, bits) in _STORED_AS.items():
            integers = self.get_buffer(name).view(bits)
            result = fn(integers)
            moved[name] = (result if result.dtype is bits else integers.to(result.device)).view(own)
        kept = {name: self._buffers[name] for name in moved}
        self._buffers.update(dict.fromkeys(moved))
        try:
            super()._apply(fn, recurse)
            kept, self.dtype = moved, dtype  # type: ignore[assignment]
        finally:
            self._buffers.update(kept)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Outside torch.save, pickle cannot read a float8 tensor back.
        values = self.values.view(torch.uint8)
        return super().__getstate__() | {"_buffers": self._buffers | {"values": values}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.values = self.values.view(FP8)

    def _adopt(self, pattern: Pattern, state: dict[str, Tensor]) -> None:
        super()._adopt(pattern, state)
        if state["values"].dtype is not FP8 or pattern.format != "2:4":
            raise ValueError(
                f"{self._who()}: the checkpoint's layer is not quantized; "
                "load it before thinly.quantize, or use thinly.load"
            )

    def _plans(self, tokens: int, dtype: torch.dtype) -> dict[str, str]:
        return functional.plans(self._pattern(), dtype, tokens, quantized=True)

    def _describe(self, name: str) -> LayerReport:
        record = super()._describe(name)
        return record if record.reason else replace(record, kernel=f"{record.kernel}, FP8")

    def _drop_values(self) -> None:
        del self._buffers["values"], self._buffers["scales"], self.dtype


def quantized_values(who: str, layer: SparseLinear) -> tuple[Tensor, Tensor]:
    """A 2:4 layer's values in FP8, and their scales."""
    # Going through the matrix clears the spare slots, which may hold anything.
    kept = functional.gather(layer._pattern(), layer._dense_weight())
    values = torch.empty_like(kept, dtype=weights.FP8)
    scales = kept.new_empty(len(kept), dtype=torch.float32)
    # In parts, since rounding takes several copies in fp32, and experts have billions of weights.
    step = max(_PART_VALUES // max(kept.shape[1], 1), 1)
    for part in (slice(row, row + step) for row in range(0, len(kept), step)):
        values[part], scales[part] = weights.rounded_rows(kept[part])
    if not scales.isfinite().all():
        raise ValueError(
            f"{who}: row {int(scales.isfinite().logical_not().nonzero()[0])} of its weight is not "
            "finite, so it has no scale; mend the weight, or leave the layer out with exclude="
        )
    return values, scales


def make_quantized(
    module: Any, name: str, pattern: Pattern, values: Tensor, scales: Tensor
) -> None:
    """Turns a linear layer into a `QuantizedSparseLinear` in place. It keeps its dtype."""
    if isinstance(module, QuantizedSparseLinear):
        module._set_pattern(pattern, new_values=True)
        module._name, dtype = name, module.dtype
    else:
        dtype = module.weight.dtype
        make_sparse(module, name, pattern, nn.Parameter(scales.new_empty(0, dtype=dtype)))
        module._drop_values()
        module.__class__ = QuantizedSparseLinear
    module._take(values, scales, dtype)
