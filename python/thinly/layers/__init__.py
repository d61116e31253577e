"""The sparse layers."""

from thinly.layers._alignment import align_parameters
from thinly.layers._classes import own_class, set_own_class
from thinly.layers._packed import stand_in
from thinly.layers._patterned import Patterned
from thinly.layers._shown_weight import weight_readers
from thinly.layers.base import (
    Layer,
    SharedWeights,
    conv1d_class,
    is_conv1d,
    is_linear,
    own_parameters,
    parameter_bytes,
    tied_parameters,
)
from thinly.layers.expert_modules import (
    ConvertedExperts,
    bias_of,
    expert_keys,
    expert_layer,
    expert_places,
    experts_stand_in,
    gate_of,
    multiply_experts,
    named_layers,
    operand_of,
    put_experts,
    why_not_experts,
)
from thinly.layers.expert_views import ExpertMatrix, SemiSparseExperts
from thinly.layers.experts import (
    PackedExperts,
    QuantizedSparseExperts,
    SparseExperts,
    make_quantized_experts,
    sparse_experts,
)
from thinly.layers.fused_mlp import Fused, Fusion, find_fusions, set_fusions
from thinly.layers.masked import SparseInputLinear, SparseOutputLinear
from thinly.layers.quantized import QuantizedSparseLinear, make_quantized, quantized_values
from thinly.layers.semi_sparse import SemiSparseLinear, SemiSparseWeight, make_semi_sparse
from thinly.layers.semi_sparse_activation import SemiSparseActivationLinear
from thinly.layers.sparse_linear import (
    SparseLinear,
    carrier_to,
    is_pruned_by_torch,
    make_sparse,
    weight_and_mask,
)

__all__ = [
    "ConvertedExperts",
    "ExpertMatrix",
    "Fused",
    "Fusion",
    "Layer",
    "PackedExperts",
    "Patterned",
    "QuantizedSparseExperts",
    "QuantizedSparseLinear",
    "SemiSparseActivationLinear",
    "SemiSparseExperts",
    "SemiSparseLinear",
    "SemiSparseWeight",
    "SharedWeights",
    "SparseExperts",
    "SparseInputLinear",
    "SparseLinear",
    "SparseOutputLinear",
    "align_parameters",
    "bias_of",
    "carrier_to",
    "conv1d_class",
    "expert_keys",
    "expert_layer",
    "expert_places",
    "experts_stand_in",
    "find_fusions",
    "gate_of",
    "is_conv1d",
    "is_linear",
    "is_pruned_by_torch",
    "make_quantized",
    "make_quantized_experts",
    "make_semi_sparse",
    "make_sparse",
    "multiply_experts",
    "named_layers",
    "operand_of",
    "own_class",
    "own_parameters",
    "parameter_bytes",
    "put_experts",
    "quantized_values",
    "set_fusions",
    "set_own_class",
    "sparse_experts",
    "stand_in",
    "tied_parameters",
    "weight_and_mask",
    "weight_readers",
    "why_not_experts",
]
