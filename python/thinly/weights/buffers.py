"""A pattern's arrays as a layer holds them: every write is seen, and compilers take any count."""

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinly.weights.pattern import Pattern

# The CPU compares a pattern's bytes whenever it relies on them.
_UNCOMPARED = {"cuda"}
_COUNTED = r".*\._parameters\['values'\]$,.*\._buffers\['column_indices'\](\.alias)?$"
_IN_PLACE = r"[a-z]\w*[^_]_|__(setitem|iand|ior|ixor|iadd|isub|imul|ilshift|irshift)__"
_WRITES = [name for name in dir(Tensor) if re.fullmatch(_IN_PLACE, name) and name != "set_"]
_VIEWS = ("detach", "__getitem__", "view", "reshape", "flatten", "narrow", "select", "t")
_first_counts: dict[tuple[int, ...], int] = {}


class _Watched(Tensor):
    """A plain tensor, except that a write through its `data` raises its version too.

    A CUDA graph's replay looks at no version, so while there is one, a write also tells the layer.
    """

    # The same memory and version. In older torches, compiled code cannot pass a subclass on.
    alias: Tensor
    layer: Callable[[], Any] = staticmethod(lambda: None)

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

    def _captured_layer(self) -> Any:
        layer = None if torch.compiler.is_compiling() else self.layer()
        return layer if layer is not None and layer._may_be_captured() else None

    def _passed_on(self, view: Tensor) -> Tensor:
        layer = self._captured_layer()
        shares = layer is not None and view.untyped_storage() is self.untyped_storage()
        return watched(view, layer) if shares else view


def _writing(name: str) -> Callable[..., Any]:
    def write(self: _Watched, *args: Any, **kwargs: Any) -> Any:
        result = getattr(Tensor, name)(self, *args, **kwargs)
        if (layer := self._captured_layer()) is not None:
            layer._follow_a_write()
        return result

    return write


def _viewing(name: str) -> Callable[..., Any]:
    def view(self: _Watched, *args: Any, **kwargs: Any) -> Tensor:
        return self._passed_on(getattr(Tensor, name)(self, *args, **kwargs))

    return view


for _names, _method in (_WRITES, _writing), (_VIEWS, _viewing):
    for _name in _names:
        setattr(_Watched, _name, _method(_name))


def watched(array: Tensor, layer: Any) -> Tensor:
    """The layer's array, or its like, with a version that every write raises."""
    if array.is_inference():
        with torch.inference_mode(False):
            array = array.clone()
    if type(array) is Tensor and array.device.type in _UNCOMPARED:
        with torch.inference_mode(False):
            array = Tensor._make_subclass(_Watched, array)
            array.alias = array.detach()
    if type(array) is _Watched:
        array.layer = weakref.ref(layer)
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
