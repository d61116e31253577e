"""SparseGPT (Frantar and Alistarh, 2023): pruning that corrects the weights which remain.

Let H be X^T X for the inputs X, and U the upper Cholesky factor of its inverse. Columns are fixed
from left to right. Dropping a weight w of column j adds (w / U[j, j])^2 to the squared error of the
output, if the rest of its row moves by -w / U[j, j] * U[j, j + 1:].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinly.calibration.method import DEAD, SecondOrder, whole_hessian
from thinly.sparsifiers import keep_count, keep_largest, ranks_of

# Columns whose mask is chosen together, and whose corrections reach the rest in one product.
_SPAN = 128
# Added to H's diagonal, as shares of its mean. The later ones are for when rounding has left H
# indefinite.
_DAMPINGS = (0.01, 0.1, 1.0, 10.0)


@dataclass(frozen=True)
class SparseGPT(SecondOrder):
    """Drops the weights whose loss the others can best make up for, and adjusts those others.

    `pattern` is the share to drop, or "n:m".
    """

    def _solve(
        self, weight: Tensor, kept: Tensor | None, statistic: Tensor
    ) -> tuple[Tensor, Tensor]:
        dead, groups = statistic.diagonal() == 0, self._groups
        factor = _inverse_factor(whole_hessian(statistic))
        importance = torch.where(dead, DEAD, 1.0) / factor.diagonal()
        # Each column is contiguous, because the sweep goes by columns.
        w = factor.new_empty(weight.shape[::-1]).copy_(weight.t()).t()
        mask = torch.empty_like(w, dtype=torch.bool)
        if not isinstance(self.pattern, str):
            # A first guess. Only its count in each span is binding.
            mask.copy_(keep_largest(ranks_of(w * importance, kept), self.pattern))

        def choose(columns: slice) -> None:
            scores = w[:, columns] * importance[columns]
            left = None if kept is None else kept[:, columns]
            if groups:
                chosen = groups._choose(scores, left)
            else:
                chosen = keep_count(ranks_of(scores, left), int(mask[:, columns].count_nonzero()))
            mask[:, columns] = chosen if left is None else chosen & left

        group = groups.m if groups else _SPAN
        span = group * max(1, _SPAN // group)
        for start in range(0, w.shape[1], span):
            end = min(start + span, w.shape[1])
            errors = w.new_empty(end - start, len(w))
            for column, error in enumerate(errors, start):
                if column % group == 0:
                    choose(slice(column, column + group))
                torch.div(w[:, column], factor[column, column], out=error)
                error.masked_fill_(mask[:, column], 0)
                w.t()[column + 1 : end].addr_(factor[column, column + 1 : end], error, alpha=-1)
            w.t()[end:].addmm_(factor[start:end, end:].t(), errors, alpha=-1)
        return mask.contiguous(), w.masked_fill_(~mask, 0).to(weight.dtype)


def _inverse_factor(hessian: Tensor) -> Tensor:
    """U, for H damped. H = R R^T with R upper gives U = R^-1 without inverting H."""
    diagonal = hessian.diagonal()
    for damping in _DAMPINGS:
        diagonal += damping
        lower, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
        if not failed:
            identity = hessian.zero_().fill_diagonal_(1)
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise ValueError("the products of its inputs cannot be factorised; use Wanda for it")
