"""Gives DDP's ranks one pattern, as DDP takes hold of a model.

DDP compares only the shapes of parameters, so patterns of unequal sizes would abort or hang its
first broadcast. And told not to send buffers, it would put rank 0's values on each rank's pattern.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from thinly.layers._distributed import check_agreement
from thinly.layers._patterned import Patterned


def _share_patterns(parent: Any, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, nn.parallel.DistributedDataParallel):
        return
    # Only the constructor is sure to run on every rank.
    if name != "module" or name in parent._modules or model is None:
        return
    for prefix, layer in model.named_modules():
        if not isinstance(layer, Patterned):
            continue
        arrays = dict(layer.named_buffers(prefix, recurse=False))
        if not parent.parameters_to_ignore.isdisjoint(arrays):
            continue
        group = parent.process_group
        ranks = SimpleNamespace(process_group=group, device=layer._pattern().first.device)
        check_agreement(layer._who(), ranks, [torch.tensor(layer._sizes)])
        pattern = layer._pattern().to(ranks.device, copy=True)
        for array in (pattern.first, pattern.columns):
            if array is not None and array.numel():
                torch.distributed.broadcast(array, group=group, group_src=0)
        layer._set_pattern(pattern, in_place=True)
        # Sending them again at every step would make a GPU stop to compare them.
        parent.parameters_to_ignore.update(arrays)


def watch_for_ddp() -> None:
    """DDP offers no hook of its own, but assigns the model before its first collective."""
    nn.modules.module.register_module_module_registration_hook(_share_patterns)
