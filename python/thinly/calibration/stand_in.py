"""Running a model as if some of its layers were pruned, and watching the inputs of others."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinly import functional
from thinly._offload import loaded
from thinly._precision import narrowed
from thinly._trial import Arguments, copied, device_of, evaluating, trial
from thinly.calibration.blocks import replaced_forward
from thinly.calibration.choice import Choice, weight_and_kept
from thinly.calibration.padding import Padding
from thinly.layers import (
    bias_of,
    expert_keys,
    expert_layer,
    expert_places,
    multiply_experts,
    operand_of,
)

_EXPERTS_INPUTS = "hidden_states", "top_k_index", "top_k_weights"


class StandIn:
    """Stands between the model and these layers until `scope` closes. The model does not change.

    Args:
        names: What errors call each layer.
        narrow: Whether the layers' fp32 products may be taken in bf16.

    Attributes:
        choices: The layers that run as pruned.
        weights: The (out, in) weights of some of them, so that no call has to expand them. Experts
            have their values here.
        watchers: What is called with the (tokens, in) inputs of a module. One of experts adds the
            experts of each token.
        places: Where the matrices of experts are.
    """

    def __init__(
        self,
        model: nn.Module,
        names: dict[nn.Module, str],
        samples: list[Arguments],
        narrow: bool,
        scope: contextlib.ExitStack,
    ) -> None:
        self._model, self._device, self._narrow = model, device_of(model), narrow
        self.names, self.samples = names, samples
        self.choices: dict[nn.Module, Choice] = {}
        self.weights: dict[nn.Module, Tensor] = {}
        self.watchers: dict[nn.Module, Callable[..., None]] = {}
        self.places = expert_places(model)
        gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        scope.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        # Refit needs autograd, whatever the caller's mode.
        scope.enter_context(torch.inference_mode(False))
        scope.enter_context(trial(model))
        scope.enter_context(evaluating(model))
        modules = dict.fromkeys(map(self.module_of, names))
        self.padding = Padding(model, modules, scope)
        self._biases: dict[nn.Module, Tensor | None] = {}
        for layer in modules:
            if layer not in names:
                forward = functools.partial(self._forward_experts, layer)
                scope.enter_context(replaced_forward(layer, forward))
                continue
            with loaded(layer):
                bias: Any = layer.bias
                self._biases[layer] = None if bias is None else bias.detach().clone()
            scope.enter_context(replaced_forward(layer, functools.partial(self._forward, layer)))

    def module_of(self, layer: nn.Module) -> nn.Module:
        """What the model calls to multiply by a layer."""
        return self.places[layer].holder if layer in self.places else layer

    def run(self, index: int) -> Any:
        # Copies, because the model may change its input in place.
        args, kwargs = sample = copied(self.samples[index], self._device)
        try:
            with self.padding.following(sample):
                return self._model(*args, **kwargs)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(f"prune: the model fails on calibration[{index}]: {error}") from error

    @contextlib.contextmanager
    def pruning_only(self, choices: dict[nn.Module, Choice]) -> Iterator[None]:
        before = self.choices, self.weights
        self.choices, self.weights = choices, {}
        try:
            yield
        finally:
            self.choices, self.weights = before

    def expand(self, layer: nn.Module) -> Tensor:
        choice, weight = self.choices[layer], weight_and_kept(self.names[layer], layer)[0]
        return choice.values_of(weight) if layer in self.places else choice.expand(weight)

    def _forward_experts(
        self, module: nn.Module, own: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        x, indices, shares = (*args, *(kwargs[key] for key in _EXPERTS_INPUTS[len(args) :]))
        if module in self.watchers:
            real = self.padding.real(module, x)
            self.watchers[module](*((x, indices) if real is None else (x[real], indices[real])))

        def operand(key: str, dtype: torch.dtype) -> Any:
            layer = expert_layer(module, key)
            if layer not in self.choices:
                return operand_of(module, key, dtype)
            values = self.weights[layer] if layer in self.weights else self.expand(layer)
            bias = bias_of(module, key)
            bitmask = self.choices[layer].pattern.first
            return functional.Stack(
                bitmask, values.to(dtype), None if bias is None else bias.detach()
            )

        with narrowed(x) if self._narrow else contextlib.nullcontext():
            if all(expert_layer(module, key) not in self.choices for key in expert_keys(module)):
                return own(*args, **kwargs)
            with loaded(module):
                return multiply_experts(module, (x, indices, shares), operand)

    def _forward(
        self, layer: nn.Module, own: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        x = next(iter([*args, *kwargs.values()]))
        if layer in self.watchers and len(tokens := self.padding.tokens(layer, x)):
            with torch.autocast(x.device.type, enabled=False):
                self.watchers[layer](tokens)
        if layer in self.choices:
            weight = self.weights[layer] if layer in self.weights else self.expand(layer)
            bias = self._biases[layer]
            # A weight that is in training is wider than the model.
            own, args, kwargs = F.linear, (x.to(weight.device), weight.to(x.dtype), bias), {}
        if not self._narrow or torch.is_autocast_enabled(x.device.type):
            return own(*args, **kwargs)
        with narrowed(x):
            return own(*args, **kwargs).to(x.dtype)
