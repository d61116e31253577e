"""Refusing the tools that would take a layer's dense weight and lose its mask.

A layer that masks on each call looks like an nn.Linear to them. They show themselves when they wrap
it, put another module in its place, or give it another kind of Parameter.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules

# Packed formats hold this many weights in one element.
_PACKINGS = (1, 2, 4, 8, 16)


@functools.cache
def install() -> None:
    modules.register_module_module_registration_hook(_on_module)
    modules.register_module_parameter_registration_hook(_on_parameter)
    modules.register_module_parameter_registration_hook(lambda *given: parameter_behind(given[2]))


def _is_ours(module: object) -> bool:
    return hasattr(type(module), "_prepare_densify")


def _looks_dense(module: Any) -> bool:
    return _is_ours(module) and "weight" in module._parameters


def _on_module(parent: nn.Module, name: str, new: Any) -> None:
    wraps = name == "base_layer" and hasattr(parent, "adapter_layer_names")
    if wraps and _is_ours(new) and not type(parent).__module__.startswith("thinly."):
        raise TypeError(
            f"thinly: peft's own adapter on {new._who()} would lose the mask when it is merged; "
            "use thinly.hf.get_peft_model(model, config) with a LoraConfig, or with the folder "
            "of a saved adapter, or call thinly.densify(model) first"
        )
    if wraps and _masked_experts(new):
        raise TypeError(
            f"thinly: peft's adapter would not keep the masks of {type(new).__name__}; leave the "
            "experts out of its targets, or call thinly.densify(model) first"
        )
    old: Any = parent._modules.get(name)
    if new is not None and _looks_dense(old) and _takes_over(new, old):
        raise TypeError(_refusal(old._who(), f"a {type(new).__name__} in its place"))
    # Only a module of the same kind could take the weights of experts over.
    if new is not None and _masked_experts(old) and _holds_foreign_experts(new, old):
        raise TypeError(_refusal(type(old).__name__, f"a {type(new).__name__} in its place"))


def _masked_experts(module: Any) -> list[str]:
    """The names of its 3-D Parameters that are masked on each call."""
    recipes = getattr(module, "__dict__", {}).get("_recipes", {})
    return list(recipes) if hasattr(type(module), "_masked_parameters") else []


def _holds_foreign_experts(new: nn.Module, old: Any) -> bool:
    if type(new) is old._dense_class or any(map(_masked_experts, new.modules())):
        return False
    names = (name for name, _ in (*new.named_parameters(), *new.named_buffers()))
    return not any(map(_is_ours, new.modules())) and any("_proj" in name for name in names)


def _takes_over(new: nn.Module, old: Any) -> bool:
    """Whether it is another library's layer with room for the old one's weight."""
    inside = list(new.modules())
    if any(map(_is_ours, inside)):
        return False
    sizes = old.out_features, old.in_features
    for module in inside:
        # torch's own layers are put there on purpose: a new head, or the result of to_dense().
        if type(module).__module__.startswith("torch.nn.modules.") and all(
            type(p) is nn.Parameter for p in module.parameters(recurse=False)
        ):
            continue
        if (getattr(module, "out_features", None), getattr(module, "in_features", None)) == sizes:
            return True
        held = [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
        counts = {t.numel() for t in held if isinstance(t, Tensor) and _may_hold_a_matrix(t)}
        if any(count * packing == sizes[0] * sizes[1] for count in counts for packing in _PACKINGS):
            return True
    return False


def _may_hold_a_matrix(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and (tensor.dim() > 1 or not tensor.is_floating_point())


def parameter_behind(tensor: Any) -> Any:
    """The Parameter for which a layer has shown this masked weight, or else None."""
    return tensor._parameter_behind() if hasattr(type(tensor), "_parameter_behind") else None


def _on_parameter(module: Any, name: str, new: Tensor | None) -> None:
    is_weight = name == "weight" and _looks_dense(module)
    if new is None or not (is_weight or name in _masked_experts(module)):
        return
    # FSDP2 and the compiler have tensor classes of their own, which keep the values.
    if not type(new).__module__.startswith(("torch.", "thinly.")):
        who = module._who() if is_weight else type(module).__name__
        raise TypeError(_refusal(who, f"a {type(new).__name__} as its {name}"))


def _refusal(who: str, what: str) -> str:
    return (
        f"thinly: {who} would lose its mask with {what}; call thinly.densify(model) "
        "before another library converts the model, or use thinly.prune and thinly.quantize"
    )
