"""What the layers with a fixed pattern share: its buffers, loading it, and the ranks agreeing."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from thinly._modes import compute_dtype
from thinly.layers import _ddp, _distributed, _pattern_buffers
from thinly.layers.base import Layer, parameter_bytes
from thinly.ops import _derived, _planned
from thinly.ops._pattern import BITMASK, BLOCK, FORMAT_NAMES, TWO_FOUR, Pattern
from thinly.records import LayerReport


class Patterned(Layer):
    """A layer whose buffers are those of `_pattern_buffers`."""

    _sizes: tuple[int, ...]
    _main_parameter: str
    # What each of the core's products computes here, the output first.
    _products: ClassVar[dict[int, str]]
    # A report describes the kernels of a training batch, unless `tune` has seen another size.
    _reported_rows = 512

    _ranks_agree = False

    @property
    def format(self) -> str:
        """One of "unstructured", "2:4" and "block"."""
        return FORMAT_NAMES[self._sizes[0]]

    def _pattern(self) -> Pattern:
        buffers: Any = self._buffers
        if self._sizes[0] in (BITMASK, TWO_FOUR):
            return Pattern(buffers["bitmask"], None, None, self._sizes)
        return Pattern(buffers["row_offsets"], buffers["column_indices"], None, self._sizes)

    def _set_pattern(self, pattern: Pattern, in_place: bool = False) -> None:
        """`in_place` keeps the memory where it fits, because a CUDA graph may point to it."""
        _ddp.watch()
        for name, new in _pattern_buffers.of(pattern).items():
            old = self._buffers.get(name)
            if new is None:
                self._buffers.pop(name, None)
            elif (
                in_place and old is not None and (old.shape, old.device) == (new.shape, new.device)
            ):
                with torch.inference_mode(old.is_inference()):
                    old.copy_(new)
            else:
                self._buffers[name] = new
        self._sizes = pattern.sizes
        vars(self).pop("_ranks_agree", None)
        if in_place:
            _derived.refresh(self._pattern())

    def _drop_pattern(self) -> None:
        for name in _pattern_buffers.DTYPES:
            self._buffers.pop(name, None)
        for name in ("_sizes", "_name", "_ranks_agree", "_reported_rows"):
            vars(self).pop(name, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _ddp.watch()
        super().__setstate__(state)

    def _join_ddp(self, ddp: Any, prefix: str) -> None:
        """Gives every rank the first one's pattern, before DDP sends anything.

        DDP compares only the shapes of parameters, so patterns of unequal sizes would abort or hang
        it. And told not to send buffers, it would put rank 0's values on each rank's own pattern.
        """
        arrays, group = dict(self.named_buffers(prefix, recurse=False)), ddp.process_group
        if not ddp.parameters_to_ignore.isdisjoint(arrays):
            return
        ranks = SimpleNamespace(process_group=group, device=self._pattern().first.device)
        _distributed.check_agreement(self._who(), ranks, [torch.tensor(self._sizes)])
        pattern = self._pattern().to(ranks.device, copy=True)
        for array in (pattern.first, pattern.columns):
            if array is not None and array.numel():
                torch.distributed.broadcast(array, group=group, group_src=0)
        self._set_pattern(pattern, in_place=True)
        # Sending them again at every step would make a GPU stop to compare them.
        ddp.parameters_to_ignore.update(arrays)

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 never sends buffers. It assigns the parameter when it shards it, and again when it
        # gathers it, which is before the first forward and outside any compiled code.
        if name == self._main_parameter and not self._ranks_agree and "_sizes" in vars(self):
            old = self._parameters.get(name)
            if old is not None and _distributed.is_sharded(old) != _distributed.is_sharded(value):
                self._check_ranks(old, value)
        super().__setattr__(name, value)

    def _check_ranks(self, old: Tensor, new: Tensor) -> None:
        if _distributed.is_sharded(new):
            # Gathering shards of unequal sizes would hang, so the sizes cannot wait.
            _distributed.check_agreement(self._who(), new, [torch.tensor(self._sizes)])
            # FSDP2 cannot reduce an empty gradient.
            new.requires_grad_(new.requires_grad and new.numel() > 0)
        else:
            _distributed.check_agreement(self._who(), old, list(self._pattern().parts()[:2]))
            self._ranks_agree = True

    def _adopt(self, pattern: Pattern, state: dict[str, Tensor]) -> None:
        """Makes room for a checkpoint with this pattern, or raises ValueError if it cannot fit."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Checkpoint loaders write through the tensors of a state_dict.
        _derived.doubt(self._pattern())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any
    ) -> None:
        names = (*_pattern_buffers.DTYPES, self._main_parameter)
        state = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        errors = arguments[3]
        try:
            if state.keys() & _pattern_buffers.DTYPES.keys():
                self._load_pattern(state, metadata.get("assign_to_params_buffers", False))
        except KeyError as error:
            errors.append(f"{self._who()}: the checkpoint has a pattern, but lacks {prefix}{error}")
        except ValueError as error:
            errors.append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def _load_pattern(self, state: dict[str, Tensor], assign: bool) -> None:
        who = f"{self._who()}: in the checkpoint"
        pattern = _pattern_buffers.read(who, state, self._main_parameter)
        self._adopt(pattern, state)
        device = pattern.first.device if assign else self._pattern().first.device
        self._set_pattern(pattern.to(device, copy=True), in_place=not assign)

    def _tokens(self, rows: int) -> int:
        """What the core counts as its products' tokens, for an input of so many rows."""
        return rows

    def _describe(self, name: str) -> LayerReport:
        pattern, products = self._pattern(), self._products
        operand, tokens = getattr(self, self._main_parameter), self._tokens(self._reported_rows)
        kernel, reason, kept = "none", "it is on the meta device", pattern.slots
        if not pattern.first.is_meta:
            dtype, kept = compute_dtype(operand), pattern.count_kept()
            plans = [_planned.plan(pattern, p, dtype, tokens) for p in products]
            dense = {
                result: plan.words
                for result, plan in zip(products.values(), plans, strict=True)
                if plan.kernel == _planned.EXPAND
            }
            kernel = "expand" if plans[0].kernel == _planned.EXPAND else plans[0].words
            reason = next(iter(dense.values()), "")
            if 0 < len(dense) < len(products):
                reason = f"it expands for {' and '.join(dense)}: {reason}"
        size = parameter_bytes(self) + sum(b.nbytes for b in self.buffers(recurse=False))
        sparsity = 1 - min(kept / max(pattern.shape[0] * pattern.shape[1], 1), 1)
        return LayerReport(name, self.format, sparsity, size, kernel, reason=reason or None)

    def extra_repr(self) -> str:
        block = f", block={self._sizes[3:5]}" if self._sizes[0] == BLOCK else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}{block}"
        )
