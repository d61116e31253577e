"""What a checkpoint will make of a module of experts, whose pruned matrices are its children."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thinly._checks import check_numbers
from thinly._two_four import plans
from thinly.checkpoint import _layers
from thinly.checkpoint._changes import Change, Place
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint._slots import joined
from thinly.convert import obstacles
from thinly.layers import (
    ExpertMatrix,
    Layer,
    PackedExperts,
    QuantizedSparseExperts,
    SparseExperts,
    align_parameters,
    expert_keys,
    expert_layer,
    make_quantized_experts,
    make_sparse,
    put_experts,
    sparse_experts,
)
from thinly.weights import FP8


def owners(checkpoint: Checkpoint, modules: Mapping[str, nn.Module]) -> dict[str, str | None]:
    """For each record, the name of the module that it changes, if the model has that."""
    found: dict[str, str | None] = {}
    for name, record in checkpoint.manifest.layers.items():
        owner, _, key = name.rpartition(".") if record.experts else (name, "", "")
        fits = owner in modules and (not record.experts or key in expert_keys(modules[owner]))
        found[name] = owner if fits else None
    return found


def change_of(checkpoint: Checkpoint, name: str, module: Any, keeps_dtype: bool = False) -> Change:
    kind = ExpertsChange if expert_keys(module) else Change
    return kind(checkpoint, name, module, keeps_dtype)


class ExpertsChange(Change):
    """Its places include those of its pruned matrices, such as "down_proj.values"."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, module: Any, keeps_dtype: bool = False
    ) -> None:
        super().__init__(checkpoint, name, module, keeps_dtype)
        self.matrices = [
            _Matrix(checkpoint, joined(name, key), ExpertMatrix(module, key), self.places)
            for key in expert_keys(module)
            if joined(name, key) in checkpoint.manifest.layers
            or isinstance(expert_layer(module, key), Layer)
        ]

    def ignored_keys(self) -> list[str]:
        patterns = ((x.key, x.pattern) for x in self.matrices if x.pattern is not None)
        own = [f"{key}.{name}" for key, pattern in patterns for name in pattern.buffers()]
        return [*super().ignored_keys(), *own]

    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        super().prepare(tensors)
        for matrix in self.matrices:
            matrix.prepare(tensors)

    def commit(self, tensors: Mapping[str, Tensor]) -> None:
        for matrix in self.matrices:
            matrix.commit(tensors, self._keeps_dtype)
        super().commit({key: tensor for key, tensor in tensors.items() if "." not in key})
        if self.matrices:
            align_parameters(self.module)


class _Matrix:
    """One matrix that is converted in the model or in the checkpoint. It edits `places`."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, place: ExpertMatrix, places: dict[str, Place]
    ) -> None:
        self.name, self.key, self.record = name, place.key, checkpoint.manifest.layers.get(name)
        self._who, self._place = f"{checkpoint.who}: layer {name!r}", place
        self._old: Any = expert_layer(place.holder, place.key)
        self._check_fit()
        self.pattern = None if self.record is None else _layers.stored_pattern(checkpoint, name)

        key, old, (count, rows, cols) = self.key, self._old, place.shape
        if isinstance(old, QuantizedSparseExperts):
            self._like: Any = nn.Parameter(old._like())
        else:
            self._like = old.values if isinstance(old, SparseExperts) else old.weight
        if self.pattern is None:
            if isinstance(old, PackedExperts):
                dense = (cols, rows) if place.holder.is_transposed else (rows, cols)
                places[key] = Place(self._like, (count, *dense), True, stays=False)
            return
        places.pop(key, None)
        shape = tuple(self.pattern.values_shape)
        if not self._is_quantized():
            stays = isinstance(old, SparseExperts)
            places[f"{key}.values"] = Place(self._like, shape, True, stays=stays)
            return
        stays = isinstance(old, QuantizedSparseExperts)
        for part, sides, dtype in (("values", shape, FP8), ("scales", shape[:1], torch.float32)):
            like = getattr(old, part) if stays else self._like
            places[f"{key}.{part}"] = Place(like, sides, False, stays=stays, dtype=dtype)

    def _is_quantized(self) -> bool:
        return self.record is not None and self.record.dtype is not None

    def _check_fit(self) -> None:
        record, old, holder = self.record, self._old, self._place.holder
        if isinstance(old, Layer) and not isinstance(old, QuantizedSparseExperts):
            old._check_own("values" if isinstance(old, SparseExperts) else "weight", "loading")
        if record is None:
            return
        for reason in obstacles(holder, {"": old}).values():
            raise ValueError(f"{self._who}: it cannot become {record.type}, since {reason}")
        count = max(record.experts, 1)
        stored = record.experts, record.out_features // count, record.in_features
        flipped = not record.is_packed and record.transposed != holder.is_transposed
        if stored != self._place.shape or flipped:
            raise ValueError(
                "{}: it has {} experts of {} x {}, but the model has {} of {} x {}{}; build the "
                "model as it was built for saving".format(
                    self._who, *stored, *self._place.shape, ", laid out otherwise" * flipped
                )
            )

    def _main(self, tensors: Mapping[str, Tensor]) -> Any:
        return tensors[self.key if self.pattern is None else f"{self.key}.values"]

    def _keeps_values(self, tensors: Mapping[str, Tensor]) -> bool:
        return isinstance(self._old, PackedExperts) and self._old.values is self._main(tensors)

    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        main = self._main(tensors)
        if self.record is not None and not self._is_quantized():
            check_numbers(self._who, "its weight", main)
            plans(main.device, main.dtype)
        if self.pattern is not None:
            self.pattern = self.pattern.to(main.device, copy=True)
        if isinstance(self._old, PackedExperts):
            pattern = self.pattern or self._old._pattern()
            self._old._check_change(pattern, not self._keeps_values(tensors))

    def commit(self, tensors: Mapping[str, Tensor], keeps_dtype: bool) -> None:
        name, record, pattern, layer = self.name, self.record, self.pattern, self._old
        main = self._main(tensors)
        if record is None or pattern is None:
            put_experts(self._place, name, main, None if record is None else record.recipe)
        elif self._keeps_values(tensors):
            layer._set_pattern(pattern)
        elif self._is_quantized():
            dtype = self._like.dtype
            if self._like.is_meta and not keeps_dtype:
                dtype = getattr(torch, str(record.dtype))
            scales = tensors[f"{self.key}.scales"]
            if not isinstance(layer, PackedExperts):
                layer = sparse_experts(name, record.experts, pattern, nn.Parameter(scales[:0]))
                put_experts(self._place, name, layer)
            make_quantized_experts(layer, name, pattern, main, scales)
            layer.dtype = dtype
        elif isinstance(layer, SparseExperts):
            make_sparse(layer, name, pattern, main)
        else:
            put_experts(self._place, name, sparse_experts(name, record.experts, pattern, main))
