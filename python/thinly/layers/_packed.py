"""What the layers share that store only the kept weights, and so have no dense one."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from thinly.layers import _classes
from thinly.layers._masked_state import DCP
from thinly.layers._patterned import Patterned
from thinly.layers._shown_weight import shown_weight
from thinly.layers.base import Layer, SharedWeights, conv1d_class, dense_linear
from thinly.weights import Pattern


class Packed(Patterned):
    """A layer whose pattern is that of its (out, in) weight, with `values` on it."""

    values: Tensor

    _main_parameter = "values"
    _dense_class: type[nn.Module] = nn.Linear
    # Whether it takes the place of a module that has a `weight`.
    _replaces_weight = True

    @property
    def weight(self) -> Any:
        """The masked weight for a forward that reads it. Otherwise no tensor, but facts of one."""
        like = self._like()
        if (shown := shown_weight(self, like)) is not None:
            return shown
        return _NoDenseWeight(self, like.dtype, like.device, like.requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _refuse(type(self).__name__)
        super().__setattr__(name, value)

    def mask(self) -> Tensor:
        """The (out, in) bool mask."""
        return self._pattern().mask()

    def to_dense(self) -> nn.Linear:
        """A new nn.Linear that holds the masked weight. Under FSDP2, every rank must call it."""
        return dense_linear(self, self._dense_weight(), self.values.requires_grad)

    def _dense_weight(self) -> Tensor:
        raise NotImplementedError

    def _drop_values(self) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Tracers pass `keep_vars` to find the Parameters by name.
        if self._replaces_weight and not (keep_vars or _is_for_shards(sys._getframe())):
            destination[f"{prefix}weight"] = stand_in()

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        key, errors = f"{prefix}weight", others[-1]
        weight = state.pop(key, None) if self._replaces_weight else None
        if weight is not None and (weight.shape != (0, 0) or f"{prefix}unmasked" in state):
            # Without `strict`, it would go on with the weights that it has.
            errors.append(f"{key} is pruned here, but not in the checkpoint; load, then prune")
        super()._load_from_state_dict(state, prefix, *others)

    def _adopt(self, pattern: Pattern, state: dict[str, Tensor]) -> None:
        who, shape = self._who(), pattern.values_shape
        if pattern.shape != (self.out_features, self.in_features):
            raise ValueError(f"{who}: the checkpoint holds a weight of shape {pattern.shape}")
        if state["values"].shape != shape:
            raise ValueError(
                f"{who}: the checkpoint's values have shape {tuple(state['values'].shape)}, "
                f"but its pattern needs {shape}"
            )

    def _check_densify(self) -> None:
        if self._is_fsdp_managed_module:
            raise ValueError(
                f"{self._who()}: FSDP2 cannot take a new weight; call thinly.save on every rank, "
                "load the file into a model that is not sharded and densify that, or call each "
                "layer's to_dense() on every rank"
            )
        self._check_own("bias" if "values" in self._buffers else "values", "densify")

    def _prepare_densify(self, masked: bool, shared: SharedWeights) -> Callable[[], None]:
        self._check_densify()
        weight, cls = self._dense_weight(), self._dense_class
        conv1d = issubclass(cls, conv1d_class() or ())
        dense = nn.Parameter(
            weight.t().contiguous() if conv1d else weight, self.values.requires_grad
        )

        def commit() -> None:
            self._drop_values()
            self._drop_pattern()
            for name in ("_dense_class", *(("in_features", "out_features") if conv1d else ())):
                vars(self).pop(name, None)
            put_first(self, "weight", dense)
            _classes.set_own_class(self, cls)

        return commit


def stand_in() -> Tensor:
    """A `weight` that no dense layer loads, even one that ignores missing and unknown keys."""
    return torch.empty(0, 0, dtype=torch.float32, device="cpu")


def _is_for_shards(frame: FrameType | None) -> bool:
    """torch.distributed.checkpoint refuses a missing key by itself, and would miss the stand-in."""
    while frame is not None:
        if frame.f_globals.get("__name__") == DCP and "options" in frame.f_code.co_varnames:
            return not getattr(frame.f_locals["options"], "full_state_dict", False)
        frame = frame.f_back
    return False


def put_first(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """As a weight comes first, because optimizers' checkpoints go by order."""
    others = dict(module._parameters)
    module._parameters.clear()
    module._parameters.update({name: parameter, **others})


class _NoDenseWeight:
    """The facts that some models look at. Any other use is an error, since it would be lost."""

    def __init__(
        self, layer: Layer, dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> None:
        facts = {
            "dtype": dtype,
            "device": device,
            "is_cuda": device.type == "cuda",
            "requires_grad": requires_grad,
            "shape": torch.Size((layer.out_features, layer.in_features)),
            "ndim": 2,
            "_kind": type(layer).__name__,
        }
        for name, fact in facts.items():
            object.__setattr__(self, name, fact)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        _refuse(vars(self).get("_kind", "layer"), f".{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse(self._kind, f".{name}")

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse(self._kind, "[...]")


def _refuse(kind: str, member: str = "") -> NoReturn:
    raise AttributeError(
        f"a {kind} has no dense weight, so weight{member} can be neither read nor written; "
        "use its values, mask() or to_dense()"
    )
