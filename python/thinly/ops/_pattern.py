"""A fixed pattern as it is stored, and how to make one. docs/file-format.md has the layouts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from thinly._checks import check_choice
from thinly._library import operator

# In the order of the core's enum.
CSR, BITMASK, TWO_FOUR, BLOCK = range(4)
FORMAT_NAMES = ("unstructured", "unstructured", "2:4", "block")
BLOCK_SIDES = (16, 32, 64, 128)
MOST_EXTENT = 2**31 - 1024
_MOST_EXPANDED = operator("sparse_most_expanded")()

_validate = operator("sparse_validate")
_count_kept = operator("sparse_count_kept")


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def count_true(mask: Tensor) -> int:
    """In parts, because a GPU widens all that it counts to 64 bits."""
    return int(torch.stack([part.count_nonzero() for part in mask.flatten().chunk(8)]).sum())


class Pattern:
    """Not a NamedTuple, whose properties the compiler of torch 2.10 cannot follow.

    Attributes:
        first: The bitmask, or the row offsets.
        columns: The column indices that go with offsets, or for one kernel a bitmask's gaps.
        sources: Each entry's place among the values, or for a bitmask that of each row's first.
            Only derived patterns have them.
        sizes: Its kind, rows, cols, block rows, block cols and slots, and whether its blocks, or
            its 2:4 groups, are stored transposed.
    """

    def __init__(
        self, first: Tensor, columns: Tensor | None, sources: Tensor | None, sizes: tuple[int, ...]
    ) -> None:
        self.first, self.columns, self.sources, self.sizes = first, columns, sources, sizes

    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None, tuple[int, ...]]:
        """The arguments that the library's operators start with."""
        return self.first, self.columns, self.sources, self.sizes

    def __iter__(self) -> Iterator[Any]:
        return iter(self.parts())

    @classmethod
    def of(
        cls,
        kind: int,
        shape: tuple[int, int],
        slots: int,
        first: Tensor,
        columns: Tensor | None = None,
        block: tuple[int, int] = (1, 1),
    ) -> "Pattern":
        return cls(first, columns, None, (kind, *shape, *block, slots, 0))

    @property
    def kind(self) -> int:
        return self.sizes[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes[1], self.sizes[2]

    @property
    def block(self) -> tuple[int, int]:
        return self.sizes[3], self.sizes[4]

    @property
    def slots(self) -> int:
        return self.sizes[5]

    @property
    def values_shape(self) -> tuple[int, ...]:
        kind, rows, cols, block_rows, block_cols, slots, _ = self.sizes
        if kind == TWO_FOUR:
            return rows, 2 * ceil_div(cols, 4)
        if kind == BLOCK:
            return slots // (block_rows * block_cols), block_rows, block_cols
        return (slots,)

    @property
    def too_large_to_expand(self) -> bool:
        """A pattern is stored as CSR only if it keeps less than one entry in 32."""
        return self.kind == CSR and self.shape[0] * self.shape[1] > _MOST_EXPANDED

    def to(self, device: torch.device | str, copy: bool = False) -> "Pattern":
        """A stored pattern on that device, with contiguous arrays."""
        first = self.first.to(device, copy=copy).contiguous()
        columns = None if self.columns is None else self.columns.to(device, copy=copy).contiguous()
        return Pattern(first, columns, None, self.sizes)

    def validate(self, who: str, any_order: bool = False) -> bool:
        """Raises unless it is well formed, and returns whether its columns ascend."""
        try:
            return _validate(*self.to("cpu").parts(), any_order)
        except ValueError as error:
            raise ValueError(f"{who}: {error}") from None

    def count_kept(self) -> int:
        """How many entries it keeps."""
        if self.kind == TWO_FOUR:
            return _count_kept(*self.to("cpu").parts())
        if self.kind != BLOCK:
            return self.slots
        (rows, cols), (height, width) = self.shape, self.block
        row, col = self.coordinates()
        sizes = (rows - row * height).clamp(max=height) * (cols - col * width).clamp(max=width)
        return int(sizes.sum())

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry or block of a pattern with offsets."""
        assert self.columns is not None
        rows = torch.repeat_interleave(self.first.diff(), output_size=len(self.columns))
        return rows, self.columns.long()

    def mask(self) -> Tensor:
        (rows, cols), (height, width) = self.shape, self.block
        if self.columns is None:
            shifts = torch.arange(8, dtype=torch.uint8, device=self.first.device)
            bits = (self.first[..., None] >> shifts).bitwise_and_(1).view(torch.bool)
            return bits.flatten(1)[:, :cols].contiguous()
        grid = self.first.new_zeros(ceil_div(rows, height), ceil_div(cols, width), dtype=torch.bool)
        grid.index_put_(self.coordinates(), grid.new_ones(()))
        return spread_blocks(grid, self.block, self.shape)

    def positions(self) -> Tensor:
        """For each slot, its place in the flattened matrix; for a spare one, the matrix's size."""
        (rows, cols), (height, width) = self.shape, self.block
        device = self.first.device
        if self.kind == BITMASK:
            return torch.nonzero_static(self.mask().flatten(), size=self.slots).flatten()
        if self.kind == TWO_FOUR:
            groups = F.pad(self.mask(), (0, -cols % 4)).unflatten(1, (ceil_div(cols, 4), 4))
            a, b, c, d = groups.unbind(2)
            first = torch.where(a, 0, torch.where(b, 1, torch.where(c, 2, cols)))
            second = torch.where(d, 3, torch.where(c & (a | b), 2, torch.where(a & b, 1, cols)))
            starts = torch.arange(0, cols, 4, device=device)[:, None]
            col = torch.stack([first, second], 2) + starts
            row = torch.arange(rows, device=device)[:, None, None]
        else:
            row, col = (index[:, None, None] for index in self.coordinates())
            row = row * height + torch.arange(height, device=device)[:, None]
            col = col * width + torch.arange(width, device=device)
        return torch.where((row < rows) & (col < cols), row * cols + col, rows * cols).flatten()


def spread_blocks(grid: Tensor, block: tuple[int, int], shape: tuple[int, int]) -> Tensor:
    """From one entry for each block to one for each element."""
    if block == (1, 1):
        return grid
    wide = grid.repeat_interleave(block[1], 1)[:, : shape[1]]
    return wide.repeat_interleave(block[0], 0)[: shape[0]]


def as_mask(who: str, mask: Any, shape: tuple[int | None, int], meaning: str) -> Tensor:
    """A user's mask as a bool tensor. None in `shape` allows any number of rows."""
    if isinstance(mask, np.ndarray):
        mask = torch.from_numpy(mask.copy())
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"{who}: the mask must be a tensor or a NumPy array, not {type(mask).__name__}"
        )
    if mask.dim() != 2 or mask.shape[1] != shape[1] or shape[0] not in (None, mask.shape[0]):
        rows = "tokens" if shape[0] is None else shape[0]
        raise ValueError(
            f"{who}: the mask has shape {tuple(mask.shape)}, "
            f"but must be ({rows}, {shape[1]}), which is {meaning}"
        )
    if mask.is_meta:
        raise ValueError(f"{who}: the mask is on the meta device; pass one with data")
    mask = mask.detach().to_dense()
    if mask.dtype is not torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"{who}: the mask holds more than 0 and 1; pass `mask != 0`")
    return mask.bool()


def from_mask(who: str, mask: Tensor, format: str | None = None) -> Pattern:
    """With no `format`: blocks, then 2:4, if the mask fills most slots, and else unstructured."""
    if format is not None:
        check_choice(who, "format", format, FORMAT_NAMES[1:])
    kept = count_true(mask)
    if format in (None, "block"):
        pattern = _best_blocks(mask, kept, required=format is not None)
        if pattern is not None:
            return pattern
        if format is not None:
            raise ValueError(
                f"{who}: the mask is not made of aligned blocks with sides in {BLOCK_SIDES}; "
                "leave `format` out"
            )
    if format in (None, "2:4"):
        crowded = _crowded_group(mask)
        slots = mask.shape[0] * 2 * ceil_div(mask.shape[1], 4)
        if crowded is None and (format is not None or 2 * kept > slots):
            return Pattern.of(TWO_FOUR, (mask.shape[0], mask.shape[1]), slots, _pack_bits(mask))
        if crowded is not None and format is not None:
            raise ValueError(
                f"{who}: row {crowded[0]} of the mask keeps more than two of the four columns "
                f"from {crowded[1]}, so it is not 2:4; leave `format` out"
            )
    shape = (mask.shape[0], mask.shape[1])
    if _bitmask_is_smaller(shape, kept):
        return Pattern.of(BITMASK, shape, kept, _pack_bits(mask))
    return indexed(mask)


def like(who: str, mask: Tensor, old: Pattern) -> Pattern:
    """The mask in the format and the blocks of `old` if it fits them, and else in its own."""
    if old.kind == BLOCK:
        return _in_blocks(mask, old.block) or from_mask(who, mask)
    fits = old.kind != TWO_FOUR or _crowded_group(mask) is None
    return from_mask(who, mask, FORMAT_NAMES[old.kind] if fits else None)


def indexed(mask: Tensor) -> Pattern:
    """The mask with CSR indices, whatever their size."""
    offsets, columns = _indices(mask)
    return Pattern.of(CSR, (mask.shape[0], mask.shape[1]), len(columns), offsets, columns)


def smallest(pattern: Pattern) -> Pattern:
    """A CSR pattern as the smaller of itself and a bitmask."""
    if not _bitmask_is_smaller(pattern.shape, pattern.slots):
        return pattern
    return Pattern.of(BITMASK, pattern.shape, pattern.slots, _pack_bits(pattern.mask()))


def _bitmask_is_smaller(shape: tuple[int, int], kept: int) -> bool:
    return shape[0] * ceil_div(shape[1], 8) <= 8 * (shape[0] + 1) + 4 * kept


def _pack_bits(mask: Tensor) -> Tensor:
    bits = mask.new_zeros(mask.shape[0], ceil_div(mask.shape[1], 8), dtype=torch.uint8)
    for bit in range(8):
        column = mask[:, bit::8]
        bits[:, : column.shape[1]] |= column.byte() << bit
    return bits


def _indices(mask: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = mask.nonzero(as_tuple=True)
    bounds = torch.arange(len(mask) + 1, device=mask.device)
    return torch.searchsorted(rows.contiguous(), bounds), columns.int().contiguous()


def _crowded_group(mask: Tensor) -> tuple[int, int] | None:
    """The row and the first column of a group of four that keeps more than two."""
    cols = mask.shape[1]
    a, b, c, d = F.pad(mask, (0, -cols % 4)).unflatten(1, (ceil_div(cols, 4), 4)).unbind(2)
    crowded = (a & b & (c | d)) | ((a | b) & c & d)
    if not crowded.any():
        return None
    row = int(crowded.any(1).nonzero()[0])
    return row, 4 * int(crowded[row].nonzero()[0])


def _in_blocks(mask: Tensor, block: tuple[int, int]) -> Pattern | None:
    grid, shape = mask[:: block[0], :: block[1]], (mask.shape[0], mask.shape[1])
    if not torch.equal(spread_blocks(grid, block, shape), mask):
        return None
    offsets, columns = _indices(grid)
    return Pattern.of(BLOCK, shape, len(columns) * block[0] * block[1], offsets, columns, block)


def _best_blocks(mask: Tensor, kept: int, required: bool) -> Pattern | None:
    """The largest blocks of which the mask fills most, or if `required` the smallest."""
    least = BLOCK_SIDES[0]
    finest = _in_blocks(mask, (least, least))
    if finest is None:
        return None
    grid = mask[::least, ::least]
    blocks = [(rows, cols) for rows in BLOCK_SIDES for cols in BLOCK_SIDES]
    for rows, cols in sorted(blocks, key=lambda block: (-block[0] * block[1], max(block))):
        coarse = _in_blocks(grid, (rows // least, cols // least))
        # Wasting more than a quarter on ragged edges would undo the gain of a larger block.
        if coarse is not None and 0 < 4 * coarse.slots * least**2 <= 5 * finest.slots:
            best = _in_blocks(mask, (rows, cols))
            if best is not None and 2 * kept > best.slots:
                return best
    return finest if required else None


def from_indices(
    who: str, shape: Any, row_offsets: Tensor, column_indices: Tensor
) -> tuple[Pattern, Tensor | None]:
    """A validated copy of a user's CSR, and the order that sorts its entries if they need it."""
    rows, cols = checked_shape(who, shape)
    for what, indices in (("row_offsets", row_offsets), ("column_indices", column_indices)):
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
            found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
            raise TypeError(f"{who}: {what} must be a tensor of int32 or int64, not {found}")
        if indices.dim() != 1 or indices.is_meta:
            raise ValueError(f"{who}: {what} must be one-dimensional and hold data")
    if len(row_offsets) != rows + 1:
        raise ValueError(
            f"{who}: there are {len(row_offsets)} row offsets, but {rows} rows need {rows + 1}"
        )
    offsets = row_offsets.to("cpu", torch.int64, copy=True)
    # An index that would wrap around in 32 bits has to stay out of range.
    columns = column_indices.cpu().clamp(-(2**31), 2**31 - 1).int()
    pattern = Pattern.of(CSR, (rows, cols), len(columns), offsets, columns)
    if pattern.validate(who, any_order=True):
        return pattern, None
    row, col = pattern.coordinates()
    order = torch.argsort(row * cols + col)
    pattern.columns = columns[order]
    pattern.validate(who)
    return pattern, order


def checked_shape(who: str, shape: Any) -> tuple[int, int]:
    try:
        rows, cols = (side.__index__() for side in shape)
    except (AttributeError, TypeError, ValueError):
        raise TypeError(f"{who}: the shape must be two integers, not {shape!r}") from None
    if not (0 <= rows <= MOST_EXTENT and 0 <= cols <= MOST_EXTENT):
        raise ValueError(f"{who}: the shape is {shape}; each side must be 0 to {MOST_EXTENT}")
    return rows, cols
