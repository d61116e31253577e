"""Checking a product against fp64 before it may be chosen."""

import torch
from torch import Tensor


def check(way: str, problem: str, actual: Tensor, exact: Tensor, size: Tensor) -> None:
    """Element by element, where `size` bounds the sum of the terms' magnitudes."""
    number = torch.finfo(actual.dtype)
    # On a GPU, torch's dense product may keep its partial sums in 16 bits or use TF32.
    sums = max(number.eps, 2**-10) if way == "expand" and actual.is_cuda else 1e-5
    allowed = number.eps * (exact.abs() + number.tiny) + sums * size
    if not ((actual.double() - exact).abs() <= allowed).all():
        raise RuntimeError(
            f"tune: the {way} product on {problem} in {actual.dtype} gave wrong numbers; "
            "please report this"
        )
