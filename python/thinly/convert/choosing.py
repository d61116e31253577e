"""From what `prune` is given to a pattern for each layer. No layer changes here."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from thinly.calibration import (
    Calibrated,
    Choice,
    calibrate,
    each_expert,
    stacked_pattern,
    weight_and_kept,
)
from thinly.convert.selection import is_experts, linear_layers, matching
from thinly.sparsifiers import NM, Global, Sparsifier, keep_count, ranks_of
from thinly.weights import TwoFourPattern, as_mask, count_true

# None keeps the mask that a layer has.
Rule = Callable[[Tensor], Any] | None
Rules = Rule | Mapping[str, Callable[[Tensor], Any]]

_NOT_TWO_FOUR = "experts take only a 2:4 pattern, and this is another"


def check_rules(rules: Rules) -> None:
    if isinstance(rules, Mapping) and not (rules and all(isinstance(key, str) for key in rules)):
        raise ValueError(
            f"prune: the sparsifiers are {rules!r}; map glob patterns to them, as in "
            "{'*.mlp.*': thinly.NM(2, 4), '*': thinly.Magnitude(0.3)}"
        )
    given = rules if isinstance(rules, Mapping) else {} if rules is None else {"": rules}
    for pattern, rule in given.items():
        if not callable(rule) or isinstance(rule, type):
            raise TypeError(
                f"prune: the sparsifier{f' for {pattern!r}' if pattern else ''} is {rule!r}; "
                "pass one such as thinly.Magnitude(0.9), or a callable from a weight to a mask"
            )


def assign(
    model: nn.Module, layers: dict[str, nn.Module], others: Iterable[str], rules: Rules
) -> dict[str, Rule]:
    """The rule for each name that has one. The first pattern to match any of its names decides."""
    if not isinstance(rules, Mapping):
        return dict.fromkeys([*layers, *others], rules)
    named = linear_layers("prune", model)
    first: dict[nn.Module | str, Rule] = {}
    for pattern, rule in rules.items():
        for name in matching("prune", "the sparsifiers' pattern", pattern, named, list(others)):
            first.setdefault(named.get(name, name), rule)
    keys = layers | {name: name for name in others}
    found = {name: first[key] for name, key in keys.items() if key in first}
    if found.keys().isdisjoint(layers):
        raise ValueError("prune: the sparsifiers' patterns match none of the included layers")
    return found


def choose(
    model: nn.Module,
    layers: dict[str, nn.Module],
    rules: dict[str, Rule],
    calibration: Iterable[Any] | None,
    keep_dense: float,
) -> dict[str, Choice | str]:
    """For each layer, its choice or the reason why it has none."""
    unfit = {
        name for name, x in layers.items() if is_experts(x) and _is_never_two_four(rules[name])
    }
    counts = _global_counts({name: x for name, x in layers.items() if name not in unfit}, rules)
    methods: dict[str, Any] = {}
    for name, layer in layers.items():
        rule = rules[name]
        if name in unfit or isinstance(rule, Calibrated):
            methods[name] = _NOT_TWO_FOUR if name in unfit else rule
        else:
            methods[name] = _choice(name, layer, rule, counts.get(name))
    if keep_dense == 0 and not any(isinstance(rule, Calibrated) for rule in rules.values()):
        return methods
    fit = {name: layer for name, layer in layers.items() if not isinstance(methods[name], str)}
    found = calibrate(model, fit, {name: methods[name] for name in fit}, calibration, keep_dense)
    return methods | {name: found.get(name, "no calibration token reached it") for name in fit}


def _is_never_two_four(rule: Rule) -> bool:
    if isinstance(rule, Calibrated):
        return rule._groups not in (NM(2, 4), NM(1, 2))
    return isinstance(rule, Global)


def _who(name: str) -> str:
    return f"prune: layer {name!r}"


def _global_counts(layers: dict[str, nn.Module], rules: dict[str, Rule]) -> dict[str, int]:
    """The layers that share one `Global` object share its threshold."""
    counts: dict[str, int] = {}
    for rule in {id(each): each for each in rules.values() if isinstance(each, Global)}.values():
        names = [name for name in layers if rules[name] is rule]
        readers = [functools.partial(weight_and_kept, _who(name), layers[name]) for name in names]
        if readers:
            counts.update(zip(names, rule._counts(readers), strict=True))
    return counts


def _choice(name: str, layer: nn.Module, rule: Rule, count: int | None) -> Choice | str:
    weight, kept = weight_and_kept(_who(name), layer)
    if not is_experts(layer):
        return Choice.of(_who(name), _mask(name, weight, kept, rule, count))
    patterns, total = [], 0
    for matrix, left in each_expert(layer, weight, kept):
        mask = _mask(name, matrix, left, rule, None)
        if (pattern := TwoFourPattern.of(mask)) is None:
            return _NOT_TWO_FOUR
        patterns.append(pattern)
        total += count_true(mask)
    stacked = stacked_pattern(patterns)
    return Choice(stacked) if 2 * total > stacked.slots else _NOT_TWO_FOUR


def _mask(name: str, weight: Tensor, kept: Tensor | None, rule: Rule, count: int | None) -> Tensor:
    if rule is None:
        mask = weight != 0 if kept is None else kept
    elif count is not None:
        mask = keep_count(ranks_of(weight, kept), count)
    elif isinstance(rule, Sparsifier):
        mask = rule._choose(weight, kept)
    else:
        shape = (weight.shape[0], weight.shape[1])
        # A copy, so that a callable that works in place cannot harm the model.
        mask = as_mask(_who(name), rule(weight.clone()), shape, "(out, in)")
    mask = mask.to(weight.device)
    return mask if kept is None else mask & kept
