"""What is known of the arguments of torch's operators."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

_REQUIRED = inspect.Parameter.empty
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}


def is_in_place(operator: Any) -> bool:
    name = getattr(operator, "__name__", "").partition(".")[0]
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def spellings(operator: Any) -> list[Any]:
    """`torch.add`, `x.add` and `x + y` are one operator."""
    name = getattr(operator, "__name__", "").strip("_")
    found = [getattr(torch, name, None)]
    found += [getattr(torch.Tensor, method, None) for method in (name, f"__{name}__")]
    # The method `where` takes its arguments in another order.
    if name == "where" or not any(operator is other for other in found):
        return [operator]
    return [other for other in found if inspect.isroutine(other)]


@functools.cache
def parameters(operator: Any) -> list[tuple[str, Any]] | None:
    """Each parameter's name and default, where they are known."""
    described = operator
    if not inspect.isfunction(operator):
        described = torch.overrides.get_testing_overrides().get(operator)
        if described is None:
            return None
    found = inspect.signature(described).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in found):
        return None
    # torch's descriptions of its built-in functions have sound names, but not sound defaults.
    return [
        (p.name, p.default if described is operator or p.default is None else _REQUIRED)
        for p in found
    ]


def positional(
    operator: Any, count: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, ...] | None:
    """The call as `count` positional arguments, or None if that would lose or invent any."""
    if not kwargs and len(args) == count:
        return tuple(args)
    known = parameters(operator)
    if known is None or max(count, len(args)) > len(known):
        return None
    rest = known[len(args) :]
    if not kwargs.keys() <= {name for name, _ in rest}:
        return None
    values = [*args, *(kwargs.get(name, default) for name, default in rest)]
    if any(value is _REQUIRED for value in values[:count]):
        return None
    for value, (_, default) in zip(values[count:], known[count:], strict=True):
        if value is not default and (type(value) is not type(default) or value != default):
            return None
    return tuple(values[:count])
