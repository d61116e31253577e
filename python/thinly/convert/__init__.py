"""The calls that change or describe a whole model."""

from thinly.convert.changing import changing, making_trainable_tensors
from thinly.convert.coverage import is_layer
from thinly.convert.densify import densify
from thinly.convert.fusion import fusion_states, running_fusions, update_fusions
from thinly.convert.obstacles import obstacles
from thinly.convert.prune import prune
from thinly.convert.quantize import quantize
from thinly.convert.reporting import report
from thinly.convert.saves import (
    FORMAT_VERSION,
    LAYER_TYPES,
    NO_WEIGHTS,
    QUANT_METHOD,
    UNMASKED,
    WEIGHTS_ALIAS,
    allow_plain_loading,
    is_stand_in,
    is_transformers_model,
    layer_records,
)
from thinly.convert.selection import Selector, body_layers, check_model, mlp_layers
from thinly.convert.sparsify import sparsify

__all__ = [
    "FORMAT_VERSION",
    "LAYER_TYPES",
    "NO_WEIGHTS",
    "QUANT_METHOD",
    "UNMASKED",
    "WEIGHTS_ALIAS",
    "Selector",
    "allow_plain_loading",
    "body_layers",
    "changing",
    "check_model",
    "densify",
    "fusion_states",
    "is_layer",
    "is_stand_in",
    "is_transformers_model",
    "layer_records",
    "making_trainable_tensors",
    "mlp_layers",
    "obstacles",
    "prune",
    "quantize",
    "report",
    "running_fusions",
    "sparsify",
    "update_fusions",
]
