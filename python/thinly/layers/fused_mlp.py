"""An MLP's module, made to run its layers fused whenever that is the same as calling them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules

from thinly._modes import as_computed, compute_dtype, needs_torch_operations
from thinly.layers import _classes
from thinly.layers.base import weight_and_bias
from thinly.layers.semi_sparse import SemiSparseWeight
from thinly.recipes._harness import run
from thinly.recipes._sparse_weights import SPARSE_WEIGHTS
from thinly.recipes._steps import fusion_obstacle

_SETTINGS = (bool, int, float, str, type(None))


def _traits(part: Any) -> tuple[Any, ...]:
    """What can change a child's meaning while it stays the same object."""
    if not isinstance(part, nn.Module):
        return ()
    return type(part), part.approximate if isinstance(part, nn.GELU) else None


def _is_watched(child: Any) -> bool:
    return bool(
        child._forward_hooks
        or child._forward_pre_hooks
        or child._backward_hooks
        or child._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or "forward" in child.__dict__
    )


@dataclass(eq=False)
class Fusion:
    """One recognised MLP among a module's children.

    Attributes:
        layers: (first, last), or (gate, up, last).
        activation: An index into ACTIVATIONS.
        parts: The attributes that the MLP was recognised with, as (name, value, traits).
        inner_dropouts: Those before the last layer, which only an unfused call can apply.
        outer_dropouts: Those after it.
        settings: The module's own numbers and switches at that time, as (name, value).
    """

    layers: tuple[SemiSparseWeight, ...]
    activation: int
    parts: tuple[tuple[str, Any, tuple[Any, ...]], ...]
    inner_dropouts: tuple[nn.Dropout, ...] = ()
    outer_dropouts: tuple[nn.Dropout, ...] = ()
    settings: tuple[tuple[str, Any], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        parts = (
            (name, part, tuple(map(_classes.for_pickle, traits)))
            for name, part, traits in self.parts
        )
        return vars(self) | {"parts": tuple(parts)}

    @staticmethod
    def parts_of(named: dict[str, Any]) -> tuple[tuple[str, Any, tuple[Any, ...]], ...]:
        return tuple((name, part, _traits(part)) for name, part in named.items())

    @staticmethod
    def settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
        return tuple(
            (name, value)
            for name, value in vars(module).items()
            if type(value) in _SETTINGS and name != "training" and not name.startswith("_")
        )

    def obstacle(self, parent: nn.Module) -> str | None:
        """Why a call would not be fused here and now."""
        for name, part, traits in self.parts:
            is_child = isinstance(part, nn.Module)
            if (parent._modules.get(name) if is_child else getattr(parent, name, None)) is not part:
                return "a part of its MLP has been replaced"
            if _traits(part) != traits:
                return "a part of its MLP has been changed, or is sharded by itself"
            if is_child and _is_watched(part):
                return "a part of its MLP has hooks"
        for name, value in self.settings:
            now = getattr(parent, name, ())
            if type(now) is not type(value) or now != value:
                return f"its MLP's {name} has been changed"
        if any(dropout.training and dropout.p > 0 for dropout in self.inner_dropouts):
            return "its MLP has dropout between the layers"
        first = self.layers[0]
        device, dtype = first.weight.device, compute_dtype(first.weight)
        for layer in self.layers:
            if layer.recipe != first.recipe:
                return "the layers of its MLP have different recipes"
            if layer.weight.device != device or compute_dtype(layer.weight) != dtype:
                return "the layers of its MLP differ in dtype or device"
        if first.weight.is_meta:
            return "its weight is on the meta device"
        hidden, last = first.out_features, self.layers[-1]
        return (
            fusion_obstacle(device, dtype, hidden, first.in_features)
            or fusion_obstacle(device, dtype, hidden, last.out_features)
            or None
        )

    def takes(self, parent: nn.Module, x: object) -> bool:
        if not isinstance(x, Tensor) or needs_torch_operations(x):
            return False
        return self.obstacle(parent) is None

    def run(self, x: Tensor) -> Tensor:
        parameters: list[Any] = []
        for layer in self.layers:
            weight, bias = weight_and_bias(layer)
            parameters += [layer._oriented(weight), bias]
        first = self.layers[0]
        first._check_input(x, parameters[0])
        x = as_computed(x, parameters[0])
        return run(first._settings(SPARSE_WEIGHTS, x.dtype, self.activation), x, *parameters)


class Fused(nn.Module):
    """Mixed into the class of a module that holds recognised MLPs."""

    _dense_class: type[nn.Module]
    _fusions: tuple[Fusion, ...] = ()

    def _why_unfused(self, fusion: Fusion) -> str | None:
        return fusion.obstacle(self)


class FusedMlp(Fused):
    """For a module that is one MLP."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for fusion in self._fusions:
            if len(args) == 1 and not kwargs and fusion.takes(self, args[0]):
                y = fusion.run(args[0])
                for dropout in fusion.outer_dropouts:
                    y = dropout(y)
                return y
        return super().forward(*args, **kwargs)


class FusedSequential(Fused):
    """For an nn.Sequential with MLPs among its children."""

    def forward(self, input: Any) -> Any:
        children, index = list(self._modules.values()), 0
        while index < len(children):
            child: Any = children[index]
            count = 1
            for fusion in self._fusions:
                if _stands_at(fusion, children, index) and fusion.takes(self, input):
                    child, count = fusion.run, len(fusion.parts)
            input, index = child(input), index + count
        return input

    def _why_unfused(self, fusion: Fusion) -> str | None:
        children = list(self._modules.values())
        in_a_row = any(_stands_at(fusion, children, i) for i in range(len(children)))
        return fusion.obstacle(self) if in_a_row else "a part of its MLP has been replaced"


def _stands_at(fusion: Fusion, children: list[Any], index: int) -> bool:
    following = children[index : index + len(fusion.parts)]
    if len(following) < len(fusion.parts):
        return False
    return all(child is part[1] for child, part in zip(following, fusion.parts, strict=True))


def set_fusions(module: nn.Module, fusions: list[Fusion]) -> None:
    """Makes a module run these fusions. With none, gives it back its own class."""
    cls = module._dense_class if isinstance(module, Fused) else _classes.own_class(module)
    if fusions:
        vars(module)["_fusions"] = tuple(fusions)
        mixin = FusedSequential if is_sequential(cls) else FusedMlp
        _classes.set_own_class(module, _classes.blend(mixin, cls, "Fused"))
    elif isinstance(module, Fused):
        vars(module).pop("_fusions", None)
        _classes.set_own_class(module, cls)


def is_sequential(cls: Any) -> bool:
    return issubclass(cls, nn.Sequential) and cls.forward is nn.Sequential.forward
