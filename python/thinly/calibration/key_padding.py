"""Padding as torch's own transformers take it: (batch, tokens), and true or -inf where it pads."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_SOURCE, _TARGET = "src_key_padding_mask", "tgt_key_padding_mask"
_BLOCKS = nn.TransformerEncoderLayer | nn.TransformerDecoderLayer


class KeyPadding:
    """Follows every module that takes such a mask, until `scope` closes."""

    def __init__(self, model: nn.Module, scope: contextlib.ExitStack) -> None:
        self._names = {m: parameters_of(m) for m in model.modules()}
        self._blocks = {
            m: b for b in model.modules() if isinstance(b, _BLOCKS) for m in b.modules()
        }
        self._tokens_first = any(not b.self_attn.batch_first for b in self._blocks.values())
        # Which tokens are real: in each block's last call, and under each name in this sample.
        self._of_block: dict[nn.Module, Tensor | None] = {}
        self._given: dict[str, Tensor] = {}
        self._is_decoding = False
        for module, names in self._names.items():
            if module is model or _SOURCE in names or _TARGET in names:
                scope.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))
        if self._blocks:
            # The fast path swaps the mask for nested tensors.
            mha = torch.backends.mha
            scope.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)

    def start_sample(self) -> None:
        self._given, self._is_decoding = {}, False

    def real_tokens(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """A mask that is laid out as this input of the layer is, if any applies."""
        if (block := self._blocks.get(layer)) is not None:
            real = self._of_block.get(block)
            return real if real is None or block.self_attn.batch_first else real.t()
        fitting = []
        for name, real in self._given.items():
            layouts = (real.t(), real) if self._tokens_first else (real, real.t())
            if name == _TARGET or not self._is_decoding:
                fitting += [each for each in layouts if each.shape == x.shape[:-1]][:1]
        # Where the source's and the target's both fit, only what pads in both is sure to.
        return torch.stack(fitting).any(0) if fitting else None

    def _note(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = self._names[module]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        found = {
            name: ~(mask.isneginf() if mask.is_floating_point() else mask.bool())
            for name in (_SOURCE, _TARGET)
            if isinstance(mask := arguments.get(name), Tensor) and mask.dim() in (1, 2)
        }
        self._given |= found
        self._is_decoding |= _TARGET in names and _SOURCE not in names
        if isinstance(module, _BLOCKS):
            self._of_block[module] = next(iter(found.values()), None)


def parameters_of(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return []
    return list(inspect.signature(module.forward).parameters)
