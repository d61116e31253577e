"""The functions of the `torch_sputnik` extension, over `thinly.ops`.

`row_indices` is an order in which to take the rows. It never changes a result, and is not used.
"""

import torch
from torch import Tensor

from thinly import ops
from thinly._checks import check_tensor

__all__ = ["csr_transpose", "left_spmm", "sddmm", "spmm"]


def spmm(
    m: int,
    k: int,
    values: Tensor,
    row_indices: Tensor,
    row_offsets: Tensor,
    column_indices: Tensor,
    dense: Tensor,
) -> Tensor:
    """(m, k) sparse times (k, n), or values (batch, nnz) on one pattern times (batch, k, n)."""
    if not _is_batched("spmm", ("values", values, 1), ("dense", dense, 2)):
        return ops.spmm(ops.Csr((m, k), row_offsets, column_indices, values), dense)
    a = ops.Csr((m, k), row_offsets, column_indices, values.new_empty(values.shape[1]))
    results = [ops.spmm(a.with_values(v), d) for v, d in zip(values, dense, strict=True)]
    return torch.stack(results) if results else dense.new_empty(0, m, dense.shape[2])


def left_spmm(
    m: int,
    k: int,
    values: Tensor,
    row_indices: Tensor,
    row_offsets: Tensor,
    column_indices: Tensor,
    dense: Tensor,
) -> Tensor:
    """One (m, k) sparse matrix times each of (batch, k, n). A plain (k, n) is a batch of one."""
    batch = dense if _is_batched("left_spmm", ("dense", dense, 2)) else dense[None]
    a = ops.Csr((m, k), row_offsets, column_indices, values)
    product = ops.spmm(a, batch.transpose(0, 1).flatten(1))
    return product.view(m, batch.shape[0], batch.shape[2]).transpose(0, 1).contiguous()


def sddmm(
    m: int,
    n: int,
    row_indices: Tensor,
    row_offsets: Tensor,
    column_indices: Tensor,
    lhs: Tensor,
    rhs: Tensor,
) -> Tensor:
    """(m, t) times (n, t) transposed, at the kept positions. A batch of one gives (nnz,) too."""
    batched = _is_batched("sddmm", ("lhs", lhs, 2), ("rhs", rhs, 2))
    check_tensor("sddmm", "column_indices", column_indices)
    kept = column_indices.numel()
    pattern = ops.Csr((m, n), row_offsets, column_indices, lhs.new_empty(kept))
    if not batched:
        return ops.sddmm(pattern, lhs, rhs)
    results = [ops.sddmm(pattern, left, right) for left, right in zip(lhs, rhs, strict=True)]
    return torch.stack(results).squeeze(0) if results else lhs.new_empty(0, kept)


def csr_transpose(
    m: int, n: int, values: Tensor, row_offsets: Tensor, column_indices: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The values, row offsets and column indices of the transpose of an (m, n) matrix."""
    result = ops.csr_transpose(ops.Csr((m, n), row_offsets, column_indices, values))
    return result.values, result.row_offsets, result.column_indices


def _is_batched(who: str, *operands: tuple[str, Tensor, int]) -> bool:
    """Each operand comes with its name, and its number of dimensions without a batch."""
    for name, tensor, _ in operands:
        check_tensor(who, name, tensor)
    if all(tensor.dim() == dims for _, tensor, dims in operands):
        return False
    if all(t.dim() == dims + 1 and len(t) == len(operands[0][1]) for _, t, dims in operands):
        return True
    found = " and ".join(f"{name} has shape {tuple(t.shape)}" for name, t, _ in operands)
    wanted = " and ".join(str(dims) for *_, dims in operands)
    raise ValueError(
        f"{who}: {found}; expected {wanted} dimensions, or one more for the same batch"
    )
