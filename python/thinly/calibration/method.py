"""What the sparsifiers that need calibration data have in common."""

import numbers
from dataclasses import dataclass

import torch
from torch import Tensor

from thinly.sparsifiers import NM, Sparsifier

TWO_OF_FOUR = NM(2, 4)

# The importance of a feature that is always zero, beside the others'. It is not zero, so that of
# such a feature's weights the smallest go first.
DEAD = 1e-12


@dataclass(frozen=True)
class Calibrated(Sparsifier):
    """A rule that sees a statistic of the layer's inputs, added up over all tokens."""

    pattern: float | str

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            self._check_number("pattern", numbers.Real, 0, 1)
        elif self.pattern != "2:4":
            raise ValueError(
                f"{type(self).__name__}: pattern is {self.pattern!r}; "
                "give '2:4', or the share to drop as a number, such as 0.5"
            )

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


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
