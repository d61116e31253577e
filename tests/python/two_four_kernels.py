"""Each family of kernels that chooses a 2:4 mask, on one `Case`, against fp64.

A check returns the names of the kernels that it ran.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

from layer_reference import check, sampled, step, sums_bounds
from patterns import layer_and_twin, random_mask, spare_slots
from recipe_reference import ACTIVATIONS, fp8_bounds, keep_chances, masked, through_fp8, token_mask
from reference import (
    ALGORITHMS,
    Bounds,
    Gated,
    assert_product,
    assert_same,
    assert_within,
    bitmask_of,
    laid_out,
    mlp,
    product_bounds,
    rounding,
    tile_mask,
)
from thinly import Recipe, SemiSparseActivationLinear, SemiSparseLinear, ops, sparsify, tuning
from thinly import _two_four as native

AWKWARD = [0.0, -0.0, 1.0, -1.0, 2.0, 1e-7, -1e-7, torch.inf, -torch.inf, torch.nan, -torch.nan]
EITHER = False, True


def _settings(fp8, needed, activation="gelu", mvue=False):
    """2:4 weights, of which only the masks are saved."""
    function = native.ACTIVATIONS[activation]
    return native.OPERANDS["weights"], 0, function, mvue, fp8, False, False, needed


def _forward(x, layers, fp8, activation="gelu"):
    """The layers' one operator. `layers` has a weight and a bias for each."""
    settings = _settings(fp8, 2 ** (1 + len(layers)) - 1, activation)
    return torch.ops.thinly.semi_sparse_forward(x, *[*layers, *[None] * 4][:6], x.dtype, *settings)


def _backward(grad, x, weights, needed, fp8=False, activation="gelu", pre=None, up=None):
    masks = [native.choose(weight, 0).flatten() for weight in weights]
    weights, masks = ([*each, None, None][:3] for each in (weights, masks))
    # With no seed MVUE samples nothing, but keeps a small layer on the 2:4 kernel.
    settings = _settings(fp8, needed, activation, mvue=needed == 1)
    saved = *masks, None, pre, up, None
    return torch.ops.thinly.semi_sparse_backward(grad, x, *weights, *saved, None, False, *settings)


def assert_holds(sparse, x, mask):
    for form, matrix, kept in (sparse, x, mask), (sparse.t(), x.t(), mask.t()):
        assert_same(form.mask(), kept)
        assert_same(form.bitmask, bitmask_of(kept))
        assert_same(form.to_dense(), torch.where(kept, matrix, 0))


def check_tile(case, device):
    algorithm, awkward = case.pick(ALGORITHMS, EITHER)
    _, other, _ = case.operands(device)
    x = torch.randn(other.shape)
    if awkward:
        x = torch.tensor(AWKWARD)[torch.randint(len(AWKWARD), x.shape)]
    x = laid_out(x.to(other), case.layouts[0])
    mask = tile_mask(x, algorithm)
    assert_holds(ops.tile(x, algorithm), x, mask)
    assert_same(native.choose(x, native.ALGORITHMS[algorithm]), bitmask_of(mask))

    if not awkward:
        assert_same(native.choose(x, native.ROWS), bitmask_of(token_mask(x)))

    mask &= case.mask(*x.shape).to(device)
    assert_holds(ops.apply(other, bitmask_of(mask)), other, mask)
    assert_same(ops.apply_dense(x, bitmask_of(mask)), torch.where(mask, x, 0))
    return [f"tile {algorithm}", "apply", "apply_dense", "unpack"]


def _is_column_major(matrix):
    """As the core sees it: an unaligned matrix goes through a row-major copy."""
    pitch = matrix.stride(1) * matrix.element_size()
    return matrix.stride(0) == 1 and pitch % 16 == 0 and matrix.data_ptr() % 16 == 0


def _every_setting(case, x, transposed, multiply, fp8=False):
    """The results of `multiply(choice)`, by the settings' names."""
    planned = multiply(-1)
    turned = (not fp8 and _is_column_major(x)) or (transposed and _is_column_major(planned.t()))
    plans = native.plans(x.device, case.dtype, case.shape, turned, fp8)
    results = {name: multiply(choice) for choice, name in enumerate(plans.sparse)}
    results["planned" if results else "expand"] = planned
    return {name: y.t() if transposed else y for name, y in results.items()}


def check_product(case, device):
    (transposed,), (x, weight, _) = case.pick(EITHER), case.operands(device)
    mask, bias = tile_mask(weight), case.bias(device)
    if case.mask_kind != "half":
        mask &= case.mask(*mask.shape).to(device)
    sparse = ops.apply(weight, bitmask_of(mask))

    def multiply(choice):
        return native.linear(x, sparse.packed, sparse.meta, len(mask), bias, transposed, choice)

    results = _every_setting(case, x, transposed, multiply)
    assert_within(results, product_bounds(case.dtype, x, (weight * mask).t(), bias))
    y = sparse @ x.t() if transposed else x @ sparse.t()
    assert y.is_contiguous()
    assert_product(y.t() if transposed else y, x, (weight * mask).t())
    return list(results)


def check_fp8_product(case, device):
    (transposed, wide), (x, weight, _) = case.pick(EITHER, EITHER), case.operands(device)
    dtype = torch.promote_types(case.dtype, torch.float32) if wide else case.dtype
    operands = native.fp8_quantise(x, False), native.fp8_quantise(weight, True)
    bias = case.bias(device)

    def multiply(choice):
        return native.fp8_linear(*operands, *case.shape, dtype, bias, transposed, choice)

    results = _every_setting(case, x, transposed, multiply, fp8=True)
    rounded = through_fp8(x), through_fp8(masked(weight)).t()
    assert_within(results, fp8_bounds(dtype, *rounded, bias))
    return ["maxima", "quantise", "quantise packed", *results]


def check_column_sums(case, device):
    (wide,), (*_, grad) = case.pick(EITHER), case.operands(device)
    dtype = torch.promote_types(case.dtype, torch.float32) if wide else case.dtype
    weight = grad.new_zeros(case.out_features, 1, dtype=dtype)
    first, again = (_backward(grad, None, [weight], needed=0b100)[3] for _ in range(2))
    assert_within(first, sums_bounds(dtype, grad))
    assert torch.equal(first, again)
    return ["column sums"]


def check_sample(case, device):
    """Two of every four tokens are kept, and divided by their chance of that."""
    grad = torch.randn(case.tokens, case.out_features)
    # An entry that vanishes beside the others of its group would leave them unscaled.
    grad += grad.sign() / 256
    if case.mask_kind != "half":
        grad *= case.mask(*grad.shape)
    grad = laid_out(grad.to(device, case.dtype), case.layouts[2])
    whole, sample = (F.pad(t, (0, 0, 0, -len(t) % 4)) for t in (grad, sampled(grad, case.seed)))
    groups = len(whole) // 4, 4, case.out_features
    kept, present = ((t != 0).view(groups).sum(1) for t in (sample, whole))
    assert torch.equal(kept, present.clamp_max(2))
    exact = torch.where(sample != 0, whole / keep_chances(whole).nan_to_num(1), 0)
    assert_within(sample, Bounds(exact, rounding(exact, case.dtype) + 1e-6 * exact.abs()))

    seed = torch.zeros(1, dtype=torch.int64, device=device)
    sums = native.sample(grad, seed, 0)[1]
    assert_within(sums, sums_bounds(case.dtype, grad))
    return ["sample"]


def check_epilogue(case, device):
    """Each output, given the rounded product that the plain kernel gives."""
    name, fp8, backward, gated = case.pick(ACTIVATIONS, EITHER, EITHER, EITHER)
    fp8 = fp8 and not native.fp8_obstacle(device, case.dtype)
    multiple = 8 if device.type == "cuda" else 1
    rows, cols = (max(side + -side % multiple, multiple) for side in case.shape[1:])
    case = dataclasses.replace(case, out_features=rows, in_features=cols)
    x, weight, _ = case.operands(device)
    weight, bias = weight / (cols / 4) ** 0.5, None if backward else case.bias(device)
    if backward:
        pre, up = (case.operands(device)[2].mul_(3).contiguous() for _ in range(2))
        s, outputs, sums = _backward_epilogue(x, weight.t(), fp8, name, pre, up if gated else None)
    else:
        s, pre, outputs = _forward_epilogue(x, weight, bias, fp8, name, gated)
        up = torch.zeros_like(s)
    rounded, bounds_of = (through_fp8, fp8_bounds) if fp8 else (lambda x: x, product_bounds)
    kept = masked(weight.t()) if backward else masked(weight).t()
    assert_within(s, bounds_of(case.dtype, rounded(x), rounded(kept), bias))

    s, argument = s.double(), pre.double().detach().requires_grad_()
    value = ACTIVATIONS[name](argument)
    (slope,), value = torch.autograd.grad(value.sum(), argument), value.detach()
    expected = [s, s * value if gated else value]
    if backward:
        expected = [s * up * slope, s * value] if gated else [s * slope]
    size = (1 + s.abs()) * (1 + up.abs()) * (1 + argument.detach().abs())
    for index, exact in enumerate(expected):
        assert_within(outputs[index], Bounds(exact, rounding(exact, case.dtype) + 4e-7 * size))
        if backward:
            assert_within(sums[index], Bounds(exact.sum(0), 2e-6 * size.sum(0)))
    words = ["fp8"] * fp8 + ["gated"] * gated + ["backward" if backward else "forward"]
    return [" ".join(words), name]


def _forward_epilogue(x, weight, bias, fp8, name, gated):
    """The plain product, the activation's argument, and the epilogue's outputs."""
    last = torch.randn(8, len(weight)).to(x)
    gate = [torch.randn(weight.shape).to(x) * weight.std().nan_to_num(1), None] if gated else []
    y, *_, pre, up, hidden = _forward(x, [*gate, weight, bias, last, None], fp8, name)
    # In FP8 this shows that the epilogue found the maxima.
    assert_same(y, _forward(hidden, [last, None], fp8)[0])
    return _forward(x, [weight, bias], fp8)[0], pre, [up if gated else pre, hidden]


def _backward_epilogue(grad, last, fp8, name, pre, up):
    """The plain product, the epilogue's outputs and their sums.

    With the identity as the MLP's input, the first weights' gradients are those outputs.
    """
    count, tokens = 1 if up is None else 2, len(grad)
    wide = torch.promote_types(grad.dtype, torch.float32)
    firsts = [torch.randn(last.shape[1], tokens, device=grad.device, dtype=wide)] * count
    eye, needed = torch.eye(tokens, device=grad.device, dtype=grad.dtype), 2 ** (1 + 2 * count) - 1
    found = _backward(grad, eye, [*firsts, last], needed, fp8, name, pre, up)
    outputs = [each.t().to(grad.dtype) for each in found[2 : 2 + 2 * count : 2]]
    for term, output in zip(found[:count], outputs, strict=True):
        assert_same(term, _backward(output, None, firsts[:1], 1, fp8)[0])
    return _backward(grad, None, [last], 1, fp8)[0], outputs, found[3::2]


def _check_layer(case, device, cls, recipe, expanding=()):
    """A float32 bias stands for a float32 layer under autocast. `expanding` has a bool for each
    product of a step, in order."""
    autocast = case.dtype if case.bias_kind == "float32" and case.dtype.itemsize == 2 else None
    stored = dataclasses.replace(case, dtype_name="float32") if autocast else case
    (x, weight, _), bias = stored.operands(device), stored.bias(device)
    layer = cls(1, 1, False, "meta", recipe=recipe)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(weight.dtype))
    # As under FSDP2, where backward packs the weight again.
    layer._is_fsdp_managed_module = case.seed % 3 == 1
    grad = case.operands(device)[2]
    if any(expanding):
        products = tuning.products_of(lambda: step(layer, x, grad, autocast=autocast))
        for (product, ways), expands in zip(products.items(), expanding, strict=False):
            tuning.choose(product, "expand" if expands and "expand" in ways else None)
    try:
        check(layer, x, grad, autocast=autocast, expands=any(expanding), seed=case.seed)
    finally:
        tuning.forget()
    return ["autocast"] if autocast else []


def check_default_recipe(case, device):
    algorithm, forward, backward = case.pick(ALGORITHMS, ["planned", "planned", "expand"], EITHER)
    expanding = forward == "expand", backward
    notes = _check_layer(case, device, SemiSparseLinear, Recipe(algorithm), expanding)
    return [*notes, f"{forward} forward", f"{'expand' if backward else 'planned'} backward"]


def _recipe_name(recipe, case, device):
    fp8 = recipe.fp8 and not native.fp8_obstacle(device, case.dtype)
    words = ["none"] * (recipe.operand == "none") + ["fp8"] * fp8
    return " ".join(words + ["mvue"] * (recipe.weight_grad == "mvue")) or "default"


def check_other_recipes(case, device):
    choices = [("mvue", False), ("dense", True), ("mvue", True)]
    algorithm, choice = case.pick(ALGORITHMS, choices)
    recipe = Recipe(algorithm, *choice, ["weights", "none"][case.seed % 2])
    notes = _check_layer(case, device, SemiSparseLinear, recipe, [False, case.seed % 5 == 0])
    return [*notes, _recipe_name(recipe, case, device)]


def check_two_four_input(case, device):
    weight_grad, fp8, algorithm = case.pick(["dense", "mvue"], EITHER, [*ALGORITHMS, "tiled"])
    recipe = Recipe(algorithm, weight_grad, fp8)
    notes = _check_layer(case, device, SemiSparseActivationLinear, recipe)
    return [*notes, _recipe_name(recipe, case, device)]


def check_small_gradients(case, device):
    """The case is cut down to the sizes that the one launch takes."""
    tokens, rows, cols = case.tokens % 300 + 1, *(side % 40 * 8 + 8 for side in case.shape[1:])
    case = dataclasses.replace(case, tokens=tokens, out_features=rows, in_features=cols)
    (fixed,), mask = case.pick(EITHER), random_mask("2:4", rows, cols) & case.mask(rows, cols)
    if not fixed:
        return ["chosen on each call", *_check_layer(case, device, SemiSparseLinear, Recipe())]
    has_bias = case.bias_kind != "none"
    layer, _, mask = layer_and_twin("2:4", rows, cols, device, case.dtype, mask, has_bias)
    layer.values.data[spare_slots(mask, layer)] = torch.nan
    x, _, grad = case.operands(device)
    check(layer, x, grad, mask)
    return [f"fixed, {layer._plans(tokens, case.dtype)['sampled']}"]


def check_hidden(case, device):
    """The bounds are shares of a result's largest element, so no result is very small."""
    (gated,), width = case.pick(EITHER), case.in_features % 200 + 32
    case = dataclasses.replace(case, tokens=case.tokens + 8, out_features=width, in_features=width)
    hidden = case.seed % 700 + 32
    model = (Gated if gated else mlp)(width, hidden, width).to(device, case.dtype)
    sparsify(model, Recipe(operand="activations"))
    x, _, grad = case.operands(device)
    check(model, x, grad)
    return ["gated" if gated else "plain"]
