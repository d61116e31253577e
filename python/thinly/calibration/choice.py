"""What a sparsifier is given of a layer, and what it decides, before the layer changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from thinly import functional
from thinly._offload import loaded
from thinly.layers import ExpertMatrix, SemiSparseWeight, weight_and_mask
from thinly.weights import Pattern, TwoFourPattern, from_mask


def weight_and_kept(who: str, layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The (out, in) weight, and the mask of what is left if some of it is pruned."""
    if isinstance(layer, ExpertMatrix):
        weight, kept, _ = layer.weight_and_mask(who)
    else:
        with loaded(layer):
            weight, kept, _ = weight_and_mask(who, layer)
    if isinstance(layer, SemiSparseWeight | ExpertMatrix) and kept is not None:
        weight = weight.masked_fill(~kept, 0)
    return weight, kept


@dataclass(frozen=True)
class Choice:
    """A pattern, and its values if they differ from the layer's. Those wait in host memory."""

    pattern: Pattern
    values: Tensor | None = None
    # What the report should say of it.
    note: str = ""

    @classmethod
    def of(cls, who: str, mask: Tensor, weight: Tensor | None = None) -> "Choice":
        choice = cls(from_mask(who, mask))
        return choice if weight is None else choice.with_values_of(weight)

    def with_values_of(self, weight: Tensor) -> "Choice":
        return replace(self, values=functional.gather(self.pattern, weight).cpu())

    def expand(self, weight: Tensor) -> Tensor:
        """What a layer with this weight would multiply by."""
        return functional.expand(self.pattern, self.values_of(weight))

    def values_of(self, weight: Tensor) -> Tensor:
        if self.values is None:
            return functional.gather(self.pattern, weight)
        return self.values.to(weight.device)


def each_expert(
    layer: Any, weight: Tensor, kept: Tensor | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each expert's rows of what `weight_and_kept` gives."""
    rows = layer.out_features // layer.experts
    for start in range(0, layer.out_features, rows):
        yield weight[start : start + rows], None if kept is None else kept[start : start + rows]


def stacked_pattern(patterns: Sequence[Pattern]) -> Pattern:
    """The experts' 2:4 patterns as one."""
    bitmask, slots = torch.cat([each.first for each in patterns]), sum(x.slots for x in patterns)
    return TwoFourPattern(bitmask, None, (len(bitmask), patterns[0].shape[1]), slots)
