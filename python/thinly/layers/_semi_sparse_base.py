"""What the two semi-sparse layers share: a dense weight and a recipe."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from thinly import guards
from thinly._modes import compute_dtype
from thinly._two_four import OPERANDS, fp8_obstacle, plans
from thinly.layers._alignment import align_parameters
from thinly.layers._masked_state import MaskedState
from thinly.layers._split import Split
from thinly.layers.base import Layer, parameter_bytes, weight_and_bias
from thinly.recipe import Recipe, resolve_recipe
from thinly.records import LayerReport

Built = TypeVar("Built", bound="LinearWithRecipe")
# The dense operand's rows, and the sparse one's rows and columns.
Shape = tuple[int, int, int]


class WithRecipe(MaskedState, Layer):
    weight: Tensor
    recipe: Recipe

    _dense_class: type[nn.Module] = nn.Linear
    # The tokens that `tune` has seen.
    _reported_rows = 0

    def _settings(self, x: Tensor, operand: str, activation: int = 0) -> tuple[Any, ...]:
        """The last inputs of `semi_sparse`, for products in x's dtype."""
        recipe, dtype = self.recipe, x.dtype
        fp8, each_token = self._roundings(x, dtype)
        mvue, keeps = recipe.weight_grad == "mvue", self._keeps_weight(x) and not each_token
        return dtype, OPERANDS[operand], recipe._rule, activation, mvue, fp8, each_token, keeps

    def _keeps_weight(self, x: Tensor) -> bool:
        """A kept copy would undo what sharding saves, and no GPU kernel reads a packed fp32 one."""
        return not (self._is_fsdp_managed_module or (x.dtype is torch.float32 and x.is_cuda))

    def _split_over(self, mesh: Any, dim: int, source: int | None) -> None:
        self._check_own("weight", "splitting it")
        split = Split(self, mesh, dim, 4, "tile or group of 4")
        stored_dim = 1 - dim if getattr(self, "_stored_transposed", False) else dim
        split.distribute(self, "weight", weight_and_bias(self)[0], stored_dim, mesh, source)

    def _in_fp8(self, x: Tensor, dtype: torch.dtype) -> bool:
        return self.recipe.fp8 and not fp8_obstacle(x.device, dtype)

    def _roundings(self, x: Tensor, dtype: torch.dtype) -> tuple[bool, bool]:
        """Whether FP8 takes a scale for each matrix, and whether it takes one for each token."""
        return (self.training, not self.training) if self._in_fp8(x, dtype) else (False, False)

    def _check_transformable(self) -> None:
        if self.recipe.fp8 or self.recipe.weight_grad == "mvue":
            raise ValueError(
                f"{self._who()}: MVUE and FP8 work neither under torch.func or forward-mode "
                "differentiation, nor on nested or sparse inputs; use the default recipe there"
            )

    def _describe(self, name: str, fused: bool = False) -> LayerReport:
        record = LayerReport(name, "2:4", 0.5, parameter_bytes(self), "none")
        weight = weight_and_bias(self)[0]
        if weight.is_meta:
            return replace(record, reason="its weight is on the meta device")
        device, dtype = weight.device, compute_dtype(weight)
        no_fp8 = self.recipe.fp8 and fp8_obstacle(device, dtype)
        kernel, reason = self._kernel(device, dtype, self.recipe.fp8 and not no_fp8, fused)
        reasons = filter(None, (reason, f"it runs without FP8, since {no_fp8}" if no_fp8 else None))
        return replace(record, kernel=kernel, reason="; ".join(reasons) or None)

    def _kernel(
        self, device: torch.device, dtype: torch.dtype, fp8: bool, fused: bool
    ) -> tuple[str, str | None]:
        """What multiplies, and why it expands."""
        output, gradient = (
            shape and plans(device, dtype, shape, fp8=fp8) for shape in self._products(fused)
        )
        output = output or plans(device, dtype, fp8=fp8)
        if output.reason or not (gradient and gradient.reason):
            return output.kernel, output.reason
        return output.kernel, f"it expands for the input gradient: {gradient.reason}"

    def _products(self, fused: bool) -> tuple[Shape | None, Shape | None]:
        """The output's and the input gradient's sparse products, where `tune` may expand them."""
        return (self.out_features, self._reported_rows, self.in_features), None


class LinearWithRecipe(WithRecipe, nn.Linear):  # type: ignore[misc]
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = resolve_recipe(self._who(), recipe)
        guards.install()

    @classmethod
    def from_dense(cls: type[Built], linear: nn.Linear, recipe: Recipe | None = None) -> Built:
        """A new layer that shares the Parameters of `linear`."""
        who = f"{cls.__name__}.from_dense"
        if not isinstance(linear, nn.Linear):
            raise TypeError(
                f"{who}: expected an nn.Linear, not {type(linear).__name__}; "
                "use thinly.sparsify for whole models and for Conv1D"
            )
        weight, bias = weight_and_bias(linear)
        if not (isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)):
            raise ValueError(
                f"{who}: the weight or the bias is computed from other tensors; "
                "remove the parametrization or the pruning hook first"
            )
        layer = cls(linear.in_features, linear.out_features, False, "meta", recipe=recipe)
        layer.weight, layer.bias = weight, bias  # type: ignore[assignment]
        align_parameters(layer)
        return layer.train(linear.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
