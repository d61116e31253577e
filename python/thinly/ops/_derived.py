"""The forms of a stored pattern that kernels read, built once and kept with its memory.

DDP and checkpoint loaders overwrite a pattern without telling anyone, so its bytes are compared
with the copy from which the forms were built. The CPU compares them on each use. A GPU would have
to be waited for, so there only a new version of a tensor or a call of `doubt` leads to that.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
import torch.nn.functional as F

from thinly._library import bare_operator, operator, skip_autograd
from thinly.ops._pattern import BITMASK, BLOCK, CSR, TWO_FOUR, Pattern, ceil_div

_same_bytes = bare_operator("same_bytes")
_derive = operator("sparse_derive")
_count_rows = operator("sparse_count_rows")
_find_gaps = operator("sparse_find_gaps")
_is_both_ways = operator("sparse_is_both_ways")
skip_autograd("same_bytes")

Build = Callable[[Pattern], Pattern]


class Derived:
    """`stored` is a validated copy on the host. The forms lie on the pattern's device."""

    def __init__(self, pattern: Pattern) -> None:
        self.device = pattern.first.device
        self.forms: dict[Build, Pattern] = {}
        self._take(pattern)

    def _take(self, pattern: Pattern) -> None:
        _check_may_wait(self.device)
        stored = pattern.to("cpu", copy=True)
        stored.validate("the stored pattern is malformed")
        self.stored, self.version, self.doubted = stored, _version(pattern), False
        vars(self).pop("both_ways", None)

    def matches(self, pattern: Pattern) -> bool:
        stored = self.stored
        return _same_bytes(stored.first, pattern.first) and (
            stored.columns is None or _same_bytes(stored.columns, pattern.columns)
        )

    def follow(self, pattern: Pattern) -> None:
        """Catches up with a GPU's pattern. The forms keep their memory, for CUDA graphs' sake."""
        _check_may_wait(self.device)
        if not self.matches(pattern.to("cpu")):
            self._take(pattern)
            for build, form in self.forms.items():
                fresh = build(self.stored)
                for old, new in zip(form.parts()[:3], fresh.parts()[:3], strict=True):
                    if old is not None and new is not None:
                        old[: len(new)].copy_(new)
        self.version, self.doubted = _version(pattern), False

    def _form(self, build: Build) -> Pattern:
        form = self.forms.get(build)
        if form is None:
            form = build(self.stored)
            if self.device.type == "cuda":
                _check_may_wait(self.device)
                # The compiler's CUDA graphs claim all that their own thread allocates.
                with ThreadPoolExecutor(1) as thread:
                    form = thread.submit(_uploaded, form, self.device).result()
            form = self.forms.setdefault(build, form)
        return form

    @property
    def indexed(self) -> Pattern:
        """With offsets and columns."""
        return self._form(_indexed)

    @property
    def transposed(self) -> Pattern:
        return self._form(_transposed)

    @property
    def row_starts(self) -> torch.Tensor:
        return self._form(_counted).first

    @property
    def gaps(self) -> torch.Tensor:
        return self._form(_gaps).first

    @cached_property
    def narrow_columns(self) -> torch.Tensor | None:
        """The columns in 16 bits, where the CPU can use them."""
        columns = self.indexed.columns
        if columns is None or columns.is_cuda or self.stored.shape[1] > 1 << 16:
            return None
        return columns.to(torch.int16)

    @cached_property
    def both_ways(self) -> bool:
        return _is_both_ways(*self.stored.parts())


def _counted(stored: Pattern) -> Pattern:
    offsets = stored.first.new_empty(stored.shape[0] + 1, dtype=torch.int64)
    _count_rows(*stored.parts(), offsets)
    return Pattern(offsets, None, None, stored.sizes)


def _gaps(stored: Pattern) -> Pattern:
    return Pattern(_find_gaps(*stored.parts()), None, None, stored.sizes)


def _indexed(stored: Pattern) -> Pattern:
    if stored.columns is not None:
        return stored
    sizes = (CSR, *stored.sizes[1:])
    return _filled(stored, sizes, stored.count_kept(), with_sources=stored.kind != BITMASK)


def _transposed(stored: Pattern) -> Pattern:
    source = _indexed(stored)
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


def _uploaded(form: Pattern, device: torch.device) -> Pattern:
    """With room for an entry in every slot, which a later 2:4 pattern may fill."""
    places = form.slots // (form.block[0] * form.block[1])
    columns, sources = (
        None if array is None else F.pad(array, (0, places - len(array))).to(device)
        for array in (form.columns, form.sources)
    )
    return Pattern(form.first.to(device), columns, sources, form.sizes)


def _version(pattern: Pattern) -> int:
    """Versions only rise, so their sum changes if either does."""
    first, columns = pattern.first, pattern.columns
    version = 0 if first.is_inference() else first._version
    return version if columns is None or columns.is_inference() else version + columns._version


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _check_may_wait(device: torch.device) -> None:
    if _is_capturing(device):
        raise ValueError(
            "a new pattern cannot be indexed while a CUDA graph is captured; "
            "run the same step once before the capture"
        )


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Derived]]
_known = weakref.WeakKeyDictionary()


def _sharing(pattern: Pattern) -> dict[int, Derived]:
    """What is known of the patterns in this one's storage, by where they start."""
    memory = pattern.first.untyped_storage()
    return _known.get(memory) or _known.setdefault(memory, {})


def derived(pattern: Pattern) -> Derived:
    sharing, start = _sharing(pattern), int(pattern.first.storage_offset())
    found, on_gpu = sharing.get(start), pattern.first.is_cuda
    if not found or found.stored.sizes != pattern.sizes or not (on_gpu or found.matches(pattern)):
        found = sharing[start] = Derived(pattern)
    elif on_gpu and (
        found.version != _version(pattern) or (found.doubted and not _is_capturing(found.device))
    ):
        found.follow(pattern)
    return found


def doubt(pattern: Pattern) -> bool:
    """Says that a GPU's pattern may be overwritten. Returns whether anything derives from it."""
    known = list(_sharing(pattern).values()) if pattern.first.is_cuda else []
    for found in known:
        found.doubted = True
    return bool(known)


# How many patterns have been overwritten, and what that count was after each storage's last time.
overwrites = 0
_overwritten_at: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def overwritten_since(pattern: Pattern, count: int) -> bool:
    return _overwritten_at.get(pattern.first.untyped_storage(), 0) > count


def refresh(pattern: Pattern) -> None:
    """Says that it has been overwritten. A CUDA graph would not ask again before its replay."""
    global overwrites
    _overwritten_at[pattern.first.untyped_storage()] = overwrites = overwrites + 1
    if doubt(pattern):
        derived(pattern)


def trusted(pattern: Pattern, with_gaps: bool = False) -> Pattern:
    """The pattern as a kernel takes it. Indices, unlike bits, could lead one out of bounds."""
    if pattern.columns is not None:
        return derived(pattern).indexed
    if pattern.kind == TWO_FOUR or not pattern.first.is_cuda:
        return pattern
    found = derived(pattern)
    return Pattern(
        pattern.first, found.gaps if with_gaps else None, found.row_starts, pattern.sizes
    )
