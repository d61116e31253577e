"""Refit's rule for one layer: ADMM (Boža, 2024), with a mask that settles gradually.

With inputs scaled to unit norm, it minimises tr((W - W0)^T (H + ridge) (W - W0)) over sparse W. A
dense W and a sparse Z are tied by the multiplier U. Each round takes Z as the masked W + U, adds
W - Z to U, and solves for W = W0 + A (Z - U - W0), where A = penalty (H + ridge + penalty)^-1.

The mask has its final count from the first round. A dropped weight's W + U says how much the error
wants it back, and competes with the kept weights' sizes. That claim counts for more at first, so
that many masks are tried, and for less at the end, so that weights stop changing places.
"""

import itertools
import math
import numbers
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from thinly._precision import narrows
from thinly.calibration.method import DEAD, SecondOrder, whole_hessian
from thinly.sparsifiers import NM, keep_largest, ranks_of

_RIDGE, _PENALTY = 0.08, 0.5
_ROUNDS, _CHOOSING_ROUNDS = 20, 16
_FIRST_CLAIM, _LAST_CLAIM = 1.5, 0.7
# The sizes from which a round's threshold is estimated.
_SAMPLE = 2**15


@dataclass(frozen=True)
class Refit(SecondOrder):
    """Chooses each layer's mask and values together, then trains each block's kept weights.

    Args:
        pattern: The share to drop, or "n:m".
        passes: How often a block trains on all of the calibration data, towards the output that
            it has in the dense model.
    """

    passes: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("passes", numbers.Integral, 0)

    def _solve(
        self, weight: Tensor, kept: Tensor | None, statistic: Tensor
    ) -> tuple[Tensor, Tensor]:
        hessian = whole_hessian(statistic)
        norms = hessian.diagonal().sqrt().clamp_(min=DEAD)[:, None]
        pull = _pull(hessian.div_(norms).div_(norms.t()))
        # A's eigenvalues are at most one, and it acts on a difference, so rounding stays small.
        pull = pull.bfloat16() if narrows(pull) else pull
        # As (in, out), so that the members of a group are whole rows.
        start = (weight.t() * norms).contiguous()
        gone = None if kept is None else ~kept.t().contiguous()
        total = start.clone()  # W + U
        mask = self._mask(total.abs(), gone, exact=False)
        for done in range(1, _ROUNDS + 1):
            if 1 < done <= _CHOOSING_ROUNDS:
                claim = _FIRST_CLAIM + (_LAST_CLAIM - _FIRST_CLAIM) * done / _CHOOSING_ROUNDS
                sizes = total.abs()
                sizes.addcmul_(sizes, ~mask, value=claim - 1)
                mask = self._mask(sizes, gone, exact=done == _CHOOSING_ROUNDS)
            multiplier = total.masked_fill(mask, 0)
            away = total.sub_(multiplier, alpha=2).sub_(start)
            total = multiplier.add_(start).add_(pull @ away.to(pull.dtype))
        return mask.t().contiguous(), total.masked_fill_(~mask, 0).div_(norms).t().to(weight.dtype)

    def _mask(self, sizes: Tensor, gone: Tensor | None, exact: bool) -> Tensor:
        """Keeps the largest. A share is only met roughly unless `exact`, which is slower."""
        if gone is not None:
            sizes.masked_fill_(gone, -1)
        if groups := self._groups:
            mask = _best_of_groups(sizes, groups)
        elif exact:
            kept = None if gone is None else ~gone
            mask = keep_largest(ranks_of(sizes, kept), float(self.pattern))
        else:
            mask = sizes >= _quantile(sizes, float(self.pattern))
        return mask if gone is None else mask.masked_fill_(gone, False)


def _pull(hessian: Tensor) -> Tensor:
    """A. The Hessian is overwritten."""
    hessian.diagonal().add_(_RIDGE + _PENALTY)
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        raise ValueError("the products of its inputs cannot be factorised; use Wanda for it")
    return torch.cholesky_inverse(lower).mul_(_PENALTY)


def _best_of_groups(sizes: Tensor, rule: NM) -> Tensor:
    """The `n` largest of every `m` rows in each column. Counting is far faster than sorting."""
    rows = len(sizes)
    if rows % rule.m:
        sizes = F.pad(sizes, (0, 0, 0, -rows % rule.m), value=-2)
    groups = sizes.unflatten(0, (-1, rule.m))
    ahead = torch.zeros_like(groups, dtype=torch.uint8 if rule.m < 256 else torch.int32)
    for place in range(rule.m):
        rival = groups[:, place, None]
        ahead[:, :place] += rival > groups[:, :place]
        ahead[:, place + 1 :] += rival >= groups[:, place + 1 :]
    return (ahead < rule.n).flatten(0, 1)[:rows]


def _quantile(sizes: Tensor, share: float) -> Tensor:
    """An estimate, from a sample that meets every row and column alike."""
    count = sizes.numel()
    step = next(s for s in itertools.count(count // _SAMPLE + 1) if math.gcd(s, count) == 1)
    sample = sizes.flatten()[::step].sort().values
    return sample[min(int(share * len(sample)), len(sample) - 1)]
