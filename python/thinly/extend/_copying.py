"""Copying a format object, of which nothing is known, to another device or dtype."""

import copy
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn


def _tensors_in(thing: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(thing) in seen or isinstance(thing, type | ModuleType | FunctionType):
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        yield thing
        return
    parts = list(getattr(thing, "__dict__", {}).values())
    if isinstance(thing, dict):
        parts += thing.values()
    elif isinstance(thing, list | tuple | set):
        parts += thing
    for cls in type(thing).__mro__:
        slots = vars(cls).get("__slots__", ())
        names = [slots] if isinstance(slots, str) else slots
        parts += (getattr(thing, name, None) for name in names if not name.startswith("__"))
    for part in parts:
        yield from _tensors_in(part, seen)


def map_tensors(format_object: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy in which each tensor is replaced by its `change`."""
    replacements: dict[int, Any] = {}
    for tensor in list(_tensors_in(format_object, set())):
        changed = change(tensor.detach())
        if isinstance(tensor, nn.Parameter):
            changed = nn.Parameter(changed, tensor.requires_grad)
        replacements[id(tensor)] = changed
    return copy.deepcopy(format_object, replacements)
