"""The operations under the layers."""

from thinly.ops.two_four import apply, apply_dense, tile
from thinly.ops.two_four_tensor import TwoFourTensor

__all__ = ["TwoFourTensor", "apply", "apply_dense", "tile"]
