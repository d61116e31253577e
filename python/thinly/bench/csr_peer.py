"""A layer on torch's CSR products, at their best."""

import warnings

import torch
from torch import Tensor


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
