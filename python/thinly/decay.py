"""Masked decay: pulling pruned weights towards zero, so that 2:4 masks settle."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from thinly.convert import check_model, is_layer
from thinly.layers import SemiSparseExperts, SemiSparseWeight, named_layers


def masked_decay(model: nn.Module, optimizer: Optimizer, rate: float = 2e-4) -> RemovableHandle:
    """Adds `rate * W * (1 - M)` to the gradients of 2:4 weights, just before each optimizer step.

    It acts once for each step, on the unscaled gradient, so it is right under gradient accumulation
    and `GradScaler`. It acts on the layers that have 2:4 weights at that step, so it may be
    registered before `sparsify`. It ends with the handle's `remove()`.
    """
    check_model("masked_decay", model)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"masked_decay: expected an Optimizer, not {type(optimizer).__name__}")
    if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
        raise ValueError(f"masked_decay: rate is {rate!r}; use a number from 0 up, such as 2e-4")
    # A wrapper such as accelerate's has no hooks of its own.
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    trained = _trained(optimizer)
    linears = (layer for _, layer in named_layers(model) if is_layer(layer))
    if not any(id(p) in trained for layer in linears for p in layer.parameters()):
        raise ValueError(
            "masked_decay: the optimizer trains no linear layer of this model; "
            "pass one that was built from the model's parameters"
        )
    _layers(model, optimizer)

    @torch.no_grad()
    def add_decay() -> None:
        # GradScaler leaves a fused optimizer to unscale the gradients itself.
        scale = getattr(optimizer, "grad_scale", None)
        for layer in _layers(model, optimizer):
            layer._add_decay(rate, scale)

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return add_decay()

        # The gradients do not exist until the closure has run.
        def decayed() -> Any:
            loss = closure()
            add_decay()
            return loss

        return args[:1], {**kwargs, "closure": decayed}

    return optimizer.register_step_pre_hook(before_step)


def _trained(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in optimizer.param_groups for p in group["params"]}


def _layers(model: nn.Module, optimizer: Optimizer) -> list[SemiSparseWeight | SemiSparseExperts]:
    """One layer for each 2:4 weight that the optimizer trains, and that has a gradient."""
    trained, found = _trained(optimizer), {}
    for _, layer in named_layers(model):
        masks = isinstance(layer, SemiSparseWeight | SemiSparseExperts)
        if not (masks and layer.recipe.operand == "weights"):
            continue
        weight = layer.unmasked
        if weight is None and any(id(p) in trained for p in layer.parameters()):
            layer._check_own("weight", "masked_decay")
        if weight is not None and id(weight) in trained and weight.grad is not None:
            found[id(weight)] = layer
    return list(found.values())
