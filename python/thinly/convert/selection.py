"""Which of a model's layers a call applies to."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from thinly.convert.coverage import is_layer, other_holders
from thinly.convert.protected import protected_layers
from thinly.layers import ExpertMatrix, Layer, PackedExperts, is_linear, named_layers

Predicate = Callable[[str, nn.Module], bool]
Selector = str | Iterable[str] | Predicate

_MLP_PARENT = re.compile(r"(.*_)?(mlp|ffn?|feed_?forward)(_.*|\d*)|densereludense|intermediate")
_MLP_LAYER = re.compile(r"fc\d|linear[12]|(gate|up|down|gate_up)_proj|dense_(h_to_4h|4h_to_h)")


def mlp_layers(name: str, module: nn.Module) -> bool:
    """Picks the linear layers of a transformer's MLPs, where 2:4 costs the least loss.

    It goes by the usual names, takes experts, and leaves out attention, heads and routers.
    """
    if is_experts(module):
        return True
    is_gate = name.lower().rpartition(".")[2] in ("gate", "shared_expert_gate")
    return is_linear(module) and _is_in_mlp(name) and not (is_gate and _narrows(module))


def is_experts(layer: nn.Module) -> bool:
    """Whether it stands for a matrix of experts."""
    return isinstance(layer, ExpertMatrix | PackedExperts)


def _is_in_mlp(name: str) -> bool:
    *parents, last = name.lower().split(".")
    if any("head" in part or part in ("router", "classifier", "pooler") for part in parents):
        return False
    if last == "router":
        return False
    if _MLP_LAYER.fullmatch(last) or any(_MLP_PARENT.fullmatch(part) for part in parents):
        return True
    # BERT's second MLP layer is `output.dense`, and so is its attention's projection.
    return [*parents[-1:], last] == ["output", "dense"] and "attention" not in "".join(parents)


def _narrows(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Layer) and module.out_features < module.in_features


def body_layers(model: Any) -> Predicate:
    """Picks what lies in a transformers model's lists of blocks, where no head or embedding is."""
    linear_layers("prune", model)
    lists = [module for module in model.base_model.modules() if isinstance(module, nn.ModuleList)]
    body = {layer for each in lists for _, layer in named_layers(each) if is_layer(layer)}
    if not body:
        named = [name for name, module in model.named_modules() if is_linear(module)]
        raise ValueError(
            f"the model's blocks have no linear layers{_rest(model)}; to prune those outside "
            f"them, name them with --include, as in --include {named[-1]}"
        )
    return _Body(body)


@dataclass
class _Body:
    layers: set[nn.Module]

    def __call__(self, name: str, module: nn.Module) -> bool:
        return module in self.layers


def check_model(who: str, model: nn.Module, for_one_layer: str | None = None) -> None:
    """`for_one_layer` is the remedy if a bare layer is not allowed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{who}: expected an nn.Module, not {type(model).__name__}")
    if for_one_layer and is_linear(model):
        raise ValueError(f"{who}: the model is itself one linear layer; use {for_one_layer}")


class Selection(NamedTuple):
    """What `include` and `exclude` leave.

    Attributes:
        layers: The linear layers and the matrices of experts, each under its first name.
        protected: The names of those among them that no pattern has named, though only that
            converts them, with the reasons.
        others: The names of what holds matrix weights but is no linear layer, with the reasons.
    """

    layers: dict[str, nn.Module]
    protected: dict[str, str]
    others: dict[str, str]


def select(
    who: str,
    model: nn.Module,
    include: Selector | None,
    exclude: Selector | None,
    naming: Collection[str] = (),
) -> Selection:
    """A layer that has several names is chosen or excluded by any of them.

    The patterns in `naming` lift a layer's protection, as those of `include` do.
    """
    named, others = linear_layers(who, model), other_holders(model)
    chosen, listed = set(named.values()), set(others)
    if include is not None:
        include = _checked(who, "include", include)
        chosen, listed = _matches(who, "include", include, named, others)
        if not chosen:
            why = "; ".join(f"{name}: {others[name]}" for name in sorted(listed)[:1])
            raise ValueError(
                f"{who}: include matches no linear layer ({why}); {_hint('', named)}"
                if why
                else f"{who}: include is empty; leave it out to convert every linear layer"
            )
    if exclude is not None:
        unwanted = _matches(who, "exclude", _checked(who, "exclude", exclude), named, others)
        chosen, listed = chosen - unwanted[0], listed - unwanted[1]
    if not chosen:
        raise ValueError(f"{who}: exclude removes every layer that is included; narrow it")
    layers = {name: module for name, module in named_layers(model) if module in chosen}
    patterns = [*naming, *(include if isinstance(include, list) else ())]
    return Selection(
        layers,
        protected_unless_named(model, layers, patterns),
        {name: reason for name, reason in others.items() if name in listed},
    )


def linear_layers(who: str, model: nn.Module) -> dict[str, nn.Module]:
    """Under all their names."""
    named = {n: m for n, m in named_layers(model, remove_duplicate=False) if is_layer(m)}
    if not named:
        raise ValueError(
            f"{who}: the model has no nn.Linear or Conv1D layer to convert{_rest(model)}"
        )
    return named


def _rest(model: nn.Module) -> str:
    if not any(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules()):
        return ""
    return ", and thinly has no sparse convolutions: those must stay dense"


def protected_unless_named(
    model: nn.Module, layers: dict[str, nn.Module], patterns: Collection[str] = ()
) -> dict[str, str]:
    """Those of `layers` that only a pattern ending in their own name converts, and none does."""
    reasons = protected_layers(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if module in reasons:
            own = re.compile(r"(.*[.*])?" + re.escape(name.rpartition(".")[2]))
            if any(own.fullmatch(pattern) and is_match(name, pattern) for pattern in patterns):
                del reasons[module]
    return {
        name: f"{reasons[layer]}; name it in include to convert it all the same"
        for name, layer in layers.items()
        if layer in reasons
    }


def is_match(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _checked(who: str, argument: str, selector: Any) -> Predicate | list[str]:
    if callable(selector) and not isinstance(selector, type | nn.Module):
        return selector
    many = isinstance(selector, Iterable) and not isinstance(selector, str)
    patterns = list(selector) if many else [selector]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{who}: {argument} has {pattern!r}; "
                "pass glob patterns over names, or a predicate of (name, module)"
            )
    return patterns


def _matches(
    who: str,
    argument: str,
    selector: Predicate | list[str],
    named: dict[str, nn.Module],
    others: Collection[str],
) -> tuple[set[nn.Module], set[str]]:
    """The linear layers that it picks, and the names that it picks among `others`."""
    if callable(selector):
        found = {module for name, module in named.items() if selector(name, module)}
        if not found:
            label = getattr(selector, "__name__", repr(selector))
            raise ValueError(
                f"{who}: {argument}={label} matches no linear layer; {_hint('', named)}"
            )
        # A user's predicate is asked about linear layers alone.
        if selector is mlp_layers:
            return found, set(filter(_is_in_mlp, others))
        return found, set(others if isinstance(selector, _Body) else ())

    names: set[str] = set()
    for pattern in selector:
        names |= matching(who, f"{argument} pattern", pattern, named, others)
    return {named[name] for name in names & named.keys()}, names - named.keys()


def matching(
    who: str, what: str, pattern: str, named: dict[str, nn.Module], others: Collection[str] = ()
) -> set[str]:
    """The names that a pattern matches, of which there must be one.

    The name of a module of experts stands for both of its matrices.
    """
    if set(pattern).isdisjoint("*?["):
        names = {pattern} if pattern in named or pattern in others else set()
    else:
        names = {name for name in (*named, *others) if is_match(name, pattern)}
    for name in named if not names or "*" in pattern else ():
        if is_experts(named[name]) and is_match(name.rpartition(".")[0], pattern):
            names.add(name)
    if not names:
        raise ValueError(
            f"{who}: {what} {pattern!r} matches no linear layer; {_hint(pattern, named)}"
        )
    return names


def _hint(pattern: str, named: dict[str, nn.Module]) -> str:
    for wider in (f"{pattern}.*", f"*.{pattern}"):
        if any(fnmatch.fnmatchcase(name, wider) for name in named):
            return f"did you mean {wider!r}?"
    nearest = difflib.get_close_matches(pattern, named, n=4, cutoff=0.4) or list(named)[:4]
    return f"use names such as {', '.join(map(repr, nearest))}"
