"""Converting a model for training with a fresh 2:4 mask at every step."""

from torch import nn

from thinly import guards
from thinly._two_four import plans
from thinly.convert.changing import changing, making_trainable_tensors
from thinly.convert.fusion import update_fusions
from thinly.convert.obstacles import obstacles
from thinly.convert.reporting import describe
from thinly.convert.selection import Selector, check_model, select
from thinly.layers import (
    ExpertMatrix,
    Layer,
    SemiSparseWeight,
    align_parameters,
    make_semi_sparse,
    put_experts,
)
from thinly.recipe import Recipe, resolve_recipe
from thinly.records import Report


@making_trainable_tensors()
def sparsify(
    model: nn.Module,
    recipe: Recipe | None = None,
    *,
    include: Selector | None = None,
    exclude: Selector | None = None,
    fuse: bool = False,
) -> Report:
    """Turns linear layers into `SemiSparseLinear`, in place, and makes experts train likewise.

    Modules and Parameters keep their identity, so hooks, an existing optimizer and dense
    checkpoints still work. A layer that is already converted takes the recipe.

    Args:
        model: The model to change. If the call fails, it is left as it was.
        recipe: How the layers train.
        include: Glob patterns over qualified names, or a predicate of (name, module) such as
            `thinly.mlp_layers`. By default, every linear layer. Tied weights, and a transformers
            model's head and routers, need a pattern that ends in their own name.
        exclude: The layers to leave out, in the same form.
        fuse: Whether to run the activation of each recognised MLP inside its products.
            `operand="activations"` implies it.
    """
    check_model("sparsify", model, for_one_layer="thinly.SemiSparseLinear.from_dense(layer)")
    recipe = resolve_recipe("sparsify", recipe)
    layers, protected, others = select("sparsify", model, include, exclude)
    dense = {name: layer for name, layer in layers.items() if not isinstance(layer, Layer)}
    reasons = {name: protected[name] for name in protected.keys() & dense.keys()}
    reasons |= obstacles(model, dense)
    chosen = {
        name: layer
        for name, layer in layers.items()
        if name not in reasons
        and (isinstance(layer, SemiSparseWeight | ExpertMatrix) or not isinstance(layer, Layer))
    }
    # A device that this build cannot use is found before anything changes.
    for weight in (layer.get_parameter("weight") for layer in chosen.values()):
        plans(weight.device, weight.dtype)
    guards.install()
    with changing(model):
        for name, layer in chosen.items():
            align_parameters(layer)
            if isinstance(layer, ExpertMatrix):
                put_experts(layer, name, layer.weight, recipe)
            else:
                make_semi_sparse(layer, name, recipe)
        update_fusions(model, {x for x in chosen.values() if not isinstance(x, ExpertMatrix)}, fuse)
    return describe(model, layers, reasons | others)
