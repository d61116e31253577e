"""An optimizer follows a change of Parameters or of a pattern, or it raises at its next step.

One hook sees every optimizer's steps. It looks at an optimizer's Parameters only when something has
changed since it last did, so an ordinary step pays one comparison.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from thinly.guards.other_tools import parameter_behind

Carry = Callable[[Tensor], Tensor]

# The fused optimizers go through these without checking their size.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")
_NEED_THE_MATRIX = ("muon", "shampoo", "soap")
_REMEDY = "pass it as `optimizer=` to prune or update_mask, or build a new one afterwards"


@dataclass
class _Record:
    """An optimizer at its last step, and the tensors of its state that have gone stale since."""

    stamp: tuple[int, int]
    state: Any
    stale: list[tuple[Tensor, str, Tensor, int, str]] = field(default_factory=list)


_changes = 0
_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()
_retired = WeakTensorKeyDictionary()
_splits = WeakTensorKeyDictionary()
_packed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def retire(parameter: Tensor, why: str, holder: nn.Module | None = None) -> None:
    """Says that a Parameter has been replaced. That is void once `holder` has it back."""
    _note_a_change()
    _retired[parameter] = why, None if holder is None else weakref.ref(holder)


def split(shared: Tensor, own: Tensor, why: str) -> None:
    """Says that one holder of a tied Parameter now has its `own`, which must be trained too."""
    _note_a_change()
    _splits[own] = weakref.ref(shared), why


def packs(layer: nn.Module) -> None:
    """Says that the layer's `values` are the kept entries of a matrix."""
    _note_a_change()
    _packed.add(layer)


def reorder(values: Tensor, why: str) -> None:
    """Says that a Parameter's entries now stand for other weights."""
    _note_a_change()
    for optimizer, record in _records.items():
        # State that was loaded since the last step belongs to the checkpoint's pattern.
        if optimizer.state is record.state:
            for name, state in _arrays(optimizer, values).items():
                record.stale.append((values, name, state, state._version, why))


def follow(
    who: str, optimizer: Optimizer, moves: Mapping[Tensor, tuple[Tensor, Carry]]
) -> Callable[[], None]:
    """Does all that can fail, and returns the step that moves the optimizer and its state over.

    `moves` gives for each old Parameter its new one, which may be itself, and the function that
    carries a tensor shaped like the old into the new order.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{who}: expected an optimizer, not {type(optimizer).__name__}")
    held = {p for group in optimizer.param_groups for p in group["params"]}
    carried: dict[Tensor, dict[str, Tensor]] = {old: {} for old in moves if old in held}
    for old, states in carried.items():
        new, carry = moves[old]
        for name, state in _arrays(optimizer, old).items():
            if state.shape == old.shape:
                states[name] = carry(state)
            elif new.shape != old.shape:
                raise ValueError(
                    f"{who}: the optimizer's {name!r} is not one number for each weight, so it "
                    "cannot follow; keep the number of kept weights, or build a new optimizer"
                )

    @torch.no_grad()
    def commit() -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [moves[p][0] if p in carried else p for p in group["params"]]
        for old, states in carried.items():
            if moves[old][0] is old:
                # In place, because a CUDA graph may point to this memory.
                for name, state in states.items():
                    optimizer.state[old][name].copy_(state)
            elif old in optimizer.state:
                optimizer.state[moves[old][0]] = optimizer.state.pop(old) | states
        for other, record in _records.items():
            if other.state is optimizer.state:
                record.stale = [entry for entry in record.stale if entry[0] not in carried]

    return commit


def _note_a_change() -> None:
    global _changes
    _changes += 1
    install()


def _arrays(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(parameter, {})
    return {name: t for name, t in state.items() if isinstance(t, Tensor) and t.dim() > 0}


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_check)(optimizer)
    return _check(optimizer)


def _check(optimizer: Optimizer) -> None:
    record, stamp = _records.get(optimizer), (_changes, len(optimizer.param_groups))
    if record is not None and record.stamp == stamp and record.state is optimizer.state:
        return
    _take_parameters(optimizer)
    who = type(optimizer).__name__
    for values, name, state, version, why in record.stale if record else ():
        if _arrays(optimizer, values).get(name) is state and state._version == version:
            raise RuntimeError(
                f"{who}: its {name!r} belongs to other weights, since {why}; load the "
                f"optimizer's state too, {_REMEDY}"
            )
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for own, (shared, why) in list(_splits.items()):
        if own in held:
            del _splits[own]
        elif own.requires_grad and shared() in held:
            raise RuntimeError(
                f"{who}: it lacks a Parameter that used to be tied to one of its own, since {why}; "
                "build a new optimizer"
            )
    layers = {p: layer for layer in _packed if (p := _values_of(layer)) is not None}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            why, holder = _retired.get(parameter, (None, None))
            if why and parameter.requires_grad and not _holds(holder and holder(), parameter):
                raise RuntimeError(
                    f"{who}: it holds a Parameter that the model no longer has, since {why}; "
                    + _REMEDY
                )
            if parameter in layers:
                _check_packed(optimizer, group, parameter, layers[parameter])
    _records[optimizer] = _Record(stamp, optimizer.state)


def _take_parameters(optimizer: Optimizer) -> None:
    """It may have been built in a method where a layer's `weight` stood for the Parameter."""
    for group in optimizer.param_groups:
        for place, held in enumerate(group["params"]):
            if (parameter := parameter_behind(held)) is not None:
                group["params"][place] = parameter
                if held in optimizer.state:
                    optimizer.state[parameter] = optimizer.state.pop(held)


def _check_packed(optimizer: Optimizer, group: dict[str, Any], values: Tensor, layer: Any) -> None:
    who = f"{type(optimizer).__name__}: {layer._who()}"
    kind = type(optimizer).__name__.lower()
    if any(word in kind for word in _NEED_THE_MATRIX) and group.get("use_muon", True):
        raise RuntimeError(
            f"{who} stores only its kept weights, which are not the matrix that this optimizer "
            "needs; train its values with one such as AdamW, or use thinly.sparsify"
        )
    for name, state in _arrays(optimizer, values).items():
        if name in _MOMENTS and state.numel() != values.numel():
            raise RuntimeError(
                f"{who} has {values.numel()} values, but its {name!r} has {state.numel()}; "
                "load the model and the optimizer from one checkpoint, or build a new optimizer"
            )


def _values_of(layer: nn.Module) -> Tensor | None:
    return layer._parameters.get("values", layer._parameters.get("values_orig"))


def _holds(module: nn.Module | None, parameter: Tensor) -> bool:
    return module is not None and any(p is parameter for p in module.parameters(recurse=False))
