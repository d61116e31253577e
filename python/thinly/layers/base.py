"""What every sparse layer has in common."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from thinly._checks import check_numbers, check_same_device, check_tensor
from thinly._modes import compute_dtype
from thinly.parallel import is_sharded, whole
from thinly.records import LayerReport


class Layer(nn.Module):
    """The base of thinly's layers: what the whole-model calls ask of one."""

    in_features: int
    out_features: int
    bias: Tensor | None

    # The qualified name under which it was converted, for error messages.
    _name = ""
    # FSDP2 sets this.
    _is_fsdp_managed_module = False
    # Under tensor parallelism, this rank's part.
    _split: Any = None

    def _who(self) -> str:
        shape = f"{type(self).__name__}({self.in_features}, {self.out_features})"
        # Traced code that read the name would be compiled again for each layer.
        return shape if is_compiling() or not self._name else f"{shape} {self._name!r}"

    def _describe(self, name: str) -> LayerReport:
        """Its row in a report, under the autocast state of the caller."""
        raise NotImplementedError

    def _prepare_densify(self, masked: bool, shared: "SharedWeights") -> Callable[[], None]:
        """Does all that can fail, and returns the step that makes it a dense layer in place."""
        raise NotImplementedError

    def _split_over(self, mesh: Any, dim: int, source: int | None) -> None:
        """Shards its (out, in) weight along `dim`, with the values of the rank `source`."""
        raise ValueError(
            f"{self._who()}: it cannot be split by tensor parallelism; leave it out of the plan"
        )

    def _check_unsplit(self, action: str) -> None:
        if self._split is not None:
            raise ValueError(
                f"{self._who()}: it is split by tensor parallelism, which rules out {action}; do "
                "that before splitting, or thinly.save on every rank and load into a whole model"
            )

    def _check_own(self, name: str, action: str) -> None:
        """Raises unless the Parameter is held plainly, and the layer's class is its own."""
        if name not in self._parameters or "parametrizations" in self._modules:
            raise ValueError(
                f"{self._who()}: its {name} or its bias is computed from other tensors; "
                f"remove the parametrization or the pruning hook before {action}"
            )

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        """Raises the error that explains what is wrong with an input, if anything is."""
        who = self._who()
        if not is_compiling() and (isinstance(x, torch.fx.Proxy) or torch._C._is_tracing()):
            raise ValueError(
                f"{who}: torch.fx and torch.jit cannot trace it; call thinly.densify on the model "
                "first, or use torch.export or torch.compile"
            )
        check_tensor(who, "the input", x)
        if self._split is None and not is_compiling() and is_sharded(x):
            raise ValueError(
                f"{who}: its input is a DTensor; split it with thinly.parallel.ColwiseParallel or "
                "RowwiseParallel, in place of torch's styles"
            )
        check_numbers(who, "the weight", weight)
        check_same_device(who, "the input", x, "the layer", weight)
        if self.bias is not None:
            check_same_device(who, "the bias", self.bias, "the weight", weight)
        if compute_dtype(x) is not compute_dtype(weight):
            raise TypeError(
                f"{who}: the input is {x.dtype}, but the layer computes in "
                f"{compute_dtype(weight)}; convert one of them, or use torch.autocast"
            )
        if x.dim() == 0 or x.size(-1) != self.in_features:
            raise ValueError(
                f"{who}: the input has shape {tuple(x.shape)}; "
                f"its last dimension must be {self.in_features}"
            )


# For each Parameter that several modules hold, by id: its replacements so far, under any key.
SharedWeights = dict[int, dict[Any, nn.Parameter]]


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`parameters(recurse=False)` in a tenth of the time, which counts when a model is loaded."""
    return list({id(p): p for p in module._parameters.values() if p is not None}.values())


def tied_parameters(model: nn.Module) -> set[int]:
    """The ids of the Parameters that several modules hold."""
    holders = Counter(id(p) for m in model.modules() for p in own_parameters(m))
    return {key for key, count in holders.items() if count > 1}


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The two attributes, found without nn.Module's slow `__getattr__` where that is possible."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def is_linear(module: nn.Module) -> bool:
    """Whether it is a dense linear layer, or one of thinly's."""
    return isinstance(module, nn.Linear | Layer) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' Conv1D: a linear layer with an (in, out) weight."""
    return isinstance(module, conv1d_class() or ())


def conv1d_class() -> type[nn.Module] | None:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def current(module: Any, name: str) -> Tensor:
    """A parameter under any mask of torch.nn.utils.prune, which renews it only at a forward."""
    if f"{name}_orig" in module._parameters and f"{name}_mask" in module._buffers:
        return module._parameters[f"{name}_orig"] * module._buffers[f"{name}_mask"]
    return getattr(module, name)


def dense_linear(layer: Layer, weight: Tensor, requires_grad: bool) -> nn.Linear:
    """A new nn.Linear with this weight, and with a copy of the layer's bias."""
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(weight, requires_grad)
    if layer.bias is not None:
        dense.bias = nn.Parameter(whole(current(layer, "bias")).clone(), layer.bias.requires_grad)
    return dense.train(layer.training)


def parameter_bytes(module: nn.Module) -> int:
    return sum(p.numel() * p.element_size() for p in own_parameters(module))
