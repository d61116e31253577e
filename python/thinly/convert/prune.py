"""Fixing a pattern in each of a model's linear layers."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from thinly.calibration.choice import Choice, weight_and_kept
from thinly.calibration.method import Calibrated
from thinly.calibration.walk import calibrate
from thinly.convert.fusion import update_fusions
from thinly.convert.obstacles import obstacles
from thinly.convert.reporting import describe
from thinly.convert.selection import Selector, check_model, select
from thinly.layers._alignment import align_parameters
from thinly.layers._ddp import ddp_around
from thinly.layers.base import Layer, tied_parameters
from thinly.layers.semi_sparse import SemiSparseWeight
from thinly.layers.sparse_linear import (
    SparseLinear,
    is_pruned_by_torch,
    make_sparse,
    weight_and_mask,
)
from thinly.ops import _pattern
from thinly.ops._pattern import Pattern
from thinly.records import Report
from thinly.sparsifiers import Sparsifier


def prune(
    model: nn.Module,
    sparsifier: Callable[[Tensor], Any] | None = None,
    *,
    include: Selector | None = None,
    exclude: Selector | None = None,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Turns linear layers into `SparseLinear`, in place.

    The Parameters are new, so prune before building the optimizer, and before DDP or FSDP2. What
    is already pruned stays pruned, and a fraction counts the whole weight.

    Args:
        model: The model to change. If the call fails, it is left as it was.
        sparsifier: Any callable from an (out, in) weight to a bool mask. By default a layer keeps
            the mask that it has: its 2:4 mask, that of torch.nn.utils.prune, or its non-zeros.
        include: Glob patterns over qualified names, or a predicate of (name, module). By default,
            every linear layer.
        exclude: The layers to leave out, in the same form.
        calibration: Inputs for `Wanda` and `SparseGPT`, each a tensor, a sequence of arguments or a
            dict of keywords. Tokens that an `attention_mask` marks as padding do not count.
    """
    check_model("prune", model, for_one_layer="thinly.SparseLinear.from_dense(layer, mask)")
    if sparsifier is not None and (not callable(sparsifier) or isinstance(sparsifier, type)):
        raise TypeError(
            f"prune: the sparsifier is {sparsifier!r}; "
            "pass one such as thinly.Magnitude(0.9), or a callable from a weight to a mask"
        )
    if sparsifier is None and calibration is not None:
        raise ValueError(
            "prune: there is calibration data but no sparsifier; "
            "pass one such as thinly.SparseGPT(0.5)"
        )
    layers = select("prune", model, include, exclude)
    wrapped = ddp_around(next(iter(layers.values()))) is not None
    if wrapped or any(getattr(m, "_is_fsdp_managed_module", False) for m in layers.values()):
        raise ValueError("prune: the model is under DDP or FSDP2; prune it before wrapping it")
    reasons = _reasons(model, layers)
    pending = {name: layer for name, layer in layers.items() if name not in reasons}
    # All that can fail comes before any layer changes.
    if isinstance(sparsifier, Calibrated):
        choices = calibrate(model, pending, sparsifier, calibration)
        reasons |= {n: "no calibration token reached it" for n in pending if n not in choices}
    else:
        choices = {
            name: Choice(_choose(f"prune: layer {name!r}", layer, sparsifier))
            for name, layer in pending.items()
            if not (sparsifier is None and isinstance(layer, SparseLinear))
        }
    changed = {layers[name] for name in choices}
    for name in list(choices):
        _convert(name, layers[name], choices.pop(name))
    update_fusions(model, changed, fuse=False)
    report = describe(model, {n: m for n, m in layers.items() if n not in reasons}, {})
    report.skipped.update(reasons)
    return report


def _reasons(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str]:
    reasons = obstacles(model, layers, allow_torch_masks=True)
    tied = tied_parameters(model)
    for name, layer in layers.items():
        own = [p for key, p in layer.named_parameters(recurse=False) if key != "bias"]
        if isinstance(layer, Layer) and not isinstance(layer, SparseLinear | SemiSparseWeight):
            reasons.setdefault(name, f"it is a {type(layer).__name__}")
        elif any(id(p) in tied for p in own):
            reasons.setdefault(name, "its weight is tied to another module's")
        elif parametrize.is_parametrized(layer):
            reasons.setdefault(name, "it has a parametrization")
        elif isinstance(layer, SemiSparseWeight) and is_pruned_by_torch(layer):
            reasons.setdefault(name, "it has both a 2:4 mask and one of torch.nn.utils.prune")
        elif isinstance(layer, SparseLinear) and layer._pattern().too_large_to_expand:
            reasons.setdefault(name, "it is too large for a sparsifier, which needs it dense")
    return reasons


def _choose(who: str, layer: nn.Module, sparsifier: Callable[[Tensor], Any] | None) -> Pattern:
    if sparsifier is None:
        weight, kept, _ = weight_and_mask(who, layer)
        return _pattern.from_mask(who, weight != 0 if kept is None else kept)
    weight, kept = weight_and_kept(who, layer)
    if isinstance(sparsifier, Sparsifier):
        mask = sparsifier._choose(weight, kept)
    else:
        shape = (weight.shape[0], weight.shape[1])
        # A copy, so that a callable that works in place cannot harm the model.
        mask = _pattern.as_mask(who, sparsifier(weight.clone()), shape, "(out, in)")
    mask = mask.to(weight.device)
    return _pattern.from_mask(who, mask if kept is None else mask & kept)


def _convert(name: str, layer: nn.Module, choice: Choice) -> None:
    weight, _, requires_grad = weight_and_mask("prune", layer)
    make_sparse(layer, name, choice.pattern, nn.Parameter(choice.values_of(weight), requires_grad))
    align_parameters(layer)
