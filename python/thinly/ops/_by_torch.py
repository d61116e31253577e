"""Fixed patterns through torch's own operations: on a GPU, and under torch.func.

Nothing here is cached, and only the products of matrices too large to be dense wait for the device.
"""

import warnings

import torch
from torch import Tensor

from thinly.ops._pattern import CSR, Pattern

_MOST_DENSE = 2**28


def too_large_to_expand(pattern: Pattern) -> bool:
    """A pattern is stored as CSR only if it keeps less than one entry in 32."""
    return pattern.kind == CSR and pattern.shape[0] * pattern.shape[1] > _MOST_DENSE


def expand(pattern: Pattern, values: Tensor) -> Tensor:
    rows, cols = pattern.shape
    # Spare slots all land on one element past the end.
    flat = values.new_zeros(rows * cols + 1).index_put((pattern.positions(),), values.flatten())
    return flat[:-1].view(rows, cols)


def gather(pattern: Pattern, dense: Tensor) -> Tensor:
    positions, size = pattern.positions(), pattern.shape[0] * pattern.shape[1]
    kept = dense.flatten()[positions.clamp(max=size - 1)]
    return kept.masked_fill(positions == size, 0).view(pattern.values_shape)


def _as_sparse(pattern: Pattern, values: Tensor) -> Tensor:
    assert pattern.columns is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            pattern.first, pattern.columns.long(), values, pattern.shape, check_invariants=False
        )


def sparse_linear(pattern: Pattern, values: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """The transpose of the result, for a matrix x and a CSR pattern, in fp32 or better."""
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        matrix = _as_sparse(pattern, values.detach().to(wide))
        matrix = matrix.t().to_sparse_csr() if transposed else matrix
        return matrix @ x.detach().t().to(wide).contiguous()


def sparse_sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The values of left^T right on a CSR pattern."""
    if len(left) == 0:
        return left.new_zeros(pattern.slots)
    wide = torch.promote_types(left.dtype, torch.float32)
    zeros = _as_sparse(pattern, left.new_zeros(pattern.slots, dtype=wide))
    with torch.autocast(left.device.type, enabled=False):
        lhs, rhs = left.detach().t().to(wide).contiguous(), right.detach().to(wide).contiguous()
        return (
            torch.sparse.sampled_addmm(zeros, lhs, rhs, beta=0).values().to(left.dtype, copy=True)
        )
