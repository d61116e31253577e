"""An MLP's module, made to run its layers fused whenever that is the same as calling them."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from thinly import _library
from thinly import _two_four as native
from thinly._modes import as_computed, compute_dtype, is_plain_eager, needs_torch_operations
from thinly.functional import ACTIVATIONS, semi_sparse
from thinly.layers import _classes
from thinly.layers._proof import Proof, prove, read
from thinly.layers.base import weight_and_bias
from thinly.layers.semi_sparse import SemiSparseWeight

_REPLACED = "a part of its MLP has been replaced"
_HOOKED = "a part of its MLP has hooks"


class Fusion:
    """One proven MLP among a module's children."""

    def __init__(self, proof: Proof) -> None:
        self.proof, self.layers, self.activation = proof, proof.layers, proof.activation
        self.names = [name for name, _, _ in proof.parts]
        self._last_call: tuple[list[Any], tuple[Any, ...]] = [], ()

    def __getstate__(self) -> dict[str, Any]:
        """A proof holds for the code that it was made from, so a copy's module makes it anew."""
        return {"layers": self.layers}

    def obstacle(self, parent: nn.Module) -> str | None:
        """Why a call would not be fused here and now."""
        return self._lapse(parent) or self._obstacle_in_layers()

    def _lapse(self, parent: nn.Module) -> str | None:
        """Why the proof does not hold at present."""
        proof, children = self.proof, parent._modules
        if (
            modules._global_forward_hooks
            or modules._global_forward_pre_hooks
            or modules._global_backward_hooks
            or modules._global_backward_pre_hooks
        ):
            return _HOOKED
        for name, child, cls in proof.parts:
            if children.get(name) is not child:
                return _REPLACED
            if type(child) is not cls:
                return "a part of its MLP has been changed, or is sharded by itself"
            if (
                child._forward_hooks
                or child._forward_pre_hooks
                or child._backward_hooks
                or child._backward_pre_hooks
                or ("forward" in child.__dict__ and not _runs_a_hub_kernel(child))
            ):
                return _HOOKED
        for owner, name, value in proof.facts:
            now = read(parent if owner is None else owner, name)
            if now is not value and (type(now) is not type(value) or now != value):
                return f"its MLP's {name} has been changed"
        for dropout in proof.inner_dropouts:
            if dropout.training and dropout.p > 0:
                return "its MLP has dropout between the layers"
        return None

    def _obstacle_in_layers(self) -> str | None:
        first, last = self.layers[0], self.layers[-1]
        recipe, weight = first.recipe, weight_and_bias(first)[0]
        device, dtype = weight.device, compute_dtype(weight)
        for layer in self.layers[1:]:
            if layer.recipe is not recipe and layer.recipe != recipe:
                return "the layers of its MLP have different recipes"
            if recipe.fp8 and layer.training != first.training:
                return "only some layers of its MLP are in eval mode"
            other = weight_and_bias(layer)[0]
            if other.device != device or (
                other.dtype is not weight.dtype and compute_dtype(other) is not dtype
            ):
                return "the layers of its MLP differ in dtype or device"
        hidden = last.in_features
        if weight.is_meta:
            return "its weight is on the meta device"
        if recipe.operand != "weights":
            return "nothing in its MLP is 2:4" if recipe.operand == "none" else None
        if self.proof.gate_half is not None and hidden % 4:
            return "a tile of its first layer lies across the gate and the other half"
        fp8 = first._in_fp8(weight, dtype)
        forward = native.fusion_obstacle(device, dtype, hidden, first.in_features, fp8)
        return forward or native.fusion_obstacle(device, dtype, hidden, last.out_features, fp8)

    def attempt(self, parent: nn.Module, x: Any) -> Tensor | None:
        """The MLP's output, or None if its layers must run, or explain what is wrong with x."""
        if not is_plain_eager(x):
            is_known = isinstance(x, Tensor) and not needs_torch_operations(x)
            is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
            if not is_known or is_traced or self.obstacle(parent):
                return None
            return self.run(x) if self._fits(x) else None
        if self._lapse(parent):
            return None
        # A step is often bound by the host, so a call like the last one skips the other checks.
        device = "cuda" if x.is_cuda else "cpu"
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        inputs: list[Any] = []
        state: list[Any] = [x.dtype, x.device, x.shape[-1:], autocast, _library.backend_changes]
        for layer in self.layers:
            weight, bias = weight_and_bias(layer)
            inputs += weight.t() if layer._stored_transposed else weight, bias
            is_sharded = layer._is_fsdp_managed_module
            state += layer.recipe, layer.training, is_sharded, weight.dtype, weight.device
        last_state, settings = self._last_call
        if state != last_state:
            fits = not self._obstacle_in_layers() and self._fits(x)
            settings = self._settings(as_computed(x, inputs[0])) if fits else ()
            self._last_call = state, settings
        if not settings:
            return None
        x = x if x.dtype is settings[0] else x.to(settings[0])
        return semi_sparse.eager(x, *self._as_three(inputs), *settings)

    def run(self, x: Tensor) -> Tensor:
        inputs: list[Any] = []
        for layer in self.layers:
            weight, bias = weight_and_bias(layer)
            inputs += layer._oriented(weight), bias
        x = as_computed(x, inputs[0])
        return semi_sparse(x, *self._as_three(inputs), *self._settings(x))

    def _fits(self, x: Tensor) -> bool:
        first = self.layers[0]
        weight = weight_and_bias(first)[0]
        return (
            x.dim() > 0
            and x.shape[-1] == first.in_features
            and x.device == weight.device
            and compute_dtype(x) is compute_dtype(weight)
        )

    def _as_three(self, inputs: list[Any]) -> list[Any]:
        """The operator's weights and biases, from those of the layers."""
        if (half := self.proof.gate_half) is None:
            return inputs if len(inputs) == 6 else [*inputs, None, None]
        weights, biases = ((None, None) if t is None else t.chunk(2) for t in inputs[:2])
        return [weights[half], biases[half], weights[1 - half], biases[1 - half], *inputs[2:]]

    def _settings(self, x: Tensor) -> tuple[Any, ...]:
        first = self.layers[0]
        return first._settings(x, first.recipe.operand, native.ACTIVATIONS[self.activation])

    def unfused(self, forwards: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
        """The same MLP, with other functions in its layers' places."""
        outputs: Sequence[Tensor] = [forward(x) for forward in forwards[:-1]]
        if (half := self.proof.gate_half) is not None:
            outputs = outputs[0].chunk(2, -1)[:: -1 if half else 1]
        hidden = ACTIVATIONS[self.activation](outputs[0])
        return forwards[-1](hidden * outputs[1] if len(outputs) == 2 else hidden)


def _runs_a_hub_kernel(child: Any) -> bool:
    """transformers swaps in such a kernel for the class's own forward, as the same function."""
    return "_kernel_repo" in child.__dict__ and isinstance(child.forward, MethodType)


class Fused(nn.Module):
    """Mixed into the class of a module that holds proven MLPs."""

    _dense_class: type[nn.Module]
    _fusions: tuple[Fusion, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        layers = {layer for fusion in self._fusions for layer in fusion.layers}
        self._fusions = tuple(find_fusions(self, layers, set()))

    def _obstacles(self) -> dict[Fusion, str | None]:
        stored = vars(self).get("_old_forward", vars(self).get("forward", type(self).forward))
        if inspect.unwrap(getattr(stored, "__func__", stored)) is not type(self).forward:
            return dict.fromkeys(self._fusions, "the forward of its MLP has been replaced")
        return {fusion: fusion.obstacle(self) for fusion in self._fusions}


class FusedMlp(Fused):
    """For a module that is one MLP."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for fusion in self._fusions:
            y = fusion.attempt(self, args[0]) if len(args) == 1 and not kwargs else None
            if y is not None:
                for dropout in fusion.proof.outer_dropouts:
                    y = dropout(y)
                return y
        return super().forward(*args, **kwargs)


class FusedSequential(Fused):
    """For an nn.Sequential with MLPs among its children."""

    def forward(self, input: Any) -> Any:
        names, children = list(self._modules), list(self._modules.values())
        starting = {fusion.names[0]: fusion for fusion in self._fusions}
        index = 0
        while index < len(names):
            fusion, y = starting.get(names[index]), None
            if fusion is not None and names[index : index + len(fusion.names)] == fusion.names:
                y = fusion.attempt(self, input)
            if fusion is None or y is None:
                input, index = children[index](input), index + 1  # type: ignore[misc]
            else:
                input, index = y, index + len(fusion.names)
        return input

    def _obstacles(self) -> dict[Fusion, str | None]:
        names, found = list(self._modules), super()._obstacles()
        places = {name: place for place, name in enumerate(names)}
        for fusion in self._fusions:
            start = places.get(fusion.names[0], 0)
            if names[start : start + len(fusion.names)] != fusion.names:
                found[fusion] = _REPLACED
        return found


def find_fusions(parent: nn.Module, layers: set[Any], taken: set[Any]) -> Iterator[Fusion]:
    """The MLPs among a module's children that involve `layers`, and none of `taken`."""
    taken = set(taken)
    for forward, own in _candidates(parent):
        if layers.isdisjoint(own) or not taken.isdisjoint(own) or not _could_be_an_mlp(own):
            continue
        proof = prove(parent, forward, own)
        if isinstance(proof, Proof):
            taken.update(own)
            yield Fusion(proof)
            continue
        for layer in layers.intersection(own):
            vars(layer)["_unfused_reason"] = (
                "its MLP is not GELU, ReLU, squared ReLU or SiLU between linear layers, "
                f"plain or gated, and nothing besides ({proof})"
            )


def _candidates(parent: nn.Module) -> Iterator[tuple[Callable[..., Any], list[Any]]]:
    """Functions of the module and a tensor, each with the converted layers that it may call."""
    cls: Any = _plain_class(parent)
    names, children = list(parent._modules), list(parent._modules.values())
    places = [i for i, child in enumerate(children) if isinstance(child, SemiSparseWeight)]
    if not _is_sequential(cls):
        yield cls.forward, list(dict.fromkeys(children[place] for place in places))
        return
    for start, end in itertools.pairwise(places):
        yield partial(_in_turn, names[start : end + 1]), [children[start], children[end]]


def _in_turn(names: list[str], module: nn.Module, x: Tensor) -> Tensor:
    for name in names:
        x = getattr(module, name)(x)
    return x


def _could_be_an_mlp(layers: list[Any]) -> bool:
    """Whether they compute as a fused form would, and in some order have an MLP's sizes."""
    if len(layers) not in (2, 3):
        return False
    return all(type(layer).forward is SemiSparseWeight.forward for layer in layers) and any(
        all(first.out_features in (last.in_features, 2 * last.in_features) for first in firsts)
        for *firsts, last in itertools.permutations(layers)
    )


def set_fusions(module: nn.Module, fusions: list[Fusion]) -> None:
    """Makes a module run these fusions. With none, gives it back its own class."""
    cls = _plain_class(module)
    for fusion in module._fusions if isinstance(module, Fused) else ():
        vars(fusion.layers[-1]).pop("_ends_mlp", None)
        vars(fusion.layers[0]).pop("_is_gate", None)
    for fusion in fusions:
        fusion.layers[-1]._ends_mlp = True
        fusion.layers[0]._is_gate = len(fusion.layers) == 3
    if fusions:
        vars(module)["_fusions"] = tuple(fusions)
        mixin = FusedSequential if _is_sequential(cls) else FusedMlp
        _classes.set_own_class(module, _classes.blend(mixin, cls, "Fused"))
    elif isinstance(module, Fused):
        vars(module).pop("_fusions", None)
        _classes.set_own_class(module, cls)


def _plain_class(module: nn.Module) -> type:
    return module._dense_class if isinstance(module, Fused) else _classes.own_class(module)


def _is_sequential(cls: Any) -> bool:
    return issubclass(cls, nn.Sequential) and cls.forward is nn.Sequential.forward
