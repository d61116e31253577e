"""Timing forward and backward through a module, dense and converted."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from thinly import Recipe, sparsify
from thinly._timer import Timer
from thinly.bench.cases import SUBJECT
from thinly.bench.checks import (
    FP8_ERROR,
    SWAP_ERROR,
    check_alike,
    check_beside_twin,
    keep_two_of_four,
)


def rotation(tensor_bytes: int) -> int:
    """How many copies of an input to take in turn, so that none is still in a GPU's L2."""
    return min(8, max(2, -(-120_000_000 // max(tensor_bytes, 1))))


@dataclass(frozen=True)
class Passes:
    """Random inputs and an output gradient, to run forward and backward on."""

    inputs: Sequence[Tensor]
    grad: Tensor
    autocast: torch.dtype | None

    @classmethod
    def random(
        cls, like: Tensor, shape: tuple[int, int, int], autocast: torch.dtype | None = None
    ) -> "Passes":
        """For a `shape` of (tokens, out, in), on the device and in the dtype of `like`."""
        tokens, out_features, in_features = shape
        copies = rotation(tokens * in_features * like.element_size()) if like.is_cuda else 1
        inputs = [like.new_empty(tokens, in_features).normal_() for _ in range(copies)]
        # Small enough that sums over the tokens stay within fp16.
        grad = like.new_empty(tokens, out_features, dtype=autocast).normal_(std=0.1)
        return cls(inputs, grad, autocast)

    def run(self, model: nn.Module, call: int = 0) -> list[Tensor]:
        """The output, and then the gradients of the input and of every parameter."""
        return self._run(model, list(model.parameters()), call)

    def _run(self, model: nn.Module, parameters: list[nn.Parameter], call: int) -> list[Tensor]:
        x = self.inputs[call].detach().requires_grad_()
        enabled = self.autocast is not None
        with torch.autocast(x.device.type, self.autocast, enabled, cache_enabled=False):
            y = model(x)
        return [y.detach(), *torch.autograd.grad(y, [x, *parameters], self.grad)]

    def sparse_copy(
        self, dense: nn.Module, recipe: Recipe | None = None, fuse: bool = False
    ) -> nn.Module:
        """A converted copy of the model, checked against its masked dense twin."""
        sparse, recipe = copy.deepcopy(dense), recipe or Recipe()
        sparsify(sparse, recipe, fuse=fuse)
        tolerance = max(2 * torch.finfo(self.grad.dtype).eps, 1e-4) + FP8_ERROR * recipe.fp8
        weights = [i for i, p in enumerate(dense.parameters(), 2) if p.dim() == 2]
        sampled = weights if recipe.weight_grad == "mvue" else []
        if recipe.operand == "activations":
            twin = copy.deepcopy(dense)
            keep_two_of_four([m for m in twin.modules() if isinstance(m, nn.Linear)][-1])
            check_alike(SUBJECT, self.run(sparse), self.run(twin), tolerance + SWAP_ERROR, sampled)
        else:
            check_beside_twin(SUBJECT, sparse, self.run, tolerance, sampled)
        return sparse

    def measure(
        self, timer: Timer, models: dict[str, nn.Module], graph: bool = True
    ) -> dict[str, float]:
        # Each side's parameters are listed once, as an optimizer lists them.
        variants = {name: partial(self._run, m, list(m.parameters())) for name, m in models.items()}
        return timer.measure(variants, calls=len(self.inputs), graph=graph)
