"""A layer on torch's CSR products, at their best, and the pruned networks of the DLMC."""

import gzip
import warnings
import zlib
from pathlib import Path

import torch
from torch import Tensor

from thinly import ops


class TorchCsr:
    """It has 32-bit indices and a transposed pattern built once, and leaves results transposed.

    Which layout of the dense operands MKL takes fastest depends on the problem: try `copies` both
    ways.
    """

    def __init__(self, weight: Tensor, bias: Tensor, copies: bool) -> None:
        self.bias, self.copies = bias.detach()[:, None], copies
        self.weight = torch_csr(weight.detach())
        places = torch.zeros_like(weight, dtype=torch.float64)
        places[weight != 0] = torch.arange(1, len(self.weight.values()) + 1, dtype=torch.float64)
        self.order = torch_csr(places.t()).values().long() - 1
        self.transposed = torch_csr(weight.detach().t())

    def forward(self, x: Tensor) -> Tensor:
        return self._product(self.weight, x).add_(self.bias).t()

    def both_ways(self, x: Tensor, grad: Tensor) -> list[Tensor]:
        """The output, and the gradients of the input, the values and the bias."""
        y = self.forward(x)
        torch.index_select(self.weight.values(), 0, self.order, out=self.transposed.values())
        left, right = grad.t().contiguous(), x.t().contiguous().t()
        of_x = self._product(self.transposed, left.t() if self.copies else grad).t()
        of_values = torch.sparse.sampled_addmm(self.weight, left, right, beta=0).values()
        return [y, of_x, of_values, grad.sum(0)]

    def _product(self, matrix: Tensor, x: Tensor) -> Tensor:
        if len(x) == 1 and not self.copies:
            return torch.mv(matrix, x[0])[:, None]
        return matrix @ (x.t().contiguous() if self.copies else x.t())


def torch_csr(dense: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
        wide = dense.contiguous().to_sparse_csr()
        offsets, columns = wide.crow_indices().int(), wide.col_indices().int()
        return torch.sparse_csr_tensor(
            offsets, columns, wide.values(), wide.shape, check_invariants=True
        )


def read_dlmc(folder: Path) -> list[tuple[str, ops.Csr]]:
    """The name and the pattern of each file under the folder."""
    files = sorted([*folder.rglob("*.smtx"), *folder.rglob("*.smtx.gz")])
    if not files:
        raise ValueError(f"--data is {folder}; name a folder of DLMC files, *.smtx or *.smtx.gz")
    return [(path.name.partition(".smtx")[0], _read_pattern(path)) for path in files]


def _read_pattern(path: Path) -> ops.Csr:
    """The file is text: `rows, cols, kept`, then the CSR offsets, then the columns."""
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        rows, cols, kept, *rest = map(int, content.replace(b",", b" ").split())
        indices = torch.tensor(rest, dtype=torch.int64)
        return ops.Csr((rows, cols), indices[: rows + 1], indices[rows + 1 :], torch.ones(kept))
    except (EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is not a DLMC file: {error}") from None
