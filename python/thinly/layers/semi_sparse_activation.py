"""A layer that chooses a 2:4 mask for its input on each call."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from thinly import _migrations, parallel
from thinly import _two_four as native
from thinly._modes import compute_dtype, needs_torch_operations
from thinly.functional import semi_sparse, straight_through
from thinly.layers import _classes
from thinly.layers._semi_sparse_base import LinearWithRecipe
from thinly.layers._shown_weight import MasksTokens
from thinly.layers.base import SharedWeights, dense_linear, weight_and_bias
from thinly.layers.semi_sparse import current_weight, refusal_to_densify


class SemiSparseActivationLinear(MasksTokens, LinearWithRecipe):  # type: ignore[misc]
    """`y = (x * M) W^T + b`, where each token keeps its two largest magnitudes of every four.

    The output is a sparse product, and the input gradient is dense and unmasked. Under the
    algorithms "tiled", "signed" and "causal" the mask is chosen in tiles of four tokens instead, so
    that the weight gradient is an exact sparse product, but a token depends on its neighbours.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if self._split is not None:
            return self._split.forward(self, input, weight)
        self._check_input(input, weight)
        return self._multiply(input, weight, bias)

    def _multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        recipe = self.recipe
        if recipe.operand != "weights":
            raise ValueError(
                f"{self._who()}: it always prunes its input, so its recipe cannot have "
                f"operand={recipe.operand!r}; leave that out, or use thinly.sparsify"
            )
        each_alone = recipe.algorithm == "magnitude"
        rule = native.ROWS if each_alone else recipe._rule
        if needs_torch_operations(input):
            self._check_transformable()
            if input.is_nested:
                raise TypeError(f"{self._who()}: it cannot prune a nested input; pad it first")
            x = input.to_dense().reshape(-1, weight.shape[1])
            masked = straight_through(x, native.choose(x.detach(), rule))
            return F.linear(masked.view(input.shape), weight, bias)
        # The input is ranked before autocast rounds it.
        dtype, mvue = compute_dtype(weight), each_alone and recipe.weight_grad == "mvue"
        settings = (
            dtype,
            native.OPERANDS["input"],
            rule,
            0,
            mvue,
            *self._roundings(input, dtype),
            False,
        )
        return semi_sparse(input, weight, bias, None, None, None, None, *settings)

    def to_dense(self) -> nn.Linear:
        """A new nn.Linear with the same weight, which does not prune its input."""
        weight = current_weight(self)
        return dense_linear(self, parallel.whole(weight).clone(), weight.requires_grad)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ranks_each_token": True}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.activation_layer(state))

    def _prunes_input(self) -> bool:
        return True

    def _prepare_densify(self, masked: bool, shared: SharedWeights) -> Callable[[], None]:
        self._check_own("weight", "densify")
        if masked:
            raise refusal_to_densify(self)

        def commit() -> None:
            _classes.set_own_class(self, nn.Linear)
            del self.recipe

        return commit
