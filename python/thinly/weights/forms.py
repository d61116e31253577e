"""What is known of a stored pattern, found from its memory, since operators get only tensors.

An operator asks for what it lacks by raising. That is then built once, on the host, from a
validated copy of the pattern. Checkpoint loaders overwrite a pattern without telling anyone, so the
copy is compared with it. On the CPU an operator does that whenever it reads a form. A GPU would
have to be waited for, so there only a new version of a tensor or a call of `doubt` leads to it.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from thinly._library import operator, restored
from thinly.weights.formats import pattern_of
from thinly.weights.pattern import Pattern
from thinly.weights.users import Users

_derive = operator("sparse_derive")
_REQUEST = re.compile(r"thinly: the operator needs (?:a checked pattern|form (\d+))")


class Derived:
    """One pattern's forms, which lie on its device, and its `users`."""

    def __init__(self) -> None:
        self.users = Users()
        self._stored: Pattern | None = None
        self._traits = 0
        self._forms: dict[int, Tensor] = {}
        # What operators take after the pattern's own arrays: see src/torch/pattern.h.
        self._arguments: tuple[Any, ...] = ()
        self._key: tuple[Sequence[int], int] = (), 0
        # The versions at which a GPU's pattern was last compared, if anything derives from it.
        self._version: tuple[int, ...] | None = None
        self._doubted = False

    def call(
        self,
        op: Callable[..., Any],
        first: Tensor,
        columns: Tensor | None,
        layout: Sequence[int],
        slots: int,
        *operands: Any,
    ) -> Any:
        """Calls one of the library's operators on this pattern, with all that it asks for."""
        if self._key != (layout, slots):
            self._describe(tuple(layout), slots)
        if self._version is not None and (
            self._version != _version(first, columns)
            or (self._doubted and not torch.cuda.is_current_stream_capturing())
        ):
            self.follow(pattern_of(first, columns, layout, slots))
        while True:
            try:
                return op(first, columns, *self._arguments, *operands)
            except (RuntimeError, ValueError) as error:
                request = _REQUEST.match(str(error))
                if request is None:
                    raise restored(error) from None
            if request[1] is None:
                self.follow(pattern_of(first, columns, layout, slots))
            else:
                self._add(int(request[1]), first.device)

    def doubt(self) -> None:
        """Says that the pattern may be overwritten."""
        self._doubted = True

    def serves(self, pattern: Pattern) -> bool:
        """Whether the kernels that were chosen for the old pattern would be right for this one."""
        if self._version is None or not self._traits:
            return True
        return not self._traits & ~pattern.inspect("the new pattern is malformed")[2]

    def refresh(self, pattern: Pattern) -> None:
        """Says that it has been. A CUDA graph would not ask again before its replay."""
        if self._stored is not None:
            self.follow(pattern)

    def follow(self, pattern: Pattern) -> None:
        """Catches up with the pattern. The forms keep their memory, for CUDA graphs' sake."""
        _check_may_wait(pattern.device)
        with torch.inference_mode(False):
            stored = pattern.to("cpu", copy=True)
            if self._stored is None or not self._stored.equals(stored):
                if not self.serves(stored) and self.users.in_a_graph():
                    raise ValueError(
                        "the pattern has been overwritten by one that a captured CUDA graph cannot "
                        "follow; delete the graph and the tensors made in it, and capture again"
                    )
                self._traits = stored.inspect("the stored pattern is malformed")[2]
                for number, form in self._forms.items():
                    form.copy_(_built(stored, number))
                self._stored = stored
        if pattern.first.is_cuda:
            self._version, self._doubted = _version(pattern.first, pattern.columns), False
        self._publish()

    def _describe(self, layout: tuple[int, ...], slots: int) -> None:
        if self._key != (layout, slots):
            self._stored, self._forms, self._version = None, {}, None
            self._arguments, self._key = (None, _sizes(*layout, slots)), (layout, slots)

    def _add(self, number: int, device: torch.device) -> None:
        assert self._stored is not None
        _check_may_wait(device)
        with torch.inference_mode(False):
            form = _built(self._stored, number)
        if device.type == "cuda":
            # The compiler's CUDA graphs claim all that their own thread allocates.
            with ThreadPoolExecutor(1) as thread:
                form = thread.submit(form.to, device).result()
        self._forms.setdefault(number, form)
        self._publish()

    def _publish(self) -> None:
        """In one assignment, since another thread may be about to call."""
        stored, forms = self._stored, dict(self._forms)
        assert stored is not None
        copies = [] if self._version is not None else [stored.first, stored.columns]
        self._arguments = (
            [*forms.values(), *(copy for copy in copies if copy is not None)] or None,
            _sizes(*stored.layout, stored.slots, self._traits, *forms),
        )


_known: dict[tuple[int, Any], Derived] = {}


def derived(first: Tensor) -> Derived:
    """The record of the pattern that starts with this array. It lives as long as that memory."""
    memory = first.untyped_storage()
    key = id(memory), first.storage_offset()
    found = _known.get(key)
    if found is None:
        found = _known.setdefault(key, Derived())
        weakref.finalize(memory, _known.pop, key, None)
    return found


def _sizes(*numbers: int) -> Tensor:
    return torch.tensor(numbers, device="cpu")


def _built(stored: Pattern, number: int) -> Tensor:
    return _derive(stored.first, stored.columns, [*stored.layout, stored.slots], number)


def _version(first: Tensor, columns: Tensor | None) -> tuple[int, ...]:
    if first.is_inference():
        return ()
    if columns is None:
        return (first._version,)
    return first._version, columns._version, columns.data_ptr()


def _check_may_wait(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "a new pattern cannot be indexed while a CUDA graph is captured; "
            "run the same step once before the capture"
        )
