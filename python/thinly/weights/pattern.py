"""What every format of a fixed pattern has. docs/file-format.md gives the layouts."""

import math
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from thinly._library import operator

Self = TypeVar("Self", bound="Pattern")

# The rows and the columns, those of a block, and whether values lie in 2:4 groups.
Layout = tuple[int, int, int, int, int]

BUFFER_DTYPES = {
    "pattern_shape": torch.int64,
    "bitmask": torch.uint8,
    "row_offsets": torch.int64,
    "column_indices": torch.int32,
}
MOST_EXTENT = 2**31 - 1024

_inspect = operator("sparse_inspect")


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Pattern:
    """Which entries of a matrix are kept, and where their values lie.

    Attributes:
        first: The bitmask, or the row offsets.
        columns: The column indices that go with offsets.
        shape: The matrix's.
        slots: How many values it has, spare ones included.
        block: The shape of what one index stands for.
    """

    format: ClassVar[str]
    # The buffer that holds `first`.
    first_name: ClassVar[str]
    grouped: ClassVar[bool] = False

    def __init__(
        self,
        first: Tensor,
        columns: Tensor | None,
        shape: tuple[int, int],
        slots: int,
        block: tuple[int, int] = (1, 1),
    ) -> None:
        self.first, self.columns = first, columns
        self.shape, self.slots, self.block = shape, slots, block

    @property
    def layout(self) -> Layout:
        return *self.shape, *self.block, int(self.grouped)

    @property
    def device(self) -> torch.device:
        return self.first.device

    @property
    def values_shape(self) -> tuple[int, ...]:
        return (self.slots,)

    @property
    def too_large_to_expand(self) -> bool:
        return False

    def mask(self) -> Tensor:
        raise NotImplementedError

    def positions(self) -> Tensor:
        """For each slot, its place in the flattened matrix; for a spare one, the matrix's size."""
        raise NotImplementedError

    def with_mask(self, mask: Tensor) -> "Pattern | None":
        """Another mask in this format and with these blocks, if it fits them."""
        raise NotImplementedError

    def count_kept(self) -> int:
        """How many entries it keeps."""
        return self.slots

    def buffers(self) -> dict[str, Tensor]:
        """As a layer and a checkpoint hold it."""
        sides = torch.tensor([*self.shape, *self.block], device=self.device)
        columns = {} if self.columns is None else {"column_indices": self.columns}
        return {"pattern_shape": sides, self.first_name: self.first, **columns}

    def to(self: Self, device: torch.device | str, copy: bool = False) -> Self:
        """On that device, with contiguous arrays."""
        first = self.first.to(device, copy=copy).contiguous()
        columns = None if self.columns is None else self.columns.to(device, copy=copy).contiguous()
        return type(self)(first, columns, self.shape, self.slots, self.block)

    def fits(self, other: "Pattern") -> bool:
        """Whether the two differ in nothing but the contents of their arrays."""
        alike = type(self) is type(other) and self.device == other.device
        return alike and (self.layout, self.slots) == (other.layout, other.slots)

    def equals(self, other: "Pattern") -> bool:
        if not self.fits(other) or self.first.is_meta:
            return False
        pairs = (self.first, other.first), (self.columns, other.columns)
        return all(a is None or b is None or _equal(a, b) for a, b in pairs)

    def inspect(self, who: str, any_order: bool = False) -> tuple[bool, int, int]:
        """Raises unless it is well formed.

        Returns:
            Whether its columns ascend, how many entries or blocks it keeps, and a bit for each
            trait of which a kernel can take advantage.
        """
        host = self.to("cpu")
        try:
            return _inspect(host.first, host.columns, [*self.layout, self.slots], any_order)
        except ValueError as error:
            raise ValueError(f"{who}: {error}") from None

    def validate(self, who: str) -> None:
        self.inspect(who)

    def expand(self, values: Tensor) -> Tensor:
        """The dense matrix, through torch's own operations, which torch.func can follow."""
        # Spare slots all land on one element past the end.
        flat = values.new_zeros(math.prod(self.shape) + 1)
        return flat.index_put((self.positions(),), values.flatten())[:-1].view(self.shape)

    def gather(self, dense: Tensor) -> Tensor:
        """A dense matrix's kept entries, likewise."""
        positions, size = self.positions(), math.prod(self.shape)
        kept = dense.flatten()[positions.clamp(max=size - 1)]
        return kept.masked_fill(positions == size, 0).view(self.values_shape)

    def shard(self, dim: int, start: int, stop: int) -> "Pattern":
        """Some rows or columns, in the same format."""
        unit, extent = 4 if self.grouped and dim == 1 else self.block[dim], self.shape[dim]
        part = None
        if start % unit == 0 and (stop % unit == 0 or stop == extent):
            part = self.with_mask(self.mask().narrow(dim, start, stop - start))
        if part is None:
            raise ValueError(
                f"{('rows', 'columns')[dim]} {start} to {stop} of a {self.shape} {self.format} "
                f"pattern cut through its groups of {unit}; use shards that are multiples of that"
            )
        return part

    def _flattened(self, row: Tensor, col: Tensor) -> Tensor:
        """The `positions` of slots with these coordinates, which may lie past an edge."""
        rows, cols = self.shape
        return torch.where((row < rows) & (col < cols), row * cols + col, rows * cols).flatten()


def _equal(a: Tensor, b: Tensor) -> bool:
    """torch compares element by element, so eight bytes at a time is that much faster."""
    if all(t.is_contiguous() and t.nbytes and (t.nbytes | t.data_ptr()) % 8 == 0 for t in (a, b)):
        a, b = (t.flatten().view(torch.int64) for t in (a, b))
    return torch.equal(a, b)


def checked_shape(who: str, shape: Any) -> tuple[int, int]:
    try:
        rows, cols = (side.__index__() for side in shape)
    except (AttributeError, TypeError, ValueError):
        raise TypeError(f"{who}: the shape must be two integers, not {shape!r}") from None
    if not (0 <= rows <= MOST_EXTENT and 0 <= cols <= MOST_EXTENT):
        raise ValueError(f"{who}: the shape is {shape}; each side must be 0 to {MOST_EXTENT}")
    return rows, cols
