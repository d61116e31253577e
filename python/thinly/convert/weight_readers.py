"""Finds the layers whose weight an enclosing module uses without calling them.

Such a layer would run unmasked. The search reads the bytecode of each module's `forward`, and of
the methods that it calls, for `.weight`. Looking only at a weight's dtype or shape does not count.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

from thinly.layers.base import is_linear

_HARMLESS = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad"}
_ITERATORS = {("values",), ("items",), ("children",)}
_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")

Chain = tuple[str, ...]


def weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """Maps each such layer to the name of the class that reads its weight."""
    readers = {}
    for parent in model.modules():
        if is_linear(parent) or not parent._modules:
            continue
        cls: type = type(parent)
        paths, mentioned = _weight_reads(cls)
        if not paths:
            continue
        for name, layer in parent.named_modules(remove_duplicate=False):
            parts = tuple(name.split("."))
            if is_linear(layer) and any(_reaches(parent, p, parts, mentioned) for p in paths):
                readers[layer] = type(parent).__name__
    return readers


def _reaches(parent: nn.Module, path: Chain, parts: Chain, mentioned: frozenset[str]) -> bool:
    """Whether `path`, followed by `.weight` in the parent's code, can be the layer at `parts`."""
    root, rest = path[0], path[1:]
    if root == "self":
        return rest == parts
    if rest:
        return parts[-len(rest) :] == rest
    # A loop variable, an alias or an indexed item: any layer that the code has in hand.
    holder = parent.get_submodule(".".join(parts[:-1]))
    listed = isinstance(holder, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    if holder is parent:
        return listed or parts[0] in mentioned
    return listed and len(parts) == 2 and parts[0] in mentioned


@functools.cache
def _weight_reads(cls: type) -> tuple[frozenset[Chain], frozenset[str]]:
    """The paths whose `.weight` the class uses, and the attributes that it takes in hand."""
    paths, held = set(), set()
    pending, seen = ["forward"], set()
    while pending:
        method = pending.pop()
        if method in seen:
            continue
        seen.add(method)
        for code in _definitions(cls, method):
            for chain, called in _chains(code):
                if chain[0] == "self" and len(chain) > 1:
                    pending.append(chain[1])
                    if chain[2:] in _ITERATORS or (len(chain) == 2 and not called):
                        held.add(chain[1])
                if "weight" in chain[1:]:
                    at = chain.index("weight", 1)
                    if not _HARMLESS.intersection(chain[at + 1 : at + 2]):
                        paths.add(chain[:at])
    return frozenset(paths), frozenset(held)


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """The code of a method or property, and of those that it reaches through super()."""
    for base in cls.__mro__:
        member = vars(base).get(name)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if base is nn.Module or not inspect.isfunction(function):
            continue
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        yield code
        if "super" not in code.co_names:
            return


def _chains(code: CodeType) -> Iterator[tuple[Chain, bool]]:
    """Each run of attribute loads, as (root, attribute, ...), and whether it is called.

    The root is "self" or "?". The first argument of isinstance is left out.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for start, step in enumerate(steps):
        end = start + 1
        while end < len(steps) and steps[end].opname in _ATTRIBUTES:
            end += 1
        if step.opname in _ATTRIBUTES or end == start + 1:
            continue
        if start > 0 and steps[start - 1].argval == "isinstance":
            continue
        # Newer Pythons merge two loads into one instruction.
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        is_self = any(load in step.opname for load in _LOADS) and loaded == "self"
        last = steps[end - 1]
        called = last.opname == "LOAD_METHOD" or "NULL" in last.argrepr
        yield ("self" if is_self else "?", *(s.argval for s in steps[start + 1 : end])), called
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)
