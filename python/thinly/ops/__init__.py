"""The operations under the layers."""

from thinly.ops.csr import Csr, csr_transpose, sddmm, spmm
from thinly.ops.two_four import apply, apply_dense, sparsify, sparsify_like, tile
from thinly.ops.two_four_tensor import TwoFourTensor

__all__ = [
    "Csr",
    "TwoFourTensor",
    "apply",
    "apply_dense",
    "csr_transpose",
    "sddmm",
    "sparsify",
    "sparsify_like",
    "spmm",
    "tile",
]
