"""What a checkpoint will make of one module. Nothing changes until `commit`, which cannot fail."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune as torch_prune

from thinly import guards
from thinly._checks import check_numbers
from thinly._two_four import plans
from thinly.checkpoint import _layers, _torch_masks
from thinly.checkpoint._reading import Checkpoint
from thinly.checkpoint._slots import joined
from thinly.convert import LAYER_TYPES, obstacles
from thinly.layers import (
    Layer,
    Patterned,
    QuantizedSparseLinear,
    SemiSparseWeight,
    SparseLinear,
    align_parameters,
    conv1d_class,
    is_conv1d,
    is_linear,
    make_quantized,
    make_semi_sparse,
    make_sparse,
    own_parameters,
    set_own_class,
)
from thinly.weights import BUFFER_DTYPES


@dataclass(frozen=True, eq=False)
class Place:
    """A parameter or a buffer that a module will have.

    Attributes:
        like: The tensor that is there, or that it replaces.
        stays: Whether `like` itself can take the stored values.
        dtype: If the format fixes it.
    """

    like: Tensor
    shape: tuple[int, ...]
    is_parameter: bool
    is_transient: bool = False
    stays: bool = True
    dtype: torch.dtype | None = None


class Change:
    """The places are all of the module's own tensors, apart from a pattern's."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, module: Any, keeps_dtype: bool = False
    ) -> None:
        """With `keeps_dtype`, a quantised layer ignores the saved one even on the meta device."""
        self._keeps_dtype = keeps_dtype
        self.module, self.name, self.record = module, name, checkpoint.manifest.layers.get(name)
        self._who = f"{checkpoint.who}: layer {name!r}"
        self._cls = None if self.record is None else LAYER_TYPES[self.record.type]
        self._make_dense: Callable[[], None] | None = None
        self.pattern = None
        self.places = self._present_places()
        if self.record is not None:
            self._check_fit()
            self.pattern = _layers.stored_pattern(checkpoint, name)
        if self.record is not None or isinstance(module, Layer):
            self._plan_weight()
        self._masked = [
            key
            for key, place in self.places.items()
            if place.is_parameter
            and joined(name, f"{key}_orig") in checkpoint.tensors
            and joined(name, f"{key}_mask") in checkpoint.tensors
        ]
        for key in self._masked:
            place = self.places[f"{key}_orig"] = self.places.pop(key)
            self.places[f"{key}_mask"] = replace(place, is_parameter=False, stays=False)

    def ignored_keys(self) -> list[str]:
        """What a checkpoint may hold for the module beside its places."""
        return [*self._masked, *(self.pattern.buffers() if self.pattern else ())]

    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        """Does all that is left that can fail. `tensors` are those that the places will hold."""
        module, record = self.module, self.record
        if record is not None:
            kinds = set()
            for key, tensor in tensors.items():
                if key in ("weight", "values", "bias") and self.places[key].is_parameter:
                    check_numbers(self._who, f"its {key!r}", tensor)
                    kinds.add((tensor.device, tensor.dtype))
            for kind in kinds:
                plans(*kind)
        if self.pattern is not None:
            self.pattern = self.pattern.to(self._device(tensors), copy=True)
        if isinstance(module, Patterned):
            keeps = self.pattern is not None and self._keeps_values(tensors)
            module._check_change(self.pattern or module._pattern(), not keeps)
        if isinstance(module, Layer) and not self._converts_directly():
            self._make_dense = module._prepare_densify(False, {})

    def commit(self, tensors: Mapping[str, Tensor]) -> None:
        module, before = self.module, own_parameters(self.module)
        _torch_masks.remove(module)
        if self._make_dense is not None:
            self._make_dense()
        if self.record is not None:
            self._convert(tensors)
        for key in self._masked:
            torch_prune.identity(module, key)
        for key, tensor in tensors.items():
            if (module._parameters | module._buffers).get(key) is not tensor:
                # Recurrent layers keep a list of their weights, which only assignment updates.
                setattr(module, key, tensor)
        for old in before:
            if not old.is_meta and not any(old is new for new in tensors.values()):
                guards.retire(old, f"{self.name or 'the model'} was loaded", module)

    def _present_places(self) -> dict[str, Place]:
        module = self.module
        own = module._parameters | module._buffers
        masked = _torch_masks.masked_names(module)
        left_out = {f"{key}_mask" for key in masked}
        left_out |= BUFFER_DTYPES.keys() if isinstance(module, Patterned) else set()
        plain_names = {f"{key}_orig": key for key in masked}
        return {
            plain_names.get(key, key): Place(
                tensor,
                () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape),
                key in module._parameters,
                key in module._non_persistent_buffers_set,
            )
            for key, tensor in own.items()
            if tensor is not None and key not in left_out
        }

    def _check_fit(self) -> None:
        who, record, module = self._who, self.record, self.module
        assert record is not None
        if not is_linear(module):
            raise ValueError(
                f"{who}: the model has a {type(module).__name__} there, not a linear one"
            )
        is_ours = isinstance(module, Layer)
        found = {} if is_ours else obstacles(module, {"": module}, allow_torch_masks=True)
        for reason in found.values():
            raise ValueError(f"{who}: it cannot become a {record.type}, since {reason}")
        shape = self._sides()
        if shape != (record.out_features, record.in_features):
            raise ValueError(
                f"{who}: it is {record.out_features} x {record.in_features}, but the model's is "
                f"{shape[0]} x {shape[1]}; build the model as it was built for saving"
            )
        if not record.is_packed and self._is_transposed() != record.transposed:
            stored = "a Conv1D" if record.transposed else "an nn.Linear"
            raise ValueError(f"{who}: it came from {stored}, but is a {type(module).__name__} here")

    def _sides(self) -> tuple[int, ...]:
        if isinstance(self.module, Layer):
            return self.module.out_features, self.module.in_features
        return self.places["weight"].shape[:: -1 if is_conv1d(self.module) else 1]

    def _is_transposed(self) -> bool:
        dense_class = getattr(self.module, "_dense_class", type(self.module))
        return issubclass(dense_class, conv1d_class() or ())

    def _plan_weight(self) -> None:
        module, record, places, sides = self.module, self.record, self.places, self._sides()
        was_packed = isinstance(module, SparseLinear | QuantizedSparseLinear)
        packs = record is not None and record.is_packed
        if not (was_packed or packs):
            return
        if (old := places.pop("values" if was_packed else "weight", None)) is None:
            raise ValueError(f"{self._who}: its weight is computed from other tensors; undo that")
        like, scales = old.like, None
        if isinstance(module, QuantizedSparseLinear):
            like = nn.Parameter(like.new_empty(0, dtype=module.dtype))
            scales = places.pop("scales")
        self._old_weight = like
        if self.pattern is None or not packs:
            shape = sides[::-1] if self._is_transposed() else sides
            places["weight"] = Place(like, shape, True, stays=False)
            return
        shape = tuple(self.pattern.values_shape)
        stays = isinstance(module, self._cls or ()) and old.shape == shape
        if self._cls is SparseLinear:
            places["values"] = Place(like, shape, True, stays=stays)
        else:
            places["values"] = Place(old.like, shape, False, stays=stays, dtype=torch.float8_e4m3fn)
            like = old.like if scales is None else scales.like
            places["scales"] = Place(like, sides[:1], False, stays=stays, dtype=torch.float32)

    def _converts_directly(self) -> bool:
        if self._cls is QuantizedSparseLinear and isinstance(self.module, SparseLinear):
            return True
        return isinstance(self.module, self._cls or ())

    def _main(self, tensors: Mapping[str, Tensor]) -> Any:
        key = "values" if self.record and self.record.is_packed else "weight"
        return tensors[key] if key in tensors else tensors[f"{key}_orig"]

    def _device(self, tensors: Mapping[str, Tensor]) -> torch.device:
        main, hook = self._main(tensors), vars(self.module).get("_hf_hook")
        # A layer that accelerate has offloaded keeps its pattern where it runs.
        return (
            torch.device(getattr(hook, "execution_device", "cpu")) if main.is_meta else main.device
        )

    def _keeps_values(self, tensors: Mapping[str, Tensor]) -> bool:
        own, main = self.module._parameters | self.module._buffers, self._main(tensors)
        is_there = any(tensor is main for tensor in own.values())
        return is_there and isinstance(self.module, self._cls or ())

    def _convert(self, tensors: Mapping[str, Tensor]) -> None:
        module, record, pattern, cls = self.module, self.record, self.pattern, self._cls
        assert record is not None
        assert cls is not None
        if pattern is not None and self._keeps_values(tensors):
            module._set_pattern(pattern)
        elif pattern is not None and cls is SparseLinear:
            make_sparse(module, self.name, pattern, self._main(tensors))
        elif pattern is not None and cls is QuantizedSparseLinear:
            dtype = self._old_weight.dtype
            if self._old_weight.is_meta and not self._keeps_dtype:
                dtype = getattr(torch, str(record.dtype))
            make_quantized(module, self.name, pattern, tensors["values"], tensors["scales"])
            module.dtype = dtype
        elif record.recipe is not None and cls is SemiSparseWeight:
            make_semi_sparse(module, self.name, record.recipe)
        else:
            if not isinstance(module, cls):
                set_own_class(module, cls)
            if pattern is None:
                module.recipe = record.recipe
            else:
                module._set_pattern(pattern, new_values=True)
        align_parameters(module)
        vars(module)["_name"] = self.name
