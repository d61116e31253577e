"""Sparse linear layers that are faster than dense, for training and inference."""

from thinly import ops
from thinly.convert.densify import densify
from thinly.convert.reporting import report
from thinly.convert.selection import mlp_layers
from thinly.convert.sparsify import sparsify
from thinly.decay import masked_decay
from thinly.layers.semi_sparse import SemiSparseLinear
from thinly.layers.semi_sparse_activation import SemiSparseActivationLinear
from thinly.recipe import Recipe
from thinly.records import LayerReport, Report

__version__ = "0.1.0"

__all__ = [
    "LayerReport",
    "Recipe",
    "Report",
    "SemiSparseActivationLinear",
    "SemiSparseLinear",
    "densify",
    "masked_decay",
    "mlp_layers",
    "ops",
    "report",
    "sparsify",
]
