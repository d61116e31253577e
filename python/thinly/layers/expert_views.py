"""A 3-D Parameter of experts, seen as a layer whose rows are those of all the experts.

The Parameter stays in its module and under its name, where optimizers, FSDP2 and dense checkpoints
look for it. A view holds nothing itself, and two of one Parameter are equal.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from thinly import _tile_mask, functional, parallel
from thinly import _two_four as native
from thinly._modes import compute_dtype
from thinly._offload import loaded
from thinly.layers._alignment import aligned
from thinly.layers.base import Layer, parameter_bytes
from thinly.layers.semi_sparse import Ranked
from thinly.recipe import Recipe
from thinly.records import LayerReport


class ExpertMatrix(nn.Module):
    """The matrix `key` of `holder`, which is a module of experts."""

    holder: Any
    key: str
    bias = None

    def __init__(self, holder: nn.Module, key: str) -> None:
        super().__init__()
        vars(self).update(holder=holder, key=key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExpertMatrix) and hash(self) == hash(other)

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    @property  # type: ignore[override]
    def _parameters(self) -> dict[str, Any]:
        stored = self.holder._parameters.get(self.key)
        return {} if stored is None else {"weight": stored}

    @_parameters.setter
    def _parameters(self, _: object) -> None:
        """nn.Module's constructor sets it."""

    @property
    def weight(self) -> Any:
        stored = self.holder._parameters.get(self.key)
        return getattr(self.holder, self.key) if stored is None else stored

    @property
    def _is_fsdp_managed_module(self) -> bool:
        return getattr(self.holder, "_is_fsdp_managed_module", False)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(experts, out, in)"""
        weight = self.weight
        if isinstance(weight, Layer):
            count: Any = weight.experts
            return count, weight.out_features // count, weight.in_features
        count, *sides = weight.shape
        return count, *(sides[::-1] if self.holder.is_transposed else sides)  # type: ignore[return-value]

    @property
    def experts(self) -> int:
        return self.shape[0]

    @property
    def out_features(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def in_features(self) -> int:
        return self.shape[2]

    def oriented(self, weights: Tensor) -> Tensor:
        """From the Parameter's layout to (experts, out, in), or back."""
        return weights.transpose(1, 2) if self.holder.is_transposed else weights

    def stacked(self, weights: Tensor) -> Tensor:
        """From the Parameter's layout to one matrix."""
        return self.oriented(weights).flatten(0, 1)

    def weight_and_mask(self, who: str) -> tuple[Tensor, Tensor | None, bool]:
        """The detached and stacked weight, the mask that it has, and whether it trains."""
        with loaded(self.holder):
            stored = self.weight
            if stored.is_meta:
                raise ValueError(f"{who}: the weight is on the meta device; load it first")
            weight = self.stacked(aligned(parallel.whole(stored)))
            mask = self.mask() if isinstance(self, SemiSparseExperts) else None
        return weight, mask, stored.requires_grad


class SemiSparseExperts(ExpertMatrix, Ranked):  # type: ignore[misc, override]
    """Experts that keep their dense weights, and each choose a 2:4 mask on each call."""

    @property
    def recipe(self) -> Recipe:  # type: ignore[override]
        return self.holder._recipes[self.key]

    @property
    def unmasked(self) -> Tensor | None:
        return self._parameters.get("weight")

    @property
    def _name(self) -> str:  # type: ignore[override]
        return ".".join(filter(None, [self.holder._name, self.key]))

    @property
    def _handed_dtype(self) -> torch.dtype | None:  # type: ignore[override]
        return vars(self.holder).get("_handed_dtype")

    @staticmethod
    def masked(stored: Tensor, transposed: bool, recipe: Recipe) -> Tensor:
        """The masked weights in the Parameter's layout, with the gradient of the unmasked ones."""
        matrices = (stored.transpose(1, 2) if transposed else stored).unbind()
        masks = [native.choose(matrix.detach(), recipe._rule) for matrix in matrices]
        masked = [functional.straight_through(*each) for each in zip(matrices, masks, strict=True)]
        return torch.stack(masked).transpose(1, 2) if transposed else torch.stack(masked)

    def mask(self) -> Tensor:
        """The stacked bool mask that the next call will use."""
        weights = parallel.whole(self.weight)
        if self.recipe.operand != "weights":
            return torch.ones_like(self.stacked(weights), dtype=torch.bool)
        return self.stacked(self._kept(weights))

    def _matrices(self, weights: Tensor) -> list[Tensor]:
        """Views of the experts' (out, in) matrices: one of all, if that cuts no tile."""
        oriented = self.oriented(weights)
        is_one = not self.holder.is_transposed and oriented.shape[1] % 4 == 0
        return [oriented.flatten(0, 1)] if is_one else list(oriented.unbind())

    def _kept(self, weights: Tensor) -> Tensor:
        """The mask of some whole experts, in the Parameter's layout."""
        kept = torch.empty(weights.shape, dtype=torch.bool, device=weights.device)
        pairs = zip(self._matrices(kept), self._matrices(weights), strict=True)
        for mask, matrix in () if weights.is_meta else pairs:
            mask.copy_(_tile_mask.to_mask(self._choose(matrix), *matrix.shape))
        return kept

    def _is_plain_layer(self) -> bool:
        return self.recipe.operand != "weights"

    def _plain_weight(self, stored: Tensor) -> Tensor:
        """The masked weights, laid out and sharded as `stored` is."""
        part, placed = parallel.in_whole_tiles(stored)
        return placed(part.masked_fill(~self._kept(part), 0))

    def _describe(self, name: str) -> LayerReport:
        recipe, weight = self.recipe, self.weight
        record = LayerReport(name, "2:4", 0.5, parameter_bytes(self), "none")
        lacking = ["sparse activations"] * (recipe.operand == "activations")
        lacking += ["MVUE"] * (recipe.weight_grad == "mvue") + ["FP8 in training"] * recipe.fp8
        reason = f"experts run without {' and without '.join(lacking)}" if lacking else None
        if recipe.operand != "weights":
            return replace(record, format="dense", sparsity=0.0, kernel="dense", reason=reason)
        if weight.is_meta:
            return replace(record, reason="its weight is on the meta device")
        # The setting depends on each call's tokens.
        shape = self.experts, self.out_features, self.in_features
        plans = native.plans(weight.device, compute_dtype(weight), shape, groups=self.experts)
        return replace(record, kernel=f"{plans.kernel} groups", reason=reason)

    def _masked_in_place(self) -> nn.Parameter:
        if self.recipe.operand == "weights":
            self.weight.detach().copy_(self._plain_weight(self.weight))
        return self.weight
