"""transformers' modules of experts: recognising one, and running one that is converted.

Its registry of implementations defines what such a module holds and computes. The registry does not
run a converted one, since its choice is the whole model's, is shared with every model of the same
configuration, and is not saved. So the module gets a class with its own `forward`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from thinly import functional, guards, parallel
from thinly._checks import check_same_device, check_tensor
from thinly.functional import Gate, Trained
from thinly.layers import _classes
from thinly.layers._masked_state import MaskedState
from thinly.layers._shown_weight import reading_forward
from thinly.layers.expert_views import ExpertMatrix, SemiSparseExperts
from thinly.layers.experts import PackedExperts
from thinly.recipe import Recipe

_REGISTRY = "transformers.integrations.moe"
# The tokens, and for each the indices of its experts and their weights.
Call = tuple[Tensor, Tensor, Tensor]

_ADDED = ("_recipes", "_gate", "_order", "_name", "_handed_dtype")


def expert_keys(module: nn.Module) -> tuple[str, ...]:
    """The names of its two matrices if it is a module of experts, and else none."""
    settings = vars(module)
    if not ("is_transposed" in settings and "has_bias" in settings):
        return ()
    keys = _keys(module)
    if isinstance(module, ConvertedExperts):
        return keys
    is_stack = (getattr(module._parameters.get(key), "ndim", 0) == 3 for key in keys)
    return keys if all(is_stack) and hasattr(module, "_apply_gate") else ()


def expert_layer(module: Any, key: str) -> nn.Module:
    """One of its matrices, as a layer."""
    if key in module._modules:
        return module._modules[key]
    return (SemiSparseExperts if key in vars(module).get("_recipes", ()) else ExpertMatrix)(
        module, key
    )


def named_layers(model: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, Any]]:
    """`named_modules`, with a layer for each matrix of experts, under the matrix's name."""
    for name, module in model.named_modules(remove_duplicate=remove_duplicate):
        if not isinstance(module, PackedExperts) or module is model:
            yield name, module
        for key in expert_keys(module):
            yield f"{name}.{key}" if name else key, expert_layer(module, key)


def expert_places(model: nn.Module) -> dict[nn.Module, ExpertMatrix]:
    """For the layer of each matrix of experts, where that matrix is."""
    places = ((module, key) for module in model.modules() for key in expert_keys(module))
    return {expert_layer(*place): ExpertMatrix(*place) for place in places}


def why_not_experts(module: Any) -> str | None:
    """Why a module of experts may compute something else than thinly would."""
    if isinstance(module, ConvertedExperts):
        return None
    if getattr(type(module).forward, "__globals__", {}).get("__name__") != _REGISTRY:
        return f"{type(module).__name__} has its own forward"
    if vars(module).get("has_post_expert_norm"):
        return f"{type(module).__name__} normalises each expert's output"
    return "it is split by expert parallelism" if vars(module).get("_is_expert_parallel") else None


def multiply_experts(
    module: Any,
    call: Call,
    operand: Callable[[str, torch.dtype], Any],
    gate: Gate | None = None,
) -> Tensor:
    """What a module of experts computes. `operand` gives each of its matrices, by name.

    As transformers' own do, it computes in the dtype of its weights, and returns that of its input.
    """
    (x, indices, weights), (first, second) = call, _keys(module)
    count, dtype = _checked(module, first, call)
    rows = x if x.dtype is dtype else x.to(dtype)
    steps = operand(first, dtype), gate or gate_of(module), operand(second, dtype)
    y = functional.experts(rows, indices, weights, count, *steps)
    return y if y.dtype is x.dtype else y.to(x.dtype)


def _checked(module: Any, key: str, call: Call) -> tuple[int, torch.dtype]:
    """How many experts there are, and the dtype in which they compute here and now."""
    x, indices, weights = call
    check_tensor(type(module).__name__, "the input", x)
    layer = module._modules.get(key)
    if layer is None:
        stored = _stored(module, key)
        count, width = stored.shape[0], stored.shape[1 if module.is_transposed else 2]
        dtype = stored.dtype
    else:
        stored, count, width = layer._buffers["bitmask"], layer.experts, layer.in_features
        dtype = layer.dtype if "scales" in layer._buffers else layer.values.dtype
    if x.dim() != 2 or x.shape[1] != width:
        raise ValueError(
            f"{_who(module)}: the input has shape {tuple(x.shape)}, but must be (tokens, {width})"
        )
    if indices.dim() != 2 or indices.shape[0] != x.shape[0] or indices.shape != weights.shape:
        raise ValueError(
            f"{_who(module)}: the indices have shape {tuple(indices.shape)} and their weights "
            f"{tuple(weights.shape)}, but both must be ({x.shape[0]}, experts for each token)"
        )
    if stored.device != x.device and not (layer is not None and _is_hooked(layer)):
        check_same_device(_who(module), "the input", x, "the layer", stored)
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
    return count, dtype


def gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    """What lies between its two products."""
    return module._apply_gate if getattr(module, "has_gate", True) else module.act_fn


def operand_of(module: Any, key: str, dtype: torch.dtype) -> Any:
    """One of its matrices, as `functional.experts` takes it."""
    layer, bias = module._modules.get(key), bias_of(module, key)
    if layer is None:
        weight, recipe = _stored(module, key), module.__dict__.get("_recipes", {}).get(key)
        masks = recipe is not None and recipe.operand == "weights"
        weight = weight.transpose(1, 2) if module.is_transposed else weight
        keeps = "_is_fsdp_managed_module" not in module.__dict__
        return Trained(weight, bias, _algorithm(recipe) if masks else None, keeps)
    if _is_hooked(layer):
        return lambda rows, ends: layer(rows, ends, bias)
    return layer._stack(dtype, bias)


def bias_of(module: Any, key: str) -> Tensor | None:
    return getattr(module, f"{key}_bias") if module.has_bias else None


class ConvertedExperts(MaskedState):
    """A pruned matrix is a child under the parameter's name. One that trains keeps its Parameter.

    Attributes:
        _recipes: Those of the matrices that train.
        _gate: The name of the gate, if the kernels know it, and the class of its activation.
        _order: The names of the dense module's Parameters.
    """

    _recipes: Any = MappingProxyType({})
    _gate: tuple[str, type] | None
    _order: list[str]
    _dense_class: Any
    _name: str

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        first, second = _keys(self)
        packed = first in self._modules or second in self._modules
        if not (packed or any(recipe.operand == "weights" for recipe in self._recipes.values())):
            return self._dense_class.forward(self, hidden_states, top_k_index, top_k_weights)
        return multiply_experts(
            self,
            (hidden_states, top_k_index, top_k_weights),
            lambda key, dtype: operand_of(self, key, dtype),
            self._known_gate(),
        )

    def _known_gate(self: Any) -> Gate | None:
        if self._gate is None or "_apply_gate" in self.__dict__:
            return None
        name, kind = self._gate
        if name == "clamped":
            return Gate(clamp=(self.alpha, self.limit))
        activation = self._modules.get("act_fn")
        return Gate(name) if type(activation) is kind and not _is_hooked(activation) else None

    def __getattr__(self, name: str) -> Any:
        recipes = self.__dict__.get("_recipes", ())
        # torch.distributed.checkpoint looks every key up as an attribute.
        if name.endswith("_unmasked") and name.removesuffix("_unmasked") in recipes:
            return self._parameters.get(name.removesuffix("_unmasked"))
        found: Any = super().__getattr__(name)
        masks = name in recipes and recipes[name].operand == "weights"
        if not masks or parallel.is_sharded(found):
            return found
        # A forward that computes with the weights itself must not lose their masks.
        if is_dynamo_compiling() or reading_forward(sys._getframe(1)) is not None:
            return SemiSparseExperts.masked(found, self.is_transposed, recipes[name])
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 puts a gathered Parameter in place before each call, and the sharded one after.
        is_managed = name in self._recipes and "_is_fsdp_managed_module" in vars(self)
        if is_managed and isinstance(value, nn.Parameter) and not parallel.is_sharded(value):
            vars(self)["_handed_dtype"] = value.dtype
        super().__setattr__(name, value)

    def _masked_parameters(self) -> list[tuple[str, str, Any]]:
        return [(key, f"{key}_unmasked", SemiSparseExperts(self, key)) for key in self._recipes]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # transformers would fill a missing weight at random, but takes none of this shape.
        for key in () if keep_vars else expert_keys(self):
            if isinstance(layer := self._modules.get(key), PackedExperts):
                destination[prefix + key] = experts_stand_in(layer.experts)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for key in self._modules.keys() & expert_keys(self):
            stored = state.pop(prefix + key, None)
            if stored is not None and (stored.numel() or f"{prefix}{key}_unmasked" in state):
                others[-1].append(
                    f"{prefix}{key} is pruned here, but not in the checkpoint; load, then prune"
                )
        super()._load_from_state_dict(state, prefix, *others)


def experts_stand_in(experts: int) -> Tensor:
    return torch.empty(experts, 0, 0, dtype=torch.float32, device="cpu")


def put_experts(
    place: ExpertMatrix, name: str, new: nn.Module | nn.Parameter, recipe: Recipe | None = None
) -> None:
    """Makes a matrix a pruned layer, a Parameter that trains by a recipe, or a dense one."""
    module, key = place.holder, place.key
    if not isinstance(module, ConvertedExperts):
        vars(module).update(_gate=_recognised_gate(module), _order=list(module._parameters))
        blended = _classes.blend(ConvertedExperts, _classes.own_class(module), "Sparse")
        _classes.set_own_class(module, blended)
    guards.install()
    recipes = {other: each for other, each in module._recipes.items() if other != key}
    recipes |= {} if recipe is None else {key: recipe}
    vars(module).update(_recipes=recipes, _name=name.rpartition(".")[0])

    old = module._modules.pop(key, None)
    if isinstance(old, PackedExperts) and old is not new:
        old._drop_values()
        old._drop_pattern()
    parameters = dict(module._parameters)
    if isinstance(new, nn.Module):
        module._modules[key] = new.train(module.training)
        if (dense := parameters.pop(key, None)) is not None:
            guards.retire(dense, f"{name} was pruned, quantized or loaded", module)
    else:
        parameters[key] = new
    # Optimizers' checkpoints go by order, which must not depend on that of the conversions.
    for members, wanted in ((module._parameters, parameters), (module._modules, module._modules)):
        ordered = {each: wanted[each] for each in module._order if each in wanted}
        ordered = {each: wanted[each] for each in wanted if each not in ordered} | ordered
        members.clear()
        members.update(ordered)

    if not recipes and module._modules.keys().isdisjoint(expert_keys(module)):
        _classes.set_own_class(module, module._dense_class)
        for added in _ADDED:
            vars(module).pop(added, None)


def _keys(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.__dict__.get("has_gate", True) else "up_proj", "down_proj"


def _stored(module: Any, key: str) -> Tensor:
    stored = module._parameters.get(key)
    return getattr(module, key) if stored is None else stored


def _who(module: Any) -> str:
    # Traced code that read the name would be compiled again for each layer.
    name = "" if is_compiling() else vars(module).get("_name")
    return f"{type(module).__name__} {name!r}" if name else type(module).__name__


def _algorithm(recipe: Recipe) -> str:
    return "magnitude" if recipe.algorithm == "tiled" else recipe.algorithm


def _is_hooked(module: Any) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(hooks or module._backward_pre_hooks) or "forward" in module.__dict__


def _recognised_gate(module: Any) -> tuple[str, type] | None:
    """Compares its gate with those that the kernels have, on sizes from 0.001 to 10,000."""
    activation = module._modules.get("act_fn")
    if not vars(module).get("has_gate", True):
        return None
    if hasattr(module, "alpha") and hasattr(module, "limit"):
        known = {"clamped": Gate(clamp=(module.alpha, module.limit))}
    elif activation is None or _is_hooked(activation) or any(True for _ in activation.parameters()):
        return None
    elif type(module)._apply_gate.__globals__.get("__name__") == _REGISTRY:
        known = {name: Gate(name) for name in functional.ACTIVATIONS if name != "none"}
    else:
        return None
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        probe = torch.randn(64, 32, generator=generator, dtype=torch.float32)
        probe *= torch.logspace(-3, 4, 64, dtype=torch.float32)[:, None]
        for name, gate in known.items():
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                ours, theirs = functional.gated(probe, gate), module._apply_gate(probe)
                if ((ours - theirs).abs() <= 1e-5 * theirs.abs().amax(1, keepdim=True)).all():
                    return name, type(activation)
    return None
