"""Layers that keep a dense weight and choose a 2:4 mask from it on each call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinly import _tile_mask, guards, parallel
from thinly import _two_four as native
from thinly._modes import as_computed, is_plain_eager, needs_torch_operations
from thinly.functional import plain_layer, semi_sparse, straight_through, two_of_four
from thinly.layers import _classes
from thinly.layers._semi_sparse_base import LinearWithRecipe, Shape, WithRecipe
from thinly.layers._shown_weight import ShowsMaskedWeight
from thinly.layers.base import (
    Layer,
    SharedWeights,
    current,
    dense_linear,
    is_conv1d,
    weight_and_bias,
)
from thinly.recipe import Recipe
from thinly.records import LayerReport

_ADDED = (
    *("recipe", "_name", "_unfused_reason", "_reported_rows"),
    *("_ends_mlp", "_is_gate", "_handed_dtype"),
)


class Ranked(Layer):
    """A dense weight that is ranked in tiles: one matrix, or those of experts."""

    recipe: Recipe
    # The dtype in which FSDP2 hands it the weight, and so the one in which it ranks.
    _handed_dtype: torch.dtype | None = None

    def _matrices(self, stored: Tensor) -> list[Tensor]:
        """The (out, in) matrices in which tiles are counted. Views, if it is contiguous."""
        raise NotImplementedError

    def _as_ranked(self, weight: Tensor) -> Tensor:
        handed = self._handed_dtype if self._is_fsdp_managed_module else None
        return weight if handed is None else weight.to(handed).to(weight.dtype)

    def _choose(self, weight: Tensor) -> Tensor:
        """The tile mask of an (out, in) weight, or of a part of it that cuts no tile."""
        return native.choose(self._as_ranked(weight), self.recipe._rule)

    def _stored_weight(self) -> Tensor:
        """The whole weight, such that ranking it in its own dtype gives the mask that trains.

        Where FSDP2's rounding has decided a tile's mask, that tile holds the rounded values.
        """
        stored = parallel.whole(current_weight(self))
        if self.recipe.operand != "weights" or (ranked := self._as_ranked(stored)) is stored:
            return stored
        decided = stored.new_empty(stored.shape, dtype=torch.bool)
        for into, matrix in zip(self._matrices(decided), self._matrices(stored), strict=True):
            differences = self._choose(matrix) ^ native.choose(matrix, self.recipe._rule)
            # Each tile is one 16-bit word.
            tiles = -differences.view(torch.int16).ne(0).to(torch.int16)
            into.copy_(_tile_mask.to_mask(tiles.view(torch.uint8), *matrix.shape))
        return torch.where(decided, ranked, stored)

    def _add_decay(self, rate: float, scale: Tensor | None) -> None:
        """Adds rate * scale * W * (1 - M) to the gradient."""
        stored: Any = self._parameters["weight"]
        part, placed = parallel.in_whole_tiles(stored)
        grad = stored.grad.to_local() if parallel.is_sharded(stored) else stored.grad
        # A gradient that is cut, typed or laid out otherwise gets a term that is made apart.
        fits = (grad.shape, grad.dtype, grad.layout) == (part.shape, part.dtype, part.layout)
        fits = fits and (part.shape != stored.shape or not parallel.is_sharded(stored))
        fits = fits and (grad.dim() == 2 or grad.is_contiguous())
        total = grad if fits else part.new_zeros(part.shape)
        scale = None if scale is None else scale.to(part.device, torch.float32)
        weights = self._matrices(self._as_ranked(part))
        for into, weight in zip(self._matrices(total), weights, strict=True):
            native.add_pruned(into, weight, self.recipe._rule, rate, scale)
        if not fits:
            stored.grad.add_(placed(total))


class SemiSparseWeight(ShowsMaskedWeight, WithRecipe, Ranked):
    """The behaviour of `SemiSparseLinear`, apart from nn.Linear so that Conv1D can share it."""

    _stored_transposed = False
    # Whether it is the last layer of a proven MLP, so that its input is the hidden activation.
    _ends_mlp = False
    _is_gate = False

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if self._stored_transposed:
            weight = weight.t()
        if self._split is not None:
            return self._split.forward(self, input, weight)
        recipe = self.recipe
        if recipe.operand != "weights" or not is_plain_eager(input):
            self._check_input(input, weight)
            return self._multiply(input, weight, bias)
        # A step is often bound by the host, so a bad input is explained only once it has failed.
        try:
            x = as_computed(input, weight)
            if recipe._is_plain:
                return plain_layer(x, weight, bias, recipe._rule, self._keeps_weight(x))
            settings = self._settings(x, "weights")
            return semi_sparse.eager(x, weight, bias, None, None, None, None, *settings)
        except (RuntimeError, ValueError) as error:
            self._check_input(input, weight)
            if type(error) is ValueError:
                raise ValueError(f"{self._who()}: {error}") from None
            raise

    def _multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, recipe = as_computed(input, weight), self.recipe
        if self._prunes_input():
            if x.is_nested:
                raise TypeError(f"{self._who()}: it cannot prune a nested input; pad it first")
            x = two_of_four(x.to_dense())
        operand = "weights" if recipe.operand == "weights" else "none"
        is_dense = operand == "none" and not recipe.fp8 and recipe.weight_grad == "dense"
        if is_dense or needs_torch_operations(x):
            self._check_transformable()
            masked = self._masked_weight(self._oriented(weight)).to(x.dtype)
            return F.linear(x, masked, None if bias is None else bias.to(x.dtype))
        settings = self._settings(x, operand)
        return semi_sparse(x, weight, bias, None, None, None, None, *settings)

    def mask(self) -> Tensor:
        """The (out, in) bool mask that the next call will use."""
        weight = self._oriented(parallel.whole(current_weight(self)))
        if self.recipe.operand != "weights":
            return torch.ones_like(weight, dtype=torch.bool)
        return _tile_mask.to_mask(self._choose(weight), *weight.shape)

    def to_dense(self) -> nn.Linear:
        """A new nn.Linear that holds the masked weight."""
        stored = current_weight(self)
        weight = self._oriented(parallel.whole(stored))
        masks = self.recipe.operand == "weights"
        copy = _tile_mask.masked(weight, self._choose(weight)) if masks else weight.clone()
        return dense_linear(self, copy.contiguous(), stored.requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 puts a gathered Parameter in place before each call, and the sharded one after.
        is_swap = self._is_fsdp_managed_module and name in self._parameters
        if is_swap and isinstance(value, nn.Parameter):
            self._parameters[name] = value
            if name == "weight" and not parallel.is_sharded(value):
                vars(self)["_handed_dtype"] = value.dtype
        else:
            super().__setattr__(name, value)

    def _prunes_input(self) -> bool:
        return self._ends_mlp and self.recipe.operand == "activations"

    def _oriented(self, matrix: Tensor) -> Tensor:
        """From the stored orientation to (out, in), or back."""
        return matrix.t() if self._stored_transposed else matrix

    def _matrices(self, stored: Tensor) -> list[Tensor]:
        return [stored.t() if self._stored_transposed else stored]

    def _masked_weight(self, stored: Tensor) -> Tensor:
        weight = self._oriented(stored)
        if self.recipe.operand != "weights":
            return weight
        return straight_through(weight, native.choose(weight.detach(), self.recipe._rule))

    def _is_plain_layer(self) -> bool:
        return self.recipe.operand != "weights" and not self._prunes_input()

    def _plain_weight(self, stored: Tensor) -> Tensor:
        """The masked weight, laid out and sharded as `stored` is."""
        if self._prunes_input():
            return super()._plain_weight(stored)
        part, placed = parallel.in_whole_tiles(stored)
        weight = self._oriented(part)
        return placed(self._oriented(_tile_mask.masked(weight, self._choose(weight))).contiguous())

    def _describe(self, name: str, fused: bool = False) -> LayerReport:
        record = super()._describe(name, fused)
        if self.recipe.operand == "weights":
            return record
        is_sparse = self.recipe.operand == "activations" and (fused or self._ends_mlp)
        return replace(record, format="2:4" if is_sparse else "dense", sparsity=0.0)

    def _kernel(
        self, device: torch.device, dtype: torch.dtype, fp8: bool, fused: bool
    ) -> tuple[str, str | None]:
        is_dense = self.recipe.operand != "weights" and not fused
        return ("dense", None) if is_dense else super()._kernel(device, dtype, fp8, fused)

    def _products(self, fused: bool) -> tuple[Shape | None, Shape | None]:
        tokens, rows, cols = self._reported_rows, self.out_features, self.in_features
        if self.recipe.operand != "weights":
            return super()._products(fused) if self._ends_mlp else (None, (cols, tokens, rows))
        # A product with an epilogue never expands.
        output = None if fused and not (self._ends_mlp or self._is_gate) else (tokens, rows, cols)
        return output, None if fused and self._ends_mlp else (tokens, cols, rows)

    def _prepare_densify(self, masked: bool, shared: SharedWeights) -> Callable[[], None]:
        self._check_own("weight", "densify")
        if masked and self._prunes_input():
            raise refusal_to_densify(self)
        weight: Any = self._parameters["weight"]
        masks = masked and self.recipe.operand == "weights"
        tile_mask = self._choose(self._oriented(parallel.whole(weight))) if masks else None

        def pruned(tile_mask: Tensor) -> Tensor:
            mask = _tile_mask.to_mask(tile_mask, self.out_features, self.in_features)
            return parallel.shard_like(self._oriented(~mask).contiguous(), weight)

        if tile_mask is not None and id(weight) in shared:
            if self._is_fsdp_managed_module:
                raise ValueError(
                    f"{self._who()}: its weight is tied, and FSDP2 cannot take an untied one; pass "
                    "masked=False, or save the model and densify a copy that is not sharded"
                )
            # Masking in place would change the other holders. Layers with one mask stay tied.
            copies, key = shared[id(weight)], (self.recipe._rule, self._stored_transposed)
            if key not in copies:
                untied = weight.detach().masked_fill(pruned(tile_mask), 0)
                copies[key] = nn.Parameter(untied, weight.requires_grad)
            weight, tile_mask = copies[key], None

        def commit() -> None:
            if tile_mask is not None:
                weight.detach().masked_fill_(pruned(tile_mask), 0)
            self.weight = weight
            added = list(_ADDED)
            if self._stored_transposed:
                added += ["_stored_transposed", "in_features", "out_features"]
            _classes.set_own_class(self, self._dense_class)
            for name in added:
                vars(self).pop(name, None)

        return commit


class SemiSparseLinear(SemiSparseWeight, LinearWithRecipe):  # type: ignore[misc]
    """`y = x (W * M)^T + b`, where the 2:4 mask M is chosen from W on each call.

    The output and the input gradient are sparse products with the same M. The weight gradient is
    unmasked, so a pruned weight can grow back.
    """


def current_weight(layer: Any) -> Tensor:
    stored = layer._parameters.get("weight")
    return current(layer, "weight") if stored is None else stored


def refusal_to_densify(layer: WithRecipe) -> ValueError:
    return ValueError(
        f"densify: {layer._who()} prunes its input, which no dense layer does, so the outputs "
        "would change; pass masked=False to accept that"
    )


def make_semi_sparse(module: Any, name: str, recipe: Recipe) -> None:
    """Turns a linear layer into a semi-sparse one in place."""
    guards.install()
    if not isinstance(module, SemiSparseWeight):
        dense_class = _classes.own_class(module)
        if is_conv1d(module):
            module.in_features, module.out_features = module.weight.shape
            module._stored_transposed = True
            cls = _classes.blend(SemiSparseWeight, dense_class, "SemiSparse")
        elif dense_class is nn.Linear:
            cls = SemiSparseLinear
        else:
            cls = _classes.blend(SemiSparseLinear, dense_class, "SemiSparse")
        _classes.set_own_class(module, cls)
    module.recipe, module._name = recipe, name
