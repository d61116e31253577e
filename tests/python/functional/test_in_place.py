"""The Hopper product that reads a fixed 2:4 weight in place."""

import pytest
import torch

from backends import forced
from patterns import layer_and_twin, spare_slots
from quantized_kernels import bounds, quantized
from reference import assert_within, laid_out, product_bounds
from thinly import tuning

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _hopper():
    with forced("hopper"), torch.no_grad():
        yield


def layer_of(rows, cols, dtype, spare):
    """With `spare`, a few groups keep less than two, and NaN lies in their spare slots."""
    mask = (torch.rand(rows, -(-cols // 4), 4).argsort(2) < 2).flatten(1)[:, :cols]
    if spare:
        mask &= torch.rand(rows, cols) > 1e-4
    layer, twin, mask = layer_and_twin("2:4", rows, cols, "cuda", dtype, mask)
    layer.values.data[spare_slots(mask, layer)] = torch.nan
    return layer, twin


def in_place_results(layer, x, words="in place"):
    ((product, ways),) = tuning.products_of(lambda: layer(x)).items()
    results = {}
    for way in filter(lambda way: words in way, ways):
        tuning.choose(product, way)
        results[way] = layer(x)
        assert torch.equal(layer(x), results[way]), way
    assert results
    return results


@pytest.mark.parametrize("spare", [False, True])
@pytest.mark.parametrize(
    ("rows", "cols", "dtype"),
    [
        (4104, 2304, torch.bfloat16),
        (650, 2880, torch.float16),
        (130, 1099, torch.bfloat16),
        (320, 768, torch.bfloat16),
    ],
)
def test_every_setting_equals_fp64_and_repeats_its_bits(rows, cols, dtype, spare):
    layer, twin = layer_of(rows, cols, dtype, spare)
    for tokens, layout in (
        (1, "contiguous"),
        (13, "sliced"),
        (31, "misaligned"),
        (100, "transposed"),
        (300, "contiguous"),
        (2100, "sliced"),
    ):
        x = laid_out(torch.randn(tokens, cols, device="cuda", dtype=dtype), layout)
        assert_within(
            in_place_results(layer, x), product_bounds(dtype, x, twin.weight.t(), twin.bias)
        )


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("extra", [5, 328])
def test_a_split_last_wave_equals_fp64(fp8, extra):
    rows = 128 * torch.cuda.get_device_properties().multi_processor_count + extra
    if fp8:
        layer, weight = quantized(rows, 1000, "cuda", torch.bfloat16)
    else:
        layer, twin = layer_of(rows, 1000, torch.bfloat16, spare=True)
    for tokens in 40, 129, 300:
        x = torch.randn(tokens, 1000, device="cuda", dtype=torch.bfloat16)
        assert_within(
            in_place_results(layer, x, "last wave"),
            bounds(layer, weight, x)
            if fp8
            else product_bounds(x.dtype, x, twin.weight.t(), twin.bias),
        )


@pytest.mark.parametrize("tokens", [1, 64, 600])
def test_a_graph_reads_what_the_kernel_before_it_wrote(tokens):
    layer, twin = layer_of(1024, 1024, torch.bfloat16, spare=False)
    x = torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.values.neg_()
        first = layer(x)
        second = layer(first)
    for _ in range(3):
        graph.replay()
        twin.weight.neg_()
        for y, given in (first, x), (second, first):
            assert_within(y, product_bounds(x.dtype, given, twin.weight.t(), twin.bias))
