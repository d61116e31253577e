"""A model's matrix weights: which modules hold them, and how many are converted."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from thinly.layers import ExpertMatrix, Layer, expert_keys, is_conv1d, is_linear, named_layers

_NO_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# Tables that are looked up or added, though they are plain Parameters.
_TABLE = re.compile(r".*(embed|bias|position).*|(.*_)?(pos|emb|tokens?)(_.*)?")


def is_layer(module: nn.Module) -> bool:
    """Whether it is a linear layer, or stands for a matrix of experts."""
    return is_linear(module) or isinstance(module, ExpertMatrix)


def coverage(model: nn.Module) -> float:
    """The share of the matrix weights that lie in thinly's layers. A tied one counts once."""
    sizes: dict[object, int] = {}
    converted = set()
    for module in dict(named_layers(model)).values():
        if is_layer(module):
            key = id(module._parameters.get("weight")) if "weight" in module._parameters else module
            sizes[key] = _size(module)
            if isinstance(module, Layer):
                converted.add(key)
    for _, _, matrix in _other_matrices(model):
        sizes.setdefault(id(matrix), matrix.numel())
    return sum(sizes[key] for key in converted) / max(sum(sizes.values()), 1)


def other_holders(model: nn.Module) -> dict[str, str]:
    """The names of what holds matrix weights but is no linear layer, each with that reason."""
    return {name: _why(module) for name, module, _ in _other_matrices(model)}


def _size(layer: Any) -> int:
    return layer.nx * layer.nf if is_conv1d(layer) else layer.in_features * layer.out_features


def _other_matrices(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for name, module in model.named_modules():
        if is_linear(module) or isinstance(module, _NO_MATRICES) or expert_keys(module):
            continue
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            continue
        own = [*module.named_parameters(recurse=False)]
        for key, originals in getattr(
            module._modules.get("parametrizations"), "_modules", {}
        ).items():
            own += [(key, original) for original in originals.parameters(recurse=False)]
        for key, parameter in own:
            if isinstance(parameter, nn.UninitializedParameter) or _TABLE.fullmatch(key):
                continue
            if sum(side > 1 for side in parameter.shape) >= 2:
                yield name or key, module, parameter


def _why(module: nn.Module) -> str:
    if isinstance(module, nn.modules.conv._ConvNd):
        return "it is a convolution"
    if isinstance(module, nn.MultiheadAttention):
        return "its input projections are plain Parameters, not linear layers"
    return f"{type(module).__name__} holds its weights itself, not in linear layers"
