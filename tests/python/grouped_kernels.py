"""The kernels of a mixture of experts against fp64. A check returns the names of those it ran."""

import itertools
import math

import torch
import torch.nn.functional as F

from reference import (
    ALGORITHMS,
    Bounds,
    assert_same,
    assert_within,
    laid_out,
    product_bounds,
    rounding,
    tile_mask,
)
from thinly import _two_four, functional, tuning
from thinly.functional import ACTIVATIONS, Gate, Stack
from thinly.weights import FP8, rounded_rows

GATES = [*map(Gate, ACTIVATIONS), Gate(clamp=(1.702, 0.75))]


def stored(weight, mask, spare=torch.nan):
    """The bitmask and the values of a 2:4 weight of any leading shape, as the manual words them."""
    cols, device = mask.shape[-1], mask.device
    bits = F.pad(mask, (0, -cols % 8)).unflatten(-1, (-1, 8)) << torch.arange(8, device=device)
    groups, numbers = (F.pad(t, (0, -cols % 4)).unflatten(-1, (-1, 4)) for t in (mask, weight))
    second = groups & ((groups.cumsum(-1) == 2) | (torch.arange(4, device=device) == 3))
    slots = [
        torch.where(slot.any(-1), torch.where(slot, numbers, 0).sum(-1), spare)
        for slot in (groups & ~second, second)
    ]
    return bits.sum(-1).to(torch.uint8), torch.stack(slots, -1).flatten(-2)


def random_stack(shape, device, dtype, fp8=False, bias=True, kept=1.0):
    """A stack of (groups, out, in) and its weight in fp64. Spare slots are NaN, but for FP8's."""
    count, rows, cols = shape
    order = torch.rand(count, rows, -(-cols // 4), 4, device=device).argsort(-1)
    mask = (order < 2).flatten(2)[..., :cols] & (torch.rand(shape, device=device) <= kept)
    weight = torch.randn(shape, device=device)
    weight = (weight * 50).to(FP8).float() if fp8 else (weight / max(cols, 1) ** 0.5).to(dtype)
    bitmask, values = stored(weight, mask, 0 if fp8 else torch.nan)
    scales = (torch.rand(count, rows, device=device) + 0.5) / 500 if fp8 else None
    of_rows = torch.randn(count, rows, device=device).to(dtype) if bias else None
    exact = (weight * mask).double() * (scales[..., None] if fp8 else 1)
    return Stack(bitmask, values.to(FP8) if fp8 else values, of_rows, scales), exact


def ends_of(counts, device):
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)


def grouped_bounds(x, counts, weight, bias=None, fp8=False):
    """Each group's product, and exactly zero past the last."""
    exact = x.new_zeros(len(x), weight[0].shape[0], dtype=torch.float64)
    allowed, wide = torch.zeros_like(exact), x.detach().double()
    if fp8:
        values, scales = rounded_rows(x.detach())
        wide = values.double() * scales[:, None]
    for group, end in enumerate(itertools.accumulate(counts)):
        if counts[group]:
            rows, own = slice(end - counts[group], end), None if bias is None else bias[group]
            exact[rows], allowed[rows] = product_bounds(x.dtype, wide[rows], weight[group].t(), own)
            if fp8:
                # A GPU's tensor cores keep about 13 bits of a sum in FP8.
                size = wide[rows].abs() @ weight[group].abs().t()
                allowed[rows] += size * (2**-10 if x.is_cuda else 2**-21)
    return Bounds(exact, allowed)


def every_way(x, ends, stack):
    """The result of each kernel and setting. Each runs twice, and must repeat its bits."""

    def run():
        # What a kernel leaves unwritten must not be right from the call before.
        x.new_full((len(x), math.prod(stack.bitmask.shape[:-1]) // len(ends)), torch.nan)
        return functional.grouped_linear(x, ends, stack)

    ((product, ways),) = tuning.products_of(run).items()
    results, repeats = {}, {}
    try:
        for way in ways:
            tuning.choose(product, way)
            results[way] = run()
            repeats[way] = torch.isclose(run(), results[way], 0, 0, equal_nan=True).all()
    finally:
        tuning.choose(product, None)
    same = torch.stack(list(repeats.values())).tolist()
    assert all(same), f"the bits did not repeat: {dict(zip(repeats, same, strict=True))}"
    return results


def check_counts(stack, weight, counts, dtype, extra=0, layout="contiguous"):
    """`extra` rows of NaN follow the last group."""
    device = stack.values.device
    x = torch.randn(sum(counts) + extra, weight[0].shape[1], device=device).to(dtype)
    x[sum(counts) :] = torch.nan
    results = every_way(laid_out(x, layout), ends_of(counts, device), stack)
    assert_within(results, grouped_bounds(x, counts, weight, stack.bias, stack.scales is not None))
    return list(results)


def check_grouped(case, device):
    fp8, count = case.pick((False, True), (3, 1, 8, 2, 37))
    shape = count, case.out_features // (1 + count // 8), case.in_features
    kept = {"full": 1, "half": 0.999, "empty": -1}.get(case.mask_kind, 0.8)
    stack, weight = random_stack(shape, device, case.dtype, fp8, case.bias_kind != "none", kept)
    if case.bias_kind == "float32":
        stack = stack._replace(bias=stack.bias.float())
    # The last share is of the rows that belong to no group.
    shares = torch.rand(count + 1) ** 4 + 1e-9
    drawn = torch.multinomial(shares, case.tokens + 1, replacement=True)[1:]
    *counts, extra = drawn.bincount(minlength=count + 1).tolist()
    return check_counts(stack, weight, counts, case.dtype, extra, case.layouts[0])


def _made_up(mask):
    """Each group also keeps its last columns, until it keeps two."""
    groups = F.pad(mask, (0, -mask.shape[-1] % 4)).unflatten(-1, (-1, 4)).clone()
    for col in 3, 2:
        groups[..., col] |= groups.sum(-1) < 2
    return groups.flatten(-2)[..., : mask.shape[-1]]


def check_stack_tile(case, device):
    algorithm, count, narrows = case.pick(ALGORITHMS, (2, 1, 3), (False, True))
    shape = count, case.out_features, case.in_features
    weight = laid_out(torch.randn(shape).to(device, case.dtype), case.layouts[1])
    dtype = torch.bfloat16 if narrows and case.dtype is not torch.float64 else case.dtype
    mask = torch.stack([tile_mask(matrix, algorithm) for matrix in weight])
    found = torch.ops.thinly.grouped_tile(weight, _two_four.ALGORITHMS[algorithm], dtype, True)
    masked = weight.to(dtype).masked_fill(~mask, 0)
    expected = stored(masked, _made_up(mask), 0), stored(masked.mT, _made_up(mask.mT), 0)
    assert_same(found, sum(expected, ()))
    return ["tile_stack"]


def check_sort(indices, count):
    flat = indices.flatten().long()
    routed = (flat >= 0) & (flat < count)
    order = torch.where(routed, flat, count).argsort(stable=True)
    routing = functional.route(indices, count)
    assert_same(routing.ends, flat[routed].bincount(minlength=count).cumsum(0).int())
    assert_same(routing.pairs, torch.where(routed[order], order, -1).int())
    assert_same(routing.places, torch.where(routed, order.argsort(), -1).int().view(indices.shape))
    return routing


def gate_of(gate):
    def clamped(hidden):
        alpha, limit = gate.clamp
        first, up = hidden[:, ::2], hidden[:, 1::2]
        # The slope of torch's clamp at the limit itself depends on its version. Here it is one.
        first = torch.where(first > limit, limit, first)
        up = torch.where(up.abs() > limit, limit * up.sign(), up)
        return (up + 1) * first * torch.sigmoid(alpha * first)

    def on_halves(hidden):
        first, up = hidden.unflatten(1, (2, hidden.shape[1] // 2)).unbind(1)
        return ACTIVATIONS[gate.activation](first) * up

    return clamped if gate.clamp else on_halves


def _check_both_ways(ours, reference, inputs, layout, terms):
    """A function and its gradients, which add up at most so many `terms` of about unit size."""
    wide = [t.detach().double().requires_grad_() for t in inputs]
    inputs = [t.detach().requires_grad_() for t in inputs]
    y, exact = ours(*inputs), reference(*wide)
    grad = laid_out(torch.randn_like(y), layout)
    results = y, *torch.autograd.grad(y, inputs, grad)
    expected = exact, *torch.autograd.grad(exact, wide, grad.double())
    eps = torch.finfo(torch.promote_types(y.dtype, torch.float32)).eps
    for result, exact in zip(results, expected, strict=True):
        slack = 32 * eps * (terms + exact.abs())
        assert_within(result, Bounds(exact.detach(), rounding(exact, result.dtype) + slack))


def check_routing(case, device):
    gate, slots, index = case.pick(GATES, (2, 8, 1, 5), (torch.int64, torch.int32))
    tokens, count, width = case.tokens, max(case.out_features, 1), case.in_features
    indices = torch.randint(-1 - count // 8, count + 1, (tokens, slots), dtype=index).to(device)
    routing = check_sort(indices, count)
    routed = (indices >= 0) & (indices < count)

    def random(rows, cols, layout=case.layouts[0]):
        return laid_out(torch.randn(rows, cols).to(device, case.dtype), layout)

    def dispatched(x):
        return x[routing.pairs // slots] * (routing.pairs >= 0)[:, None]

    def combined(rows, weights):
        own = torch.where(routed[..., None], rows[routing.places], 0)
        return (own * torch.where(routed, weights, 0)[..., None]).sum(1)

    rows, weights = random(tokens * slots, width), random(tokens, slots, case.layouts[1])
    weights = weights.float() if case.bias_kind == "float32" else weights
    rows[routing.pairs < 0] = weights[~routed] = torch.nan
    for ours, reference, inputs, terms in (
        (lambda x: functional.dispatch(x, routing), dispatched, [random(tokens, width)], slots),
        (lambda *t: functional.combine(*t, routing), combined, [rows, weights], slots + width),
        (lambda h: functional.gated(h, gate), gate_of(gate), [random(tokens, 2 * width)], 4),
    ):
        _check_both_ways(ours, reference, inputs, case.layouts[2], terms)
    return ["sort", "dispatch", "combine", "clamped gate" if gate.clamp else gate.activation]
