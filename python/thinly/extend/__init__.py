"""Programmable sparsity: your own formats, sparsifiers and operators, on an unedited model."""

from thinly.extend import _built_in, _interception
from thinly.extend.builder import SparsityBuilder
from thinly.extend.conversion import apply_sparsifier
from thinly.extend.failure import DispatchError, set_dispatch_failure
from thinly.extend.formats import CsrTensor, DenseTensor, MaskedSparseTensor, PrunedTensor
from thinly.extend.registry import (
    register_bwd_op_impl,
    register_fwd_op_impl,
    register_sparsifier_implementation,
)
from thinly.extend.sparsifiers import (
    KeepAll,
    RandomFractionSparsifier,
    SameFormatSparsifier,
    ScalarFractionSparsifier,
)
from thinly.extend.wrapper import SparseParameterWrapper, SparseTensorWrapper

_interception.install()
_built_in.register()

__all__ = [
    "CsrTensor",
    "DenseTensor",
    "DispatchError",
    "KeepAll",
    "MaskedSparseTensor",
    "PrunedTensor",
    "RandomFractionSparsifier",
    "SameFormatSparsifier",
    "ScalarFractionSparsifier",
    "SparseParameterWrapper",
    "SparseTensorWrapper",
    "SparsityBuilder",
    "apply_sparsifier",
    "register_bwd_op_impl",
    "register_fwd_op_impl",
    "register_sparsifier_implementation",
    "set_dispatch_failure",
]
