"""Calibrating each expert on the tokens that are routed to it.

A statistic for every expert would take far more memory than their weights. So the module's inputs
are kept instead, once, and the experts are solved one after another.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinly._offload import loaded
from thinly.calibration.choice import Choice, each_expert, stacked_pattern, weight_and_kept
from thinly.calibration.method import Calibrated
from thinly.layers import ExpertMatrix, bias_of, gate_of
from thinly.weights import TwoFourPattern

# The tokens that are multiplied and observed at once.
_CHUNK = 4096
# With fewer, a rule may do no better than magnitude on the tokens that it has not seen.
_LEAST_TOKENS = 32
# In the report of a matrix whose experts did not all get enough tokens.
BY_MAGNITUDE = "were pruned by magnitude"

# From an expert's weight, what is left of it and its statistic, to its mask and any new weight.
Solve = Callable[[Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor | None]]


class Routed:
    """The inputs of a module of experts, and the experts of each."""

    def __init__(self) -> None:
        self._tokens: list[Tensor] = []
        self._indices: list[Tensor] = []

    def add(self, tokens: Tensor, indices: Tensor) -> None:
        # Copies, because the model may go on to change them in place.
        if len(tokens):
            self._tokens.append(tokens.detach().clone())
            self._indices.append(indices.clone())

    @property
    def device(self) -> torch.device:
        return self._tokens[0].device

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def to(self, expert: int) -> tuple[int, Iterator[Tensor]]:
        """How many tokens an expert gets, and those in parts."""
        if len(self._tokens) > 1:
            self._tokens, self._indices = [torch.cat(self._tokens)], [torch.cat(self._indices)]
        rows = (self._indices[0] == expert).any(1).nonzero().flatten()
        return len(rows), (self._tokens[0][part] for part in rows.split(_CHUNK))


@dataclass(frozen=True)
class Hidden:
    """What makes the inputs of a module's second matrix: the first's stacked weight."""

    place: ExpertMatrix
    weight: Tensor

    def of(self, expert: int, tokens: Tensor) -> Tensor:
        module, rows = self.place.holder, self.place.shape[1]
        weight, bias = self.weight[expert * rows :][:rows], bias_of(module, self.place.key)
        return gate_of(module)(
            F.linear(tokens.to(weight), weight, None if bias is None else bias[expert].to(weight))
        )


def choose_experts(
    who: str,
    layer: Any,
    place: ExpertMatrix,
    method: Calibrated,
    routed: Routed,
    hidden: Hidden | None,
    solve: Solve,
) -> Choice:
    """One 2:4 pattern of all the experts' rows."""
    groups = method._groups
    assert groups is not None
    choices, starved, adjusts = [], 0, False
    matrices = each_expert(layer, *weight_and_kept(who, layer))
    with loaded(place.holder):
        for expert, (weight, kept) in enumerate(matrices):
            count, parts = routed.to(expert)
            if count < _LEAST_TOKENS:
                mask, adjusted, starved = groups._choose(weight, kept), None, starved + 1
                mask = mask if kept is None else mask & kept
            else:
                statistic: Any = None
                for part in parts:
                    inputs = part if hidden is None else hidden.of(expert, part)
                    statistic = method._observe(statistic, inputs)
                mask, adjusted = solve(weight, kept, statistic)
            pattern = TwoFourPattern.of(mask)
            assert pattern is not None
            adjusts |= adjusted is not None
            choices.append(Choice(pattern).with_values_of(weight if adjusted is None else adjusted))
    values = torch.cat([choice.values for choice in choices if choice.values is not None])
    choice = Choice(
        stacked_pattern([each.pattern for each in choices]), values if adjusts else None
    )
    note = (
        f"experts with fewer than {_LEAST_TOKENS} calibration tokens {BY_MAGNITUDE}: "
        f"{starved} of {len(choices)}"
    )
    return replace(choice, note=note) if starved else choice
