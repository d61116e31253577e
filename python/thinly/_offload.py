"""Modules whose tensors accelerate keeps elsewhere, and brings in for each call."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


def is_offloaded(module: nn.Module) -> bool:
    """Whether its own parameters are on the meta device until its next call."""
    offloads = getattr(vars(module).get("_hf_hook"), "offload", False)
    return offloads and any(p.is_meta for p in module.parameters(recurse=False))


@contextlib.contextmanager
def loaded(module: Any) -> Iterator[None]:
    """Inside, the module's own tensors are real, and on the device where it runs."""
    if not is_offloaded(module):
        yield
        return
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    with align_module_device(module):
        yield


@contextlib.contextmanager
def rewritten(module: Any) -> Iterator[None]:
    """As `loaded`, but the parameters that it ends with are offloaded, to host memory."""
    if not is_offloaded(module):
        yield
        return
    hook = module._hf_hook
    with loaded(module):
        yield
        stored = {name: p.detach().cpu() for name, p in module.named_parameters(recurse=False)}
        hook.weights_map = stored
        hook.original_devices = {name: tensor.device for name, tensor in stored.items()}
        # A pattern stays where the layer runs, with all that derives from it.
        hook.offload_buffers = False


def offload_like(module: nn.Module, other: Any) -> None:
    """Offloads the module's own parameters to host memory, to run where `other` does."""
    from accelerate import hooks  # type: ignore[import-untyped]

    device = other._hf_hook.execution_device
    stored = {name: p.detach().cpu() for name, p in module.named_parameters(recurse=False)}
    hook = hooks.AlignDevicesHook(device, offload=True, weights_map=stored)
    hooks.add_hook_to_module(module, hook)
