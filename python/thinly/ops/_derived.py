"""The forms of a stored pattern that the CPU's kernels read, built once and kept with its memory.

DDP and checkpoint loaders overwrite a pattern without telling anyone, and DDP sends the same one
again at every step. So neither identity nor version says whether it changed: each use compares its
bytes with the copy from which the forms were built.
"""

import weakref
from functools import cached_property

import torch

from thinly._library import bare_operator, operator, skip_autograd
from thinly.ops._pattern import BITMASK, BLOCK, CSR, Pattern, ceil_div

_same_bytes = bare_operator("same_bytes")
_derive = operator("sparse_derive")
skip_autograd("same_bytes")


class Derived:
    def __init__(self, pattern: Pattern) -> None:
        self.stored = pattern.to("cpu", copy=True)
        self.stored.validate("the stored pattern is malformed")

    def matches(self, pattern: Pattern) -> bool:
        stored = self.stored
        return (
            stored.sizes == pattern.sizes
            and _same_bytes(stored.first, pattern.first)
            and (stored.columns is None or _same_bytes(stored.columns, pattern.columns))
        )

    @cached_property
    def indexed(self) -> Pattern:
        """With offsets and columns."""
        stored = self.stored
        if stored.columns is not None:
            return stored
        sizes = (CSR, *stored.sizes[1:])
        return _filled(stored, sizes, stored.count_kept(), with_sources=stored.kind != BITMASK)

    @cached_property
    def transposed(self) -> Pattern:
        source = self.indexed
        assert source.columns is not None
        kind, rows, cols, block_rows, block_cols, slots, _ = source.sizes
        sizes = (kind, cols, rows, block_cols, block_rows, slots, int(kind == BLOCK))
        return _filled(source, sizes, len(source.columns), with_sources=True)


def _filled(source: Pattern, sizes: tuple[int, ...], kept: int, with_sources: bool) -> Pattern:
    offsets = source.first.new_empty(ceil_div(sizes[1], sizes[3]) + 1, dtype=torch.int64)
    columns = source.first.new_empty(kept, dtype=torch.int32)
    sources = torch.empty_like(columns) if with_sources else None
    _derive(*source.parts(), offsets, columns, sources)
    return Pattern(offsets, columns, sources, sizes)


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, Derived] = weakref.WeakKeyDictionary()


def derived(pattern: Pattern) -> Derived:
    memory = pattern.first.untyped_storage()
    found = _known.get(memory)
    if found is None or not found.matches(pattern):
        found = _known[memory] = Derived(pattern)
    return found


def trusted(pattern: Pattern) -> Pattern:
    """The pattern, safe for a kernel. No bitmask can lead one out of bounds, but indices can."""
    return pattern if pattern.columns is None else derived(pattern).stored
