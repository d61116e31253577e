"""What layers compute, as functions with gradients."""

from thinly.functional._operation import Operation, bare_apply
from thinly.functional._plain_layer import plain_layer
from thinly.functional._semi_sparse import ACTIVATIONS, semi_sparse, straight_through, two_of_four
from thinly.functional.fixed import LINEAR, add_bias, expand, gather, plans, sampled
from thinly.functional.fixed import linear as fixed_linear
from thinly.functional.grouped import Stack, Trained, experts, grouped_linear
from thinly.functional.routing import Gate, Routing, combine, dispatch, gated, route

__all__ = [
    "ACTIVATIONS",
    "LINEAR",
    "Gate",
    "Operation",
    "Routing",
    "Stack",
    "Trained",
    "add_bias",
    "bare_apply",
    "combine",
    "dispatch",
    "expand",
    "experts",
    "fixed_linear",
    "gated",
    "gather",
    "grouped_linear",
    "plain_layer",
    "plans",
    "route",
    "sampled",
    "semi_sparse",
    "straight_through",
    "two_of_four",
]
