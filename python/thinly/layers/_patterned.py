"""What the layers with a fixed pattern share: its buffers, changing it, and the ranks agreeing."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinly import _migrations, functional, guards, parallel
from thinly._modes import compute_dtype
from thinly.layers.base import Layer, parameter_bytes
from thinly.records import LayerReport
from thinly.weights import (
    BUFFER_DTYPES,
    Layout,
    Pattern,
    derived,
    from_buffers,
    note_count,
    pattern_of,
    unwatched,
    watched,
)


class Patterned(Layer):
    """A layer whose buffers hold a pattern. Every change of it goes through `_set_pattern`."""

    _layout: Layout
    _slots: int
    _main_parameter: str
    # What each product computes here, the output first.
    _products: ClassVar[dict[str, str]]
    # A report describes the kernels of a training batch, unless `tune` has seen another size.
    _reported_rows = 512

    _ranks_agree = False
    # In an AveragedModel: copies of the pattern's buffers.
    _pinned: dict[str, Tensor] | None = None

    @property
    def format(self) -> str:
        """One of "unstructured", "2:4" and "block"."""
        return self._pattern().format

    def _pattern(self) -> Pattern:
        buffers: Any = self._buffers
        layout = self._layout
        if "bitmask" in buffers:
            return pattern_of(unwatched(buffers["bitmask"]), None, layout, self._slots)
        columns = unwatched(buffers["column_indices"])
        slots = columns.shape[0] * layout[2] * layout[3]
        return pattern_of(unwatched(buffers["row_offsets"]), columns, layout, slots)

    def _check_change(self, pattern: Pattern, new_values: bool = False) -> bool:
        """Raises if `_set_pattern` would. Returns whether the pattern can keep its memory."""
        if "_layout" not in vars(self):
            return False
        old = self._pattern()
        known = derived(old.first)
        if not (new_values or old.first.is_meta) and old.fits(pattern) and known.serves(pattern):
            return True
        if known.users.in_a_graph():
            raise ValueError(
                f"{self._who()}: a CUDA graph has captured it, and cannot follow a new format or "
                "count, new Parameters, or a mask that is no longer 2:4 both ways; delete the "
                "graph and the tensors made in it, and capture again afterwards"
            )
        return False

    def _set_pattern(self, pattern: Pattern, new_values: bool = False) -> None:
        """Takes the pattern, and leaves nothing stale: it follows, or raises when it is next used.

        The caller sees to the values, and says with `new_values` that they are another tensor.
        """
        in_place = self._check_change(pattern, new_values)
        old = self._pattern() if "_layout" in vars(self) else None
        changed = old is not None and (new_values or not old.equals(pattern))
        if not in_place:
            self._hold(pattern)
        elif changed:
            # DDP's buckets and CUDA graphs point to this memory.
            for name, new in pattern.buffers().items():
                with torch.inference_mode(self.get_buffer(name).is_inference()):
                    unwatched(self.get_buffer(name)).copy_(new)
        self._own_buffers()
        pattern = self._pattern()
        if old is not None and (changed or not in_place):
            self._leave(old, derived(pattern.first).users)
        derived(pattern.first).refresh(pattern)
        if self._pinned:
            self._pin()
        if changed and not pattern.first.is_meta:
            if (values := self._parameters.get("values")) is not None:
                guards.reorder(values, f"{self._who()} has a new pattern")
            for average in guards.averages_of(self):
                average._follow(pattern.to(average._pattern().device, copy=True))

    def _may_be_captured(self) -> bool:
        return "_layout" in vars(self) and derived(self._pattern().first).users.was_captured()

    def _follow_a_write(self) -> None:
        """Renews what a CUDA graph reads, after a write straight to a buffer."""
        pattern = self._pattern()
        if pattern.first.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        try:
            pattern.inspect("the stored pattern is malformed")
        except ValueError:
            # More of it may be about to be written. Until then the graph has the old forms.
            return
        derived(pattern.first).refresh(pattern)

    def _hold(self, pattern: Pattern) -> None:
        with torch.inference_mode(False):
            buffers = pattern.buffers()
            for name in BUFFER_DTYPES.keys() - buffers.keys():
                self._buffers.pop(name, None)
            self._buffers.update({name: watched(array, self) for name, array in buffers.items()})
        self._layout, self._slots = pattern.layout, pattern.slots
        self._enlist()

    def _leave(self, old: Pattern, heir: Any) -> None:
        """Makes each backward pass raise that was recorded with the old pattern."""
        derived(old.first).users.hand_over(heir)
        # A compiled backward has only the tensors that it saved.
        if not old.first.is_inference():
            torch.autograd.graph.increment_version(old.first)
        vars(self).pop("_ranks_agree", None)

    def _follow(self, pattern: Pattern) -> None:
        """Takes the new pattern of the layer whose moving average this is."""
        self._set_pattern(pattern)

    def _pin(self) -> None:
        self._pinned = {n: self.get_buffer(n).clone() for n in BUFFER_DTYPES if n in self._buffers}

    def _drop_pattern(self) -> None:
        self._leave(self._pattern(), derived(self._pattern().first).users)
        for name in BUFFER_DTYPES:
            self._buffers.pop(name, None)
        for name in ("_layout", "_slots", "_name", "_reported_rows", "_pinned"):
            vars(self).pop(name, None)

    def _enlist(self) -> None:
        guards.install()
        parallel.watch_ddp(self)
        note_count(self._pattern())

    def _own_buffers(self) -> None:
        buffers: Any = self._buffers
        for name in BUFFER_DTYPES.keys() & buffers.keys():
            buffers[name] = watched(buffers[name], self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._own_buffers()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.patterned_layer(state))
        self._own_buffers()
        self._enlist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        guards.copied(self, other)
        return other

    def _join_ddp(self, ddp: Any, prefix: str) -> None:
        """Gives every rank the first one's pattern, before DDP sends anything.

        DDP compares only the shapes of parameters, so patterns of unequal sizes would abort or hang
        it. And told not to send buffers, it would put rank 0's values on each rank's own pattern.
        """
        arrays, group = dict(self.named_buffers(prefix, recurse=False)), ddp.process_group
        if not ddp.parameters_to_ignore.isdisjoint(arrays):
            return
        ranks = SimpleNamespace(process_group=group, device=self._pattern().device)
        parallel.check_agreement(self._who(), ranks, [self._sizes()])
        pattern = self._pattern().to(ranks.device, copy=True)
        others = [b for name, b in self._buffers.items() if name not in BUFFER_DTYPES]
        for array in (pattern.first, pattern.columns, *others):
            if array is not None and array.numel():
                torch.distributed.broadcast(array.view(torch.uint8), group=group, group_src=0)
        self._set_pattern(pattern)
        # Sending them again at every step would make a GPU stop to compare them.
        ddp.parameters_to_ignore.update(arrays)

    def _sizes(self) -> Tensor:
        return torch.tensor([*self._layout, self._slots, "bitmask" in self._buffers], device="cpu")

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 never sends buffers. It assigns the parameter when it shards it, and again when it
        # gathers it, which is before the first forward and outside any compiled code.
        if name == self._main_parameter and not self._ranks_agree and "_layout" in vars(self):
            old = self._parameters.get(name)
            if old is not None and parallel.mesh_dims(old) != parallel.mesh_dims(value):
                self._check_ranks(old, value)
        super().__setattr__(name, value)
        if name in BUFFER_DTYPES:
            self._own_buffers()

    def _check_ranks(self, old: Tensor, new: Tensor) -> None:
        if parallel.mesh_dims(new) > parallel.mesh_dims(old):
            # Gathering shards of unequal sizes would hang, so the sizes cannot wait.
            parallel.check_agreement(self._who(), new, [self._sizes()])
            # FSDP2 cannot reduce an empty gradient.
            new.requires_grad_(new.requires_grad and new.numel() > 0)
        else:
            pattern = self._pattern()
            parallel.check_agreement(self._who(), old, [pattern.first, pattern.columns])
            self._ranks_agree = True

    def _adopt(self, pattern: Pattern, state: dict[str, Tensor]) -> None:
        """Makes room for a checkpoint with this pattern, or raises ValueError if it cannot fit."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Checkpoint loaders write through the tensors of a state_dict.
        derived(self._pattern().first).doubt()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any
    ) -> None:
        main, errors = self._main_parameter, arguments[3]
        # torch.nn.utils.prune renames what it masks.
        keys = {name: prefix + name for name in (*BUFFER_DTYPES, "scales")}
        keys[main] = prefix + (f"{main}_orig" if f"{main}_orig" in self._parameters else main)
        state = {name: state_dict[key] for name, key in keys.items() if key in state_dict}
        try:
            if state.keys() & BUFFER_DTYPES.keys():
                self._load_pattern(state, metadata.get("assign_to_params_buffers", False))
        except KeyError as error:
            errors.append(f"{self._who()}: the checkpoint has a pattern, but lacks {prefix}{error}")
        except ValueError as error:
            errors.append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def _load_pattern(self, state: dict[str, Tensor], assign: bool) -> None:
        pattern = from_buffers(f"{self._who()}: in the checkpoint", state, self._main_parameter)
        with torch.inference_mode(False), torch.no_grad():
            pattern = pattern.to(pattern.device if assign else self._pattern().device, copy=True)
            self._check_change(pattern, assign)
            self._adopt(pattern, state)
            self._set_pattern(pattern, assign)

    def _tokens(self, rows: int) -> int:
        """What the core counts as its products' tokens, for an input of so many rows."""
        return rows

    def _like(self) -> Tensor:
        """A tensor with the layer's dtype and device."""
        return getattr(self, self._main_parameter)

    def _plans(self, tokens: int, dtype: torch.dtype) -> dict[str, str]:
        return functional.plans(self._pattern(), dtype, tokens)

    def _describe(self, name: str) -> LayerReport:
        pattern, products = self._pattern(), self._products
        kernel, reason, kept = "none", "it is on the meta device", pattern.slots
        if not pattern.first.is_meta:
            dtype, kept = compute_dtype(self._like()), pattern.count_kept()
            plans = self._plans(self._tokens(self._reported_rows), dtype)
            words = {result: plans[product].partition(": ") for product, result in products.items()}
            dense = {result: why for result, (way, _, why) in words.items() if way == "expand"}
            kernel, reason = words["the output"][0], next(iter(dense.values()), "")
            if 0 < len(dense) < len(products):
                reason = f"it expands for {' and '.join(dense)}: {reason}"
        size = parameter_bytes(self) + sum(
            b.nbytes for b in self._buffers.values() if b is not None
        )
        sparsity = 1 - min(kept / max(pattern.shape[0] * pattern.shape[1], 1), 1)
        return LayerReport(name, pattern.format, sparsity, size, kernel, reason=reason or None)

    def extra_repr(self) -> str:
        block = f", block={self._pattern().block}" if self.format == "block" else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}{block}"
        )
