"""The FP8 product of a fixed 2:4 weight, against an fp64 product of the rounded operands."""

import torch
from torch import nn

import thinly
from patterns import layer_and_twin, random_mask, spare_slots
from reference import Bounds, assert_within, laid_out, rounding
from thinly import tuning

E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def rounded(matrix):
    """Each row as the nearest e4m3 numbers times its scale, in fp64. Ties go to an even code."""
    matrix = matrix.detach().float().cpu()
    size = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30).double()
    scaled = (matrix * (448 / size).float()).double()
    above = torch.searchsorted(E4M3, scaled.abs().contiguous()).clamp(1, 126)
    nearer = 2 * scaled.abs() - E4M3[above] - E4M3[above - 1]
    code = above - ((nearer < 0) | ((nearer == 0) & (above % 2 == 1))).long()
    return E4M3[code] * scaled.sign() * (size / 448).float()


def quantized(rows, cols, device="cpu", dtype=torch.float32, bias=True, change=None, mask=None):
    """The layer, and the (out, in) weight that it must hold, in fp64."""
    layer, twin, mask = layer_and_twin("2:4", rows, cols, device, dtype, mask, bias)
    for tensor in (layer.values.data, twin.weight.data) if change else ():
        change(tensor)
    layer.values.data[spare_slots(mask, layer)] = torch.nan
    thinly.quantize(nn.Sequential(layer), "fp8")
    return layer, rounded(twin.weight).to(device)


def bounds(layer, weight, x):
    a = rounded(x).to(x.device)
    product, size = a @ weight.t(), a.abs() @ weight.abs().t()
    exact = product if layer.bias is None else product + layer.bias.detach().double()
    # A GPU's tensor cores keep about 13 bits of a sum in FP8.
    sums = 2**-10 if x.is_cuda else 2**-19
    return Bounds(exact, rounding(exact, x.dtype) + 2**-22 * exact.abs() + sums * size)


def every_way(layer, x):
    """The result of each kernel and setting that the planner lists."""
    ((product, ways),) = tuning.products_of(lambda: layer(x)).items() if x.numel() else [("", [])]
    results = {"the plan": layer(x)}
    for way in ways:
        tuning.choose(product, way)
        results[way] = layer(x)
    tuning.forget()
    return results


@torch.no_grad()
def check_quantized(case, device):
    shape = max(case.out_features, 1), max(case.in_features, 1)
    mask = random_mask("2:4", *shape) & case.mask(*shape)
    layer, weight = quantized(*shape, device, case.dtype, case.bias_kind != "none", mask=mask)
    x = laid_out(torch.randn(case.tokens, shape[1]).to(device, case.dtype), case.layouts[0])
    results = every_way(layer, x)
    assert_within(results, bounds(layer, weight, x))
    return list(results)
