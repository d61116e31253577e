"""A pattern's arrays as a layer holds them: every write is seen, and compilers take any count."""

from typing import Any

import torch
from torch import Tensor

from thinly.weights import replays
from thinly.weights.pattern import Pattern

# The CPU compares a pattern's bytes whenever it relies on them.
_UNCOMPARED = {"cuda"}
_COUNTED = r".*\._parameters\['values'\]$,.*\._buffers\['column_indices'\](\.alias)?$"
_first_counts: dict[tuple[int, ...], int] = {}


class _Watched(Tensor):
    """A plain tensor, except that a write through its `data` raises its version too."""

    # The same memory and version. In older torches, compiled code cannot pass a subclass on.
    alias: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.alias = Tensor.detach(self)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        self.alias = Tensor.detach(super().set_(*args, **kwargs))
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)


def watched(array: Tensor) -> Tensor:
    """A layer's array, or its like, with a version that every write raises."""
    if array.is_inference():
        with torch.inference_mode(False):
            array = array.clone()
    if type(array) is Tensor and array.device.type in _UNCOMPARED:
        with torch.inference_mode(False):
            array = Tensor._make_subclass(_Watched, array)
            array.alias = array.detach()
        replays.watch()
    return array


def unwatched(array: Any) -> Any:
    return array.alias if type(array) is _Watched else array


def note_count(pattern: Pattern) -> None:
    """torch.compile fixes a Parameter's size, so each count would be compiled anew, up to a limit.

    Once a shape has had two counts, their tensors go on the compiler's list of dynamic ones.
    """
    if pattern.grouped or pattern.slots == 0:
        return
    if _first_counts.setdefault(pattern.shape, pattern.slots) != pattern.slots:
        sources = torch.compiler.config.dynamic_sources
        if _COUNTED not in sources:
            torch.compiler.config.dynamic_sources = ",".join(filter(None, [sources, _COUNTED]))
