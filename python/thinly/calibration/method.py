"""What the sparsifiers that need calibration data have in common."""

import numbers
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from thinly.sparsifiers import NM, Sparsifier

# The importance of a feature that is always zero, beside the others'. It is not zero, so that of
# such a feature's weights the smallest go first.
DEAD = 1e-12
_PANELS = 8


@dataclass(frozen=True)
class Calibrated(Sparsifier):
    """A rule that sees a statistic of the layer's inputs, added up over all tokens."""

    pattern: float | str

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            self._check_number("pattern", numbers.Real, 0, 1)
        elif n_of_m(self.pattern) is None:
            raise ValueError(
                f"{type(self).__name__}: pattern is {self.pattern!r}; give 'n:m' to keep n of "
                "every m, such as '2:4', or the share to drop as a number, such as 0.5"
            )

    @property
    def _groups(self) -> NM | None:
        return n_of_m(self.pattern) if isinstance(self.pattern, str) else None

    def _choose(self, weight: Tensor, kept: Tensor | None) -> Tensor:
        name = type(self).__name__
        raise ValueError(
            f"{name} needs the layer's inputs; "
            f"call thinly.prune(model, thinly.{name}({self.pattern!r}), calibration=inputs)"
        )

    def _observe(self, total: Tensor | None, tokens: Tensor) -> Tensor:
        """The statistic, with that of these (tokens, in) inputs added to it."""
        raise NotImplementedError

    def _solve(
        self, weight: Tensor, kept: Tensor | None, statistic: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The mask, and the new weight if it changes. The statistic may be overwritten."""
        raise NotImplementedError


@dataclass(frozen=True)
class SecondOrder(Calibrated):
    """Its statistic is the lower triangle of the Hessian X^T X, and it adjusts the kept weights."""

    def _observe(self, total: Tensor | None, tokens: Tensor) -> Tensor:
        tokens, features = widened(tokens), tokens.shape[1]
        total = tokens.new_zeros(features, features) if total is None else total
        step = max(128, features // _PANELS)
        for start in range(0, features, step):
            end = start + step
            total[start:end, :end].addmm_(tokens[:, start:end].t(), tokens[:, :end])
        return total


def whole_hessian(statistic: Tensor) -> Tensor:
    """Fills in the upper triangle, and scales the diagonal's mean to one, in place."""
    hessian = statistic.tril_().add_(statistic.tril(-1).t())
    diagonal = hessian.diagonal()
    if diagonal.any():
        # In two steps, because the sum may overflow.
        hessian /= diagonal.max()
        hessian /= diagonal.mean()
    return hessian


def n_of_m(text: str) -> NM | None:
    """The rule that a text such as "2:4" names."""
    found = re.fullmatch(r"([1-9][0-9]*):([1-9][0-9]*)", text)
    return NM(int(found[1]), int(found[2])) if found and int(found[1]) <= int(found[2]) else None


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
