"""Weights that FSDP2 has sharded. torch.distributed is imported only if the user has done so."""

import sys
from typing import Any

from torch import Tensor, nn


def _loaded_class(module: str, name: str) -> Any:
    """The class, or an empty tuple, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, _loaded_class("torch.distributed.tensor", "DTensor"))


def whole(tensor: Any) -> Tensor:
    """The detached tensor, gathered if it is sharded. Every rank must then make the call."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that all ranks hold, if `like` is sharded."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def reshard(model: nn.Module) -> None:
    """Puts the lasting parameters back in place of the gathered copies that a forward leaves."""
    for module in model.modules():
        if isinstance(module, _loaded_class("torch.distributed.fsdp", "FSDPModule")):
            module.reshard()  # type: ignore[operator]


def is_fsdp_wrapper(cls: type) -> bool:
    """Whether `fully_shard` made this class, as (FSDPModule, the module's own class)."""
    return cls.__bases__[0] is _loaded_class("torch.distributed.fsdp", "FSDPModule")
