"""The GPU's kernels for fixed patterns, on problems too large or too rare to be drawn at random."""

import itertools

import pytest
import torch

import thinly
from pattern_kernels import BLOCKS, LINEAR, TRANSPOSED, check_every_way, every_way, ways_of
from patterns import (
    KINDS,
    assert_sampled,
    layer_and_twin,
    random_mask,
    spread,
)
from reference import assert_product
from thinly import tuning
from thinly._library import forced_backend

pytestmark = pytest.mark.gpu

NARROW = [torch.float16, torch.bfloat16]


@pytest.fixture(params=["portable", "hopper"])
def gpu(request):
    with forced_backend(request.param):
        yield torch.device("cuda")


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_block_size(gpu, dtype, block):
    for rows, cols in (5 * block[0], 9 * block[1]), (4 * block[0] - 8, 5 * block[1] - 8):
        mask = random_mask("block", rows, cols, block)
        mask[: block[0]], mask[block[0] : 2 * block[0]] = False, True
        mask[block[0] : 2 * block[0], : block[1]] = False
        layer, twin, mask = layer_and_twin("block", rows, cols, gpu, dtype, mask)
        assert layer.values.shape[1:] == block
        for layouts in itertools.product(["contiguous", "transposed"], repeat=2):
            check_every_way(layer, twin.weight, mask, 328, layouts, layouts[0] == "transposed")


@pytest.mark.parametrize(("block", "rows"), [(16, 4200), (32, 4200), (128, 2048)])
def test_blocks_with_several_jobs_for_each_multiprocessor(gpu, block, rows):
    mask = random_mask("block", rows, 4096, (block, block))
    layer, twin, mask = layer_and_twin("block", rows, 4096, gpu, torch.bfloat16, mask)
    check_every_way(layer, twin.weight, mask, 4500)


@pytest.mark.parametrize("kind", KINDS)
def test_one_token_with_a_bias_and_a_transposed_result(gpu, dtype, kind):
    layer, twin, mask = layer_and_twin(kind, 96, 64, gpu, dtype)
    check_every_way(layer, twin.weight, mask, 1, column_major=True)


@pytest.mark.parametrize("tokens", [2, 8, 29, 700])
def test_skewed_rows(gpu, dtype, tokens):
    density = torch.rand(600, 1) ** 8 * (torch.rand(600, 1) < 0.7)
    density[5] = 1
    mask = torch.rand(600, 5056) < density
    layer, twin, mask = layer_and_twin("bitmask", 600, 5056, gpu, dtype, mask)
    check_every_way(layer, twin.weight, mask, tokens)


@pytest.mark.parametrize("kind", ["bitmask", "2:4"])
@pytest.mark.parametrize("shape", [(14336, 1024), (512, 14336)], ids=str)
def test_few_tokens_at_a_language_models_sizes(gpu, kind, shape):
    layer, twin, mask = layer_and_twin(kind, *shape, gpu, torch.bfloat16)
    for tokens in 1, 16:
        names = check_every_way(layer, twin.weight, mask, tokens)
        assert any(name.startswith("linear few-tokens") for name in names)


@pytest.mark.parametrize("narrow", NARROW, ids=str)
@pytest.mark.parametrize("shape", [(10, 4), (150, 709), (512, 384)], ids=str)
def test_a_mask_that_is_two_four_both_ways(gpu, narrow, shape):
    mask = thinly.Transposable()(torch.randn(shape)) & (torch.rand(shape) < 0.9)
    layer, twin, mask = layer_and_twin("2:4", *shape, gpu, narrow, mask)
    assert "flipped" in ways_of(layer._pattern(), narrow, 300)[TRANSPOSED][0]
    for tokens in 1, 300:
        check_every_way(layer, twin.weight, mask, tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_inf_reaches_every_kernels_result(gpu, dtype, kind):
    layer, _, mask = layer_and_twin(kind, 64, 192, gpu, dtype)
    layer.bias.data = torch.arange(64).to(gpu, dtype)
    col = int(mask.sum(0).argmax())
    for tokens in 1, 16, 64:
        for name in every_way(layer._pattern(), LINEAR, dtype, tokens):
            x = torch.zeros(tokens, 192).to(gpu, dtype)
            assert torch.equal(layer(x), layer.bias.expand(tokens, 64)), name
            x[-1, col] = torch.inf
            y = layer(x)
            assert not y[-1, mask[:, col]].isfinite().any(), name
            assert y[:-1].isfinite().all(), name


@pytest.mark.parametrize("kind", ["csr", "bitmask", "2:4", "block"])
def test_every_kernel_on_a_result_of_over_two_to_the_31_elements(much_memory, kind):
    layer, twin, _ = layer_and_twin(kind, 33_024, 256, "cuda", torch.bfloat16)
    x = torch.randn(65_600, 256, device="cuda", dtype=torch.bfloat16)
    tried = set()
    with torch.no_grad():
        for name in every_way(layer._pattern(), LINEAR, x.dtype, len(x)):
            if name.split()[0] not in tried:
                tried.add(name.split()[0])
                assert_product(
                    layer(x)[-70:], x[-70:], twin.weight.t(), twin.bias, name == "expand"
                )


def replayed(layer, x, grad):
    """A graph of forward and backward, and the tensors that it writes."""

    def step():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, [x, layer.values], grad)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    layer.state_dict()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


@pytest.mark.parametrize("kind", ["csr", "bitmask", "2:4", "block"])
@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("expands", [False, True])
def test_a_graph_follows_a_new_mask(dtype, kind, tokens, expands):
    layer, _, mask = layer_and_twin(kind, 96, 512, "cuda", dtype)
    for name, ways in ways_of(layer._pattern(), dtype, tokens).values():
        tuning.choose(name, ways[-1 if expands else 0])
    x = torch.randn(tokens, 512, device="cuda", dtype=dtype, requires_grad=True)
    grad = torch.randn(tokens, 96, device="cuda", dtype=dtype)
    graph, (y, of_x, of_values) = replayed(layer, x, grad)

    # A 2:4 mask may also keep another number in the same slots.
    mask = random_mask(kind, 96, 512).cuda() if kind == "2:4" else mask.roll(16, 0)
    layer.update_mask(mask)
    layer.values.data.normal_()
    graph.replay()
    weight = spread(layer.values, mask, layer)
    assert_product(y, x, weight.t(), layer.bias, rounded_first=expands)
    assert_product(of_x, grad, weight)
    assert_sampled(spread(of_values, mask, layer), mask, grad.t(), x)


def test_a_graph_that_needs_two_four_both_ways_is_never_wrong_in_silence():
    mask = thinly.Transposable()(torch.randn(64, 64))
    layer, _, _ = layer_and_twin("2:4", 64, 64, "cuda", torch.bfloat16, mask)
    # Too many tokens for the one launch of small gradients, which takes any 2:4 mask.
    x = torch.randn(8192, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    graph, (_, of_x, _) = replayed(layer, x, torch.randn_like(x))
    rows_only = torch.tensor([1, 1, 0, 0]).repeat(64, 16)
    with pytest.raises(ValueError, match="delete the graph"):
        layer.update_mask(rows_only)
    graph.replay()
    assert of_x.isfinite().all()
    assert torch.equal(layer.mask().cpu(), mask)
    del graph, of_x, _
    layer.update_mask(rows_only)
    graph, (_, of_x, _) = replayed(layer, x, grad := torch.randn_like(x))
    graph.replay()
    assert_product(of_x, grad, layer.to_dense().weight)


def test_a_step_never_waits_for_the_gpu():
    for kind in KINDS:
        layer, _, _ = layer_and_twin(kind, 512, 512, "cuda")
        for tokens in 1, 300:
            x = torch.randn(tokens, 512, device="cuda", requires_grad=True)
            layer(x).sum().backward()
            torch.cuda.set_sync_debug_mode("error")
            try:
                layer(x).sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["bitmask", "block"])
def test_the_compilers_cuda_graphs(kind):
    layer, twin, _ = layer_and_twin(kind, 256, 512, "cuda")
    layer = thinly.SparseLinear.from_dense(twin.cpu()).cuda()
    compiled, twin = torch.compile(layer, mode="reduce-overhead", fullgraph=True), twin.cuda()
    for _ in range(4):
        x = torch.randn(3, 512, device="cuda", requires_grad=True)
        layer.zero_grad()
        y = compiled(x)
        y.backward(torch.ones_like(y))
        assert_product(y, x, twin.weight.t(), twin.bias)
        assert_product(x.grad, torch.ones_like(y), twin.weight)


@pytest.mark.parametrize("one_in", [40, 150])
def test_long_gaps_between_kept_weights(gpu, dtype, one_in):
    mask = torch.rand(90, 9000) < 1 / one_in
    mask[::3] = torch.rand(30, 9000) < 0.3
    layer, twin, mask = layer_and_twin("bitmask", 90, 9000, gpu, dtype, mask)
    assert "linear gaps by 1" in check_every_way(layer, twin.weight, mask, 2)
