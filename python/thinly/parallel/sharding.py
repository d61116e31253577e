"""Layers under FSDP2 and DDP. Those modules are imported only if the user has done so."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _loaded_class(module: str, name: str) -> Any:
    """The class, or an empty tuple, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, _loaded_class("torch.distributed.tensor", "DTensor"))


def mesh_dims(tensor: Any) -> int:
    """0 for a plain tensor, 1 under FSDP2 or tensor parallelism, and more under both."""
    return int(tensor.device_mesh.ndim) if is_sharded(tensor) else 0


def whole(tensor: Any) -> Tensor:
    """The detached tensor, gathered if it is sharded. Every rank must then make the call."""
    tensor = tensor.detach()
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that all ranks hold, if `like` is sharded."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    # Under CPUOffloadPolicy the shards lie on the CPU, though their mesh is of GPUs.
    shard = distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return shard.to(like.device)


def in_whole_tiles(tensor: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """As little of a matrix, or a stack of them, as holds this rank's 4x4 tiles, detached, and the
    function that shards something of that shape alike. Where shards cut tiles, all ranks must call.
    """
    if not is_sharded(tensor):
        return tensor.detach(), lambda part: part
    from torch.distributed.tensor import DTensor, Shard

    mesh, placements = tensor.device_mesh, tensor.placements
    multiples = [1] * (tensor.dim() - 2) + [4, 4]
    for size, placement in zip(mesh.shape, placements, strict=True):
        if type(placement) is Shard:
            multiples[placement.dim] *= size
    is_simple = all(type(each) is Shard or each.is_replicate() for each in placements)
    if is_simple and all(
        m == 4 or s % m == 0 for s, m in zip(tensor.shape[-2:], multiples[-2:], strict=True)
    ):

        def placed(part: Tensor) -> Tensor:
            shape, stride = tensor.shape, tensor.stride()
            sharded = DTensor.from_local(part, mesh, placements, shape=shape, stride=stride)
            return sharded.to(tensor.device)

        return tensor.detach().to_local(), placed
    return whole(tensor), lambda part: shard_like(part, tensor)


def reshard(model: nn.Module) -> None:
    """Puts the lasting parameters back in place of the gathered copies that a forward leaves."""
    for module in model.modules():
        if isinstance(module, _loaded_class("torch.distributed.fsdp", "FSDPModule")):
            module.reshard()  # type: ignore[operator]


def check_agreement(who: str, holder: Any, pattern: list[Tensor | None]) -> None:
    """Raises on all the ranks of a sharded tensor or a DDP, unless they pass equal tensors."""
    digest = hashlib.blake2b(digest_size=7)
    for tensor in pattern:
        if tensor is not None:
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
    mine = int.from_bytes(digest.digest(), "little")
    if is_sharded(holder):
        groups, device = holder.device_mesh.get_all_groups(), holder.device_mesh.device_type
    else:
        groups, device = [holder.process_group], holder.device
    bounds = torch.tensor([mine, -mine], device=device)
    for group in groups:
        torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group)
    if bounds.sum() != 0:
        raise ValueError(
            f"{who}: the ranks have different patterns; "
            "choose the mask from the same weights and seed on every rank, or broadcast it"
        )


def is_fsdp_wrapper(cls: type) -> bool:
    """Whether `fully_shard` made this class, as (FSDPModule, the module's own class)."""
    return cls.__bases__[0] is _loaded_class("torch.distributed.fsdp", "FSDPModule")
