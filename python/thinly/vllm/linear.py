"""One of vLLM's linear layers on thinly's kernels.

A 2:4 layer's tensors are all matrices by rows and groups of columns, so vLLM's own loaders merge
and shard them as they would a dense weight. thinly's layers are built from them afterwards.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

import thinly
from thinly.layers import stand_in
from thinly.weights import FP8, ceil_div

DENSE, PACKED, QUANTIZED = "Linear", "SparseLinear", "QuantizedSparseLinear"

_TENSORS = {
    DENSE: ("weight",),
    PACKED: ("values", "bitmask"),
    QUANTIZED: ("values", "bitmask", "scales"),
}


class ThinlyLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """`kinds` has the type of each of the folder's layers that the layer merges."""

    def __init__(self, name: str, kinds: Sequence[str]) -> None:
        self.who, self.kinds = f"thinly: {name!r}", list(kinds)
        # Each tensor that has come, with the part that it filled, or None for all parts.
        self.loaded: set[tuple[str, Any]] = set()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        rows, cols = sum(output_partition_sizes), input_size_per_partition
        if cols != input_size and cols % 8:
            raise ValueError(
                f"{self.who}: its {input_size} inputs make shards of {cols}, which cut through a "
                "group of four or a byte of its bitmask; use a --tensor-parallel-size that gives "
                "multiples of 8"
            )
        if len(set(self.kinds)) == 1:
            self.kinds = self.kinds[:1] * len(output_partition_sizes)
        if len(self.kinds) != len(output_partition_sizes):
            raise ValueError(f"{self.who}: the layers that it merges differ; prune them all alike")
        self.sizes, self.cols, self.dtype = output_partition_sizes, cols, params_dtype

        # Every FP8 value is exact in 16 bits.
        values = params_dtype if PACKED in self.kinds else FP8
        needed = {name for kind in self.kinds for name in _TENSORS[kind]}
        for name, shape, dtype in (
            ("values", (rows, 2 * ceil_div(cols, 4)), values),
            ("bitmask", (rows, ceil_div(cols, 8)), torch.uint8),
            ("scales", (rows,), torch.float32),
            # vLLM warns of each tensor that has another dtype than its Parameter.
            ("weight", (rows, cols), params_dtype if DENSE in self.kinds else stand_in().dtype),
            ("pattern_shape", (4,), torch.int64),
        ):
            parameter = nn.Parameter(
                torch.empty(shape if name in needed else 0, dtype=dtype), requires_grad=False
            )
            dims = {"output_dim": 0} | ({"input_dim": 1} if len(shape) == 2 else {})
            loader = self._loader(name, attributes["weight_loader"])
            set_weight_attrs(parameter, dims | {"weight_loader": loader})
            layer.register_parameter(name, parameter)

    def _loader(self, name: str, load: Callable[..., None]) -> Callable[..., None]:
        def loader(parameter: Tensor, stored: Tensor, part: Any = None) -> None:
            # The shape is the model's, and a packed layer's `weight` is an empty stand-in.
            if name == "pattern_shape" or (name == "weight" and not stored.numel()):
                return
            if not parameter.numel():
                raise ValueError(f"{self.who}: the folder has its {name}, against its config.json")
            load(parameter, stored, *(() if part is None else (part,)))
            self.loaded.update((name, p) for p in (part if isinstance(part, tuple) else (part,)))

        return loader

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM does not look for missing tensors in a quantised model.
        for kind, part in zip(self.kinds, getattr(layer, "shard_ids", [None]), strict=False):
            for name in _TENSORS[kind]:
                if self.loaded.isdisjoint({(name, None), (name, part)}):
                    of = "" if part is None else f" of its part {part!r}"
                    raise ValueError(f"{self.who}: the folder lacks the {name}{of}")
        parts, start = nn.ModuleList(), 0
        for kind, run in itertools.groupby(
            zip(self.kinds, self.sizes, strict=True), lambda p: p[0]
        ):
            rows = sum(size for _, size in run)
            state = {n: getattr(layer, n).data[start : start + rows] for n in _TENSORS[kind]}
            # A slice would keep the unused rows of its tensor alive.
            mixed = rows < sum(self.sizes)
            parts.append(
                self._built(kind, rows, {n: t.clone() if mixed else t for n, t in state.items()})
            )
            start += rows
        for name in ("values", "bitmask", "scales", "pattern_shape"):
            delattr(layer, name)
        # Some models look at its dtype or device.
        layer.weight = nn.Parameter(
            layer.weight.new_empty(0, dtype=self.dtype), requires_grad=False
        )
        layer.thinly_parts = parts.eval()

    def _built(self, kind: str, rows: int, state: dict[str, Tensor]) -> nn.Module:
        cls = nn.Linear if kind == DENSE else getattr(thinly, kind)
        with torch.inference_mode(False):
            part: nn.Module = cls(self.cols, rows, False, "meta", self.dtype).requires_grad_(False)
        if kind != DENSE:
            state["values"] = state["values"].to(FP8 if kind == QUANTIZED else self.dtype)
            shape = [rows, self.cols, 1, 1]
            state["pattern_shape"] = torch.tensor(shape, device=state["values"].device)
        try:
            part.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise ValueError(f"{self.who}: {error}") from None
        return part

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        results = [part(x) for part in layer.thinly_parts]
        y: Tensor = results[0] if len(results) == 1 else torch.cat(results, -1)
        return y if bias is None else y + bias
