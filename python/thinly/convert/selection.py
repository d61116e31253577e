"""Which of a model's layers a call applies to."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable

from torch import nn

from thinly.layers.base import Layer, is_linear

Predicate = Callable[[str, nn.Module], bool]
Selector = str | Iterable[str] | Predicate

_MLP_PARENT = re.compile(r"(.*_)?(mlp|ffn?|feed_?forward)(_.*|\d*)|densereludense|intermediate")
_MLP_LAYER = re.compile(r"fc\d|linear[12]|(gate|up|down|gate_up)_proj|dense_(h_to_4h|4h_to_h)")


def mlp_layers(name: str, module: nn.Module) -> bool:
    """Picks the linear layers of a transformer's MLPs, where 2:4 costs the least loss.

    It goes by the usual names, and leaves out attention, heads and the routers of experts.
    """
    if not is_linear(module):
        return False
    *parents, last = name.lower().split(".")
    if any("head" in part or part in ("router", "classifier", "pooler") for part in parents):
        return False
    if last == "router" or (last in ("gate", "shared_expert_gate") and _narrows(module)):
        return False
    if _MLP_LAYER.fullmatch(last) or any(_MLP_PARENT.fullmatch(part) for part in parents):
        return True
    # BERT's second MLP layer is `output.dense`, and so is its attention's projection.
    return [*parents[-1:], last] == ["output", "dense"] and "attention" not in "".join(parents)


def _narrows(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Layer) and module.out_features < module.in_features


def check_model(who: str, model: nn.Module, for_one_layer: str | None = None) -> None:
    """`for_one_layer` is the remedy if a bare layer is not allowed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{who}: expected an nn.Module, not {type(model).__name__}")
    if for_one_layer and is_linear(model):
        raise ValueError(f"{who}: the model is itself one linear layer; use {for_one_layer}")


def select(
    who: str, model: nn.Module, include: Selector | None, exclude: Selector | None
) -> dict[str, nn.Module]:
    """The chosen linear layers. One that has several names is chosen or excluded by any of them."""
    named = {n: m for n, m in model.named_modules(remove_duplicate=False) if is_linear(m)}
    if not named:
        raise ValueError(f"{who}: the model has no nn.Linear or Conv1D layer to convert")
    chosen = set(named.values()) if include is None else _matches(who, "include", include, named)
    if exclude is not None:
        chosen -= _matches(who, "exclude", exclude, named)
    if not chosen:
        raise ValueError(f"{who}: exclude removes every layer that is included; narrow it")
    return {name: module for name, module in model.named_modules() if module in chosen}


def _matches(
    who: str, argument: str, selector: Selector, named: dict[str, nn.Module]
) -> set[nn.Module]:
    if callable(selector) and not isinstance(selector, type | nn.Module):
        found = {module for name, module in named.items() if selector(name, module)}
        if not found:
            label = getattr(selector, "__name__", repr(selector))
            raise ValueError(
                f"{who}: {argument}={label} matches no linear layer; {_hint('', named)}"
            )
        return found

    many = isinstance(selector, Iterable) and not isinstance(selector, str)
    found = set()
    for pattern in selector if many else [selector]:  # type: ignore[union-attr]
        if not isinstance(pattern, str):
            raise TypeError(
                f"{who}: {argument} has {pattern!r}; "
                "pass glob patterns over names, or a predicate of (name, module)"
            )
        names = [pattern] if pattern in named else []
        if not set(pattern).isdisjoint("*?["):
            names += [name for name in named if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(
                f"{who}: {argument} pattern {pattern!r} matches no linear layer; "
                f"{_hint(pattern, named)}"
            )
        found.update(named[name] for name in names)
    if not found and argument == "include":
        raise ValueError(f"{who}: include is empty; leave it out to convert every linear layer")
    return found


def _hint(pattern: str, named: dict[str, nn.Module]) -> str:
    for wider in (f"{pattern}.*", f"*.{pattern}"):
        if any(fnmatch.fnmatchcase(name, wider) for name in named):
            return f"did you mean {wider!r}?"
    nearest = difflib.get_close_matches(pattern, named, n=4, cutoff=0.4) or list(named)[:4]
    return f"use names such as {', '.join(map(repr, nearest))}"
