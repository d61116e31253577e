"""One problem for a family of kernels: its sizes, dtype, layouts and mask, and how to draw it."""

import dataclasses
import itertools
import json
import random

import torch
from hypothesis import strategies as st

from reference import LAYOUTS, laid_out

MASKS = ["half", "thin", "skewed", "empty rows", "tenth", "full"]
VARIANTS = 720  # A multiple of every family's number of variants.


@dataclasses.dataclass(frozen=True)
class Case:
    """`layouts` are those of the input, the weight and the gradient. `seed` gives the numbers."""

    tokens: int
    out_features: int
    in_features: int
    dtype_name: str = "bfloat16"
    layouts: tuple[str, str, str] = ("contiguous",) * 3
    bias_kind: str = "same dtype"
    mask_kind: str = "half"
    variant: int = 0
    seed: int = 0

    def __post_init__(self):
        object.__setattr__(self, "layouts", tuple(self.layouts))

    def __str__(self):
        return json.dumps(dataclasses.asdict(self))

    @property
    def dtype(self):
        return getattr(torch, self.dtype_name)

    @property
    def shape(self):
        return self.tokens, self.out_features, self.in_features

    def pick(self, *options):
        """One from each list: what only this family has to choose."""
        combinations = list(itertools.product(*options))
        assert VARIANTS % len(combinations) == 0
        return combinations[self.variant % len(combinations)]

    def operands(self, device):
        """The input, the weight and the output's gradient."""
        tokens, rows, cols = self.shape
        return [
            laid_out(torch.randn(shape).to(device, self.dtype), layout)
            for shape, layout in zip(
                [(tokens, cols), (rows, cols), (tokens, rows)], self.layouts, strict=True
            )
        ]

    def bias(self, device):
        if self.bias_kind == "none":
            return None
        dtype = torch.float32 if self.bias_kind == "float32" else self.dtype
        return laid_out(torch.randn(self.out_features).to(device, dtype), self.layouts[1])

    def mask(self, rows, cols):
        chance = {
            "half": 0.5,
            "thin": 0.015,
            "skewed": torch.rand(rows, 1) ** 8 + (torch.arange(rows) == rows // 3)[:, None],
            "empty rows": 0.8 * (torch.rand(rows, 1) < 0.5) * (torch.rand(cols) < 0.7),
            "tenth": 0.1,
            "full": 1,
            "empty": 0,
        }[self.mask_kind]
        mask = torch.rand(rows, cols) < chance
        mask[-1:, -1:] |= self.mask_kind != "empty" and not mask.any()
        return mask


# Kernels change course at the edges of their tiles, and some take only whole words or vectors.
_SIDES = st.one_of(
    st.integers(1, 150),
    st.integers(1, 33),
    st.integers(1, 12).map(lambda words: 64 * words),
    st.integers(1, 60).map(lambda vectors: 8 * vectors),
    st.builds(
        sum,
        st.tuples(
            st.sampled_from([16, 32, 64, 128, 176, 192, 256, 384, 512, 1024]),
            st.sampled_from([-1, 1, -8, 8]),
        ),
    ),
    st.integers(150, 3000),
    st.sampled_from([*range(1, 10), 0]),
)
_TOKENS = st.one_of(_SIDES, st.integers(1, 32), st.sampled_from([1, 2, 0, 3, 4, 8, 16, 17, 32, 33]))


def _within(area, sides):
    """Shortens the longest sides until every operand fits. What is left over from 64 stays."""
    sides = list(sides)
    while max(a * b for a, b in itertools.combinations(sides, 2)) > area:
        longest = sides.index(max(sides))
        sides[longest] -= sides[longest] // 128 * 64
    return sides


@st.composite
def cases(draw, dtype_names, area):
    """`area` is the most elements in an operand, at least 128 squared."""
    sides = _within(area, draw(st.tuples(_TOKENS, _SIDES, _SIDES)))
    seed = draw(st.integers(0, 2**16))
    # Hypothesis favours repeats, which would leave some of the choices below out of a short run.
    even = random.Random(f"{sides} {seed}")
    return Case(
        *sides,
        even.choice(dtype_names),
        draw(st.tuples(*[st.sampled_from(["contiguous", "transposed", *LAYOUTS])] * 3)),
        even.choice(["same dtype", "none", "float32"]),
        even.choice([*MASKS, *MASKS, "thin", "empty"]),
        even.randrange(VARIANTS),
        seed,
    )
