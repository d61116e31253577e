"""Fixing a pattern in each of a model's linear layers."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from thinly import guards
from thinly._offload import is_offloaded, loaded, offload_like, rewritten
from thinly.calibration import Choice
from thinly.convert.changing import changing, making_trainable_tensors
from thinly.convert.choosing import Rules, assign, check_rules, choose
from thinly.convert.forwards import has_foreign_forward
from thinly.convert.fusion import update_fusions
from thinly.convert.obstacles import adapted_layers, obstacles
from thinly.convert.protected import TIED, tied_layers
from thinly.convert.reporting import describe
from thinly.convert.selection import Selector, check_model, select
from thinly.layers import (
    ExpertMatrix,
    Layer,
    SemiSparseWeight,
    SparseLinear,
    align_parameters,
    carrier_to,
    make_sparse,
    put_experts,
    sparse_experts,
    weight_and_mask,
)
from thinly.parallel import ddp_around
from thinly.records import Report


@making_trainable_tensors()
def prune(
    model: nn.Module,
    sparsifier: Rules = None,
    *,
    include: Selector | None = None,
    exclude: Selector | None = None,
    calibration: Iterable[Any] | None = None,
    keep_dense: float = 0.0,
    optimizer: Optimizer | None = None,
) -> Report:
    """Turns linear layers into `SparseLinear`, in place, and gives each expert a 2:4 mask.

    The Parameters are new, so prune before DDP or FSDP2. What is already pruned stays pruned, and a
    fraction counts the whole weight.

    Args:
        model: The model to change. If the call fails, it is left as it was.
        sparsifier: Any callable from an (out, in) weight to a bool mask, or a dict from glob
            patterns to such callables, in which the first match wins. By default a layer keeps
            the mask that it has: its 2:4 mask, that of torch.nn.utils.prune, or its non-zeros.
        include: Glob patterns over qualified names, or a predicate of (name, module). By default,
            every linear layer. A transformers model's head and routers need a pattern that ends
            in their own name.
        exclude: The layers to leave out, in the same form.
        calibration: Inputs for the calibrated sparsifiers, each a tensor, a sequence of arguments
            or a dict of keywords. Tokens that an `attention_mask` marks as padding do not count.
        keep_dense: Up to this share of the chosen weights stays dense, in the layers where pruning
            hurts most on the calibration data.
        optimizer: It gets the new Parameters, with the state and the gradient of each weight that
            stays. Any other that holds the old ones raises at its next step.
    """
    check_model("prune", model, for_one_layer="thinly.SparseLinear.from_dense(layer, mask)")
    _check_arguments(sparsifier, calibration, keep_dense)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"prune: expected an optimizer, not {type(optimizer).__name__}")
    naming = list(sparsifier) if isinstance(sparsifier, Mapping) else []
    layers, protected, others = select("prune", model, include, exclude, naming)
    rules = assign(model, layers, others, sparsifier)
    layers = {name: layer for name, layer in layers.items() if name in rules}
    wrapped = ddp_around(next(iter(layers.values()))) is not None
    if wrapped or any(getattr(m, "_is_fsdp_managed_module", False) for m in layers.values()):
        raise ValueError("prune: the model is under DDP or FSDP2; prune it before wrapping it")

    if sparsifier is None:
        # Fixing the mask that a layer already has takes nothing from it.
        protected = {n: why for n, why in protected.items() if not isinstance(layers[n], Layer)}
    skipped = {name: why for name, why in (protected | others).items() if name in rules}
    skipped |= _reasons(model, layers)
    pending = {
        name: layer
        for name, layer in layers.items()
        if name not in skipped and not (sparsifier is None and isinstance(layer, SparseLinear))
    }
    _check_no_activation_mask(model, pending)
    choices = {}
    for name, choice in choose(model, pending, rules, calibration, keep_dense).items():
        if isinstance(choice, str):
            skipped[name] = choice
        else:
            choices[name] = choice
            if isinstance(layer := layers[name], SparseLinear):
                layer._check_change(choice.pattern, new_values=True)
    # Otherwise each layer's values are made in its turn, which needs room for only one more.
    made, follow = ({}, None) if optimizer is None else _moves(layers, choices, optimizer)

    notes = {name: choice.note for name, choice in choices.items() if choice.note}
    with changing(model):
        changed = {layers[name] for name in choices}
        for name in list(choices):
            layer, choice = layers[name], choices.pop(name)
            if isinstance(layer, ExpertMatrix):
                values = made.pop(name) if name in made else _values(layer, choice)
                _pack_experts(layer, name, choice, values)
                continue
            with rewritten(layer):
                values = made.pop(name) if name in made else _values(layer, choice)
                make_sparse(layer, name, choice.pattern, values)
                align_parameters(layer)
        if follow is not None:
            follow()
        update_fusions(model, changed, fuse=False)
    return describe(model, layers, skipped, notes)


def _check_arguments(sparsifier: Rules, calibration: object, keep_dense: float) -> None:
    check_rules(sparsifier)
    if sparsifier is None and calibration is not None:
        raise ValueError(
            "prune: there is calibration data but no sparsifier; "
            "pass one such as thinly.SparseGPT(0.5)"
        )
    if not isinstance(keep_dense, numbers.Real) or isinstance(keep_dense, bool):
        raise TypeError(f"prune: keep_dense is {keep_dense!r}; pass a share, such as 0.1")
    if not 0 <= keep_dense < 1:
        raise ValueError(f"prune: keep_dense is {keep_dense}, but must be at least 0 and below 1")
    if keep_dense and calibration is None:
        raise ValueError(
            "prune: keep_dense finds where pruning hurts most from data; "
            "pass calibration=, a list of inputs"
        )


def _reasons(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str]:
    reasons = obstacles(model, layers, allow_torch_masks=True)
    tied, adapted = tied_layers(model), adapted_layers(model)
    for name, layer in layers.items():
        if isinstance(layer, Layer) and not isinstance(
            layer, SparseLinear | SemiSparseWeight | ExpertMatrix
        ):
            reasons.setdefault(name, f"it is a {type(layer).__name__}")
        elif layer in tied:
            reasons.setdefault(name, f"{TIED}; give it a copy of its own first")
        elif layer in adapted:
            reasons.setdefault(name, "it has a peft adapter; merge that first")
        elif isinstance(layer, SemiSparseWeight) and has_foreign_forward(layer):
            reasons.setdefault(name, "its forward has been wrapped; remove the wrapper first")
        elif parametrize.is_parametrized(layer):
            reasons.setdefault(name, "it has a parametrization")
        elif isinstance(layer, Layer) and layer._parameters.keys() & {"weight_orig", "values_orig"}:
            reasons.setdefault(name, "it has both its own mask and one of torch.nn.utils.prune")
        elif isinstance(layer, SparseLinear) and layer._pattern().too_large_to_expand:
            reasons.setdefault(name, "it is too large for a sparsifier, which needs it dense")
    return reasons


def _check_no_activation_mask(model: nn.Module, layers: dict[str, nn.Module]) -> None:
    names = {layer: name for name, layer in layers.items() if isinstance(layer, SemiSparseWeight)}
    for parent in model.modules():
        own = [child for child in parent.children() if isinstance(child, SemiSparseWeight)]
        if any(layer._prunes_input() for layer in own):
            for layer in own:
                if layer in names and layer.recipe.operand == "activations":
                    raise ValueError(
                        f"prune: layer {names[layer]!r} belongs to an MLP with sparse activations, "
                        "which pruned layers lack; exclude it, or accept other outputs with "
                        "thinly.densify(model, masked=False) first"
                    )


def _values(layer: nn.Module, choice: Choice) -> nn.Parameter:
    if isinstance(layer, ExpertMatrix):
        weight, _, requires_grad = layer.weight_and_mask("prune")
    else:
        weight, _, requires_grad = weight_and_mask("prune", layer)
    return nn.Parameter(choice.values_of(weight), requires_grad)


def _pack_experts(matrix: ExpertMatrix, name: str, choice: Choice, values: nn.Parameter) -> None:
    module, was_offloaded = matrix.holder, is_offloaded(matrix.holder)
    layer = sparse_experts(name, matrix.experts, choice.pattern, values)
    align_parameters(module)
    put_experts(matrix, name, layer)
    if was_offloaded:
        offload_like(layer, module)


def _carrier(name: str, layer: nn.Module, choice: Choice) -> Callable[[Tensor], Tensor]:
    carry = carrier_to(f"prune: layer {name!r}", layer, choice.pattern)
    return (lambda x: carry(layer.stacked(x))) if isinstance(layer, ExpertMatrix) else carry


def _moves(
    layers: dict[str, nn.Module], choices: dict[str, Choice], optimizer: Optimizer
) -> tuple[dict[str, nn.Parameter], Callable[[], None]]:
    """The new values, and the step that hands them to the optimizer. Nothing changes yet."""
    values: dict[str, nn.Parameter] = {}
    moves: dict[Any, Any] = {}
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, choice in choices.items():
        layer = layers[name]
        old = next(p for key, p in layer.named_parameters() if not key.startswith("bias"))
        if old in held:
            carry = _carrier(name, layer, choice)
            with loaded(layer):
                values[name] = _values(layer, choice)
            values[name].grad = None if old.grad is None else carry(old.grad)
            moves[old] = values[name], carry
    if choices and held.isdisjoint(p for name in choices for p in layers[name].parameters()):
        raise ValueError(
            "prune: the optimizer holds no Parameter of the chosen layers; "
            "pass the one that trains them, or none"
        )
    return values, guards.follow("prune", optimizer, moves)
