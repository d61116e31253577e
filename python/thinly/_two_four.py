"""The library's 2:4 operators as Python sees them: their plans and the shapes of their results."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinly import _library
from thinly._library import device_index, operator

tile = operator("two_four_tile", lambda x, _: (*_empty_both_ways(x), empty_bitmask(x)))
choose = operator("two_four_choose", lambda x, _: empty_bitmask(x))
apply = operator("two_four_apply", lambda x, _: _empty_both_ways(x))
apply_dense = operator("two_four_apply_dense", lambda x, _: x.new_empty(x.shape))
add_pruned = operator("two_four_add_pruned", lambda *_: None)
unpack = operator("two_four_unpack", lambda values, _, rows, cols: values.new_empty(rows, cols))
_plans = operator("two_four_plans")

# Single steps of the recipes, for tests and benchmarks.
sample = operator("two_four_sample")
fp8_quantise = operator("fp8_quantise")
fp8_linear = operator("fp8_linear")

# The numbers by which operators take these settings.
ALGORITHMS, ACTIVATIONS, OPERANDS = (
    {name: number for number, name in enumerate(names.split())}
    for names in operator("two_four_names")()
)
# The rule for each token, whose mask is 2:4 along rows only.
ROWS = ALGORITHMS.pop("rows")

_RECORD_SIDE = 64
_RECORD_VALUES = 2048
_RECORD_METADATA_BYTES = 512
_FP8_RECORD_BYTES = 5120
_SCALE_BYTES = 16


class Plans(NamedTuple):
    chosen: str
    reason: str | None  # Why the chosen plan expands.
    sparse: list[str]  # `linear` takes an index into this.

    @property
    def kernel(self) -> str:
        """The chosen plan without its setting, which changes with the tokens."""
        return self.chosen.split()[0]


def plans(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int, int] = (0, 0, 0),
    column_major: bool = False,
    fp8: bool = False,
    fused: bool = False,
    groups: int = 0,
) -> Plans:
    """How a product at a `shape` of (tokens, out, in) would run. `out` counts all `groups`."""
    # A tracer would intercept the call, and can record no strings.
    with torch._C._DisableTorchDispatch():
        found = _plans(device_index(device), dtype, *shape, column_major, fp8, fused, groups)
    return Plans(found[0], found[1] or None, found[2].splitlines())


# Cached, because layers ask on every call.
@functools.lru_cache(1024)
def _obstacle(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    cols: int,
    fp8: bool,
    fused: bool,
    changes: int,
) -> str | None:
    return plans(device, dtype, (1, rows, cols), fp8=fp8, fused=fused).reason


def fp8_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why products of this dtype cannot run in FP8."""
    return _obstacle(device, dtype, 128, 128, True, False, _library.backend_changes)


def fusion_obstacle(
    device: torch.device, dtype: torch.dtype, rows: int, cols: int, fp8: bool = False
) -> str | None:
    """Why there is no fused kernel for a weight."""
    return _obstacle(device, dtype, rows, cols, fp8, True, _library.backend_changes)


# What torch.compiler.assume_constant_result does, without the seconds of importing the compiler.
fp8_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]
fusion_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _records(size: int, side: int = _RECORD_SIDE) -> int:
    return (size + side - 1) // side


def values_bytes(rows: int, cols: int, dtype: torch.dtype) -> int:
    return _records(rows) * _records(cols) * _RECORD_VALUES * dtype.itemsize


def packed_bytes(rows: int, cols: int, dtype: torch.dtype, fp8: bool = False) -> int:
    if fp8:
        return _records(rows) * _records(cols, 128) * _FP8_RECORD_BYTES + _SCALE_BYTES
    record = _RECORD_VALUES * dtype.itemsize + _RECORD_METADATA_BYTES
    return _records(rows) * _records(cols) * record


def fp8_bytes(rows: int, cols: int) -> int:
    """Of a dense matrix."""
    return rows * _records(cols, 128) * 128 + _SCALE_BYTES


def bitmask_shape(rows: int, cols: int) -> tuple[int, int, int]:
    return (rows + 7) // 8, (cols + 7) // 8, 8


def empty_bitmask(x: Tensor) -> Tensor:
    return x.new_empty(bitmask_shape(*x.shape), dtype=torch.uint8)


def empty_packed(x: Tensor) -> tuple[Tensor, Tensor]:
    records = _records(x.shape[1]), _records(x.shape[0])
    metadata = x.new_empty(*records, _RECORD_METADATA_BYTES, dtype=torch.uint8)
    return x.new_empty(*records, _RECORD_VALUES), metadata


def _empty_both_ways(x: Tensor) -> tuple[Tensor, ...]:
    return *empty_packed(x), *empty_packed(x.t())


def empty_like(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Column-major if the matrix is, and else row-major."""
    rows, cols = matrix.shape
    if matrix.stride(0) == 1 and matrix.stride(1) > 1 and matrix.numel() > 0:
        return matrix.new_empty(cols, rows, dtype=dtype).t()
    return matrix.new_empty(rows, cols, dtype=dtype)


def _product_shape(x: Tensor, *inputs: Any) -> Tensor:
    *_, out_features, _, transpose_result, _ = inputs
    tokens = x.shape[0]
    return x.new_empty((out_features, tokens) if transpose_result else (tokens, out_features))


linear = operator("two_four_linear", _product_shape)
