"""Operators and formats as a user would write them, for error messages."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F


def name_of(thing: Any) -> str:
    if thing is torch.Tensor:
        return "torch.Tensor"
    name = getattr(thing, "__name__", None)
    if isinstance(thing, type) or name is None:
        return name or repr(thing)
    if name == "__get__":
        return f"torch.Tensor.{thing.__self__.__name__}.__get__"
    for prefix, space in (("torch", torch), ("F", F), ("torch.Tensor", torch.Tensor)):
        if getattr(space, name, None) is thing:
            return f"{prefix}.{name}"
    return torch.overrides.resolve_name(thing) or name


def tuple_of(things: Iterable[Any]) -> str:
    names = [name_of(thing) for thing in things]
    return f"({', '.join(names)}{',' * (len(names) == 1)})"
