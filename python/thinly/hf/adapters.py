"""LoRA on a model with thinly's layers."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

from torch import nn

from thinly.convert import check_model, prune
from thinly.layers import (
    Layer,
    PackedExperts,
    QuantizedSparseLinear,
    SemiSparseExperts,
    SemiSparseWeight,
    SparseLinear,
    is_linear,
    named_layers,
)


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    """peft's `get_peft_model`, with adapters that keep the masks of thinly's layers.

    On a masked layer an adapter adds `(B A) * M`, so merging it changes neither the mask nor the
    outputs. On a quantised layer it adds `B A`, and cannot be merged.

    Args:
        model: The model to change. If the call fails, it computes what it did before.
        config: A `LoraConfig`, or the folder or name of a saved adapter to load.
        args: With `kwargs`, the rest of the arguments of peft's `get_peft_model`, or for a saved
            adapter those of `PeftModel.from_pretrained`, such as `is_trainable`.
    """
    import peft

    check_model("get_peft_model", model)
    saved = os.fspath(config) if isinstance(config, str | os.PathLike) else None
    if saved is not None:
        config = peft.PeftConfig.from_pretrained(saved, **kwargs)
    elif not isinstance(config, peft.PeftConfig):
        raise TypeError(
            f"get_peft_model: config is a {type(config).__name__}; "
            "pass a peft.LoraConfig, or the folder of a saved adapter"
        )
    config = copy.deepcopy(config)
    if config.peft_type == peft.PeftType.LORA:
        _extend(config, model)
    with _undone_on_failure(model):
        if saved is None:
            return peft.get_peft_model(model, config, *args, **kwargs)
        return peft.PeftModel.from_pretrained(model, saved, *args, **kwargs | {"config": config})


def _extend(config: Any, model: nn.Module) -> None:
    """Teaches a LoraConfig thinly's layers."""
    from peft.tuners.tuners_utils import check_target_module_exists

    from thinly.hf.lora import check_initialisation

    config._register_custom_module({Layer: _adapted})
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        config.target_modules = _all_linear(model, config.task_type)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Layer)}
    if config.target_modules is not None:
        layers = {n: each for n, each in layers.items() if check_target_module_exists(config, n)}
    _check_no_experts(config, model)
    layers = {name: each for name, each in layers.items() if not isinstance(each, PackedExperts)}
    # Now, because by such a layer's turn peft has rewritten the weights of those before it.
    for layer in layers.values():
        check_initialisation(layer, config)
    if by_sign := [name for name, layer in layers.items() if _ranks_by_sign(layer)]:
        prune(model, include=by_sign)


def _check_no_experts(config: Any, model: nn.Module) -> None:
    """peft would only warn that it has found no such Parameter."""
    from peft.tuners.tuners_utils import check_target_module_exists

    parameters = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    for name, layer in named_layers(model):
        if isinstance(layer, PackedExperts | SemiSparseExperts) and (
            f".{name}".endswith(parameters)
            or (config.target_modules is not None and check_target_module_exists(config, name))
        ):
            raise ValueError(
                f"get_peft_model: {name!r} holds sparse experts, which take no adapter; leave them "
                "out of target_modules and target_parameters, and train their own weights"
            )


def _ranks_by_sign(layer: Any) -> bool:
    """Such a layer would choose another mask from the merged weight, so its mask is fixed first."""
    masks = isinstance(layer, SemiSparseWeight) and layer.recipe.operand == "weights"
    return masks and layer.recipe.algorithm in ("signed", "causal")


def _adapted(layer: Any, adapter_name: str, **kwargs: Any) -> nn.Module:
    from thinly.hf import lora

    if isinstance(layer, QuantizedSparseLinear):
        return lora.LoraBesideLinear(layer, adapter_name, **kwargs)
    if isinstance(layer, SparseLinear):
        return lora.LoraSparseLinear(layer, adapter_name, **kwargs)
    if _ranks_by_sign(layer):
        raise ValueError(
            f"get_peft_model: {layer._who()} ranks by sign, and its mask cannot be fixed; "
            "leave it out of target_modules"
        )
    if isinstance(layer, SemiSparseWeight) and layer.recipe.operand != "activations":
        return lora.LoraSemiSparseLinear(layer, adapter_name, **kwargs)
    raise ValueError(
        f"get_peft_model: {layer._who()} masks activations, so an adapter beside it could not be "
        "merged; leave it out of target_modules, or call thinly.densify(model, masked=False)"
    )


def _all_linear(model: Any, task: object) -> set[str]:
    """peft's own list passes over the layers that are no nn.Linear. Like it, this has no head."""
    heads = [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    if task == "SEQ_CLS":
        heads += [getattr(model, name, None) for name in ("score", "classifier")]
    adapters = [each for each in model.modules() if hasattr(each, "adapter_layer_names")]
    left_out = {m for each in (*heads, *adapters) if each is not None for m in each.modules()}
    left_out |= {each for each in model.modules() if isinstance(each, PackedExperts)}
    return {
        name
        for name, module in model.named_modules()
        if module in adapters or (is_linear(module) and module not in left_out)
    }


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """peft wraps layer after layer, and stops where one cannot be wrapped."""
    children = {module: dict(module._modules) for module in model.modules()}
    trains = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    had_adapters = "peft_config" in vars(model)
    try:
        yield
    except BaseException:
        for module, old in children.items():
            module._modules.update(old)
        for parameter, requires_grad in trains:
            parameter.requires_grad_(requires_grad)
        if not had_adapters:
            vars(model).pop("peft_config", None)
        raise
