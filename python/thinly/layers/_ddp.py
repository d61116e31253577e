"""Knowing which DistributedDataParallel holds a layer, from the moment that it takes hold.

DDP leaves no mark on a model and offers no hook of its own. But it assigns the model before its
first collective, which torch's hook on the registration of modules shows. That hook is the whole
process's, so it is installed only once a layer with a pattern exists or a caller asks about DDP.
"""

import functools
import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.cache
def watch() -> None:
    """From now on, each new DDP is noted, and calls `_join_ddp` of the layers that have one."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    if _has_ranks():
        _wrappers.update(_made_earlier())


def ddp_around(layer: nn.Module) -> Any:
    """The DistributedDataParallel that holds the layer, or None."""
    if not _has_ranks():
        return None
    watch()
    return next((ddp for ddp in _wrappers if any(m is layer for m in ddp.modules())), None)


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _on_registration(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel):
        return
    # Only the constructor is sure to run on every rank.
    if name != "module" or name in parent._modules or model is None:
        return
    _wrappers.add(parent)
    for prefix, layer in model.named_modules():
        if hasattr(type(layer), "_join_ddp"):
            layer._join_ddp(parent, prefix)


def _made_earlier() -> list[nn.Module]:
    """They hold dense models, which `prune` and `load` must refuse to give new Parameters."""
    classes: list[type] = [DistributedDataParallel]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
