"""The grouped 2:4 product: every kernel and setting against fp64."""

import pytest
import torch

from grouped_kernels import check_counts, ends_of, every_way, grouped_bounds, random_stack
from reference import assert_within
from thinly import tuning
from thinly._two_four import plans
from thinly.functional import Stack, grouped_linear

BF16 = torch.bfloat16
KINDS = {"bf16": (BF16, False), "fp16": (torch.float16, False), "fp8": (BF16, True)}
each_kind = pytest.mark.parametrize(("dtype", "fp8"), KINDS.values(), ids=KINDS)
each_encoding = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


@each_encoding
def test_no_tokens_one_busy_expert_and_ragged_counts(backend, fp8):
    stack, weight = random_stack((5, 70, 100), backend, BF16, fp8, kept=0.95)
    for counts, extra in (
        ([0] * 5, 0),
        ([0] * 5, 3),
        ([0, 0, 0, 0, 1], 0),
        ([0, 300, 0, 0, 0], 0),
        ([1, 9, 0, 33, 7], 5),
    ):
        check_counts(stack, weight, counts, BF16, extra)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("shape", [(6, 512, 1024), (6, 200, 2880), (6, 131, 1099)], ids=str)
def test_every_setting_at_a_language_models_sizes(shape, dtype, fp8):
    stack, weight = random_stack(shape, "cuda", dtype, fp8, kept=0.9999)
    for counts, extra, layout in (
        ([0, 1, 0, 0, 1, 0], 0, "bare"),
        ([3, 0, 9, 17, 1, 2], 2, "sliced"),
        ([31, 65, 0, 40, 8, 129], 0, "misaligned"),
        ([0, 0, 0, 0, 0, 1500], 0, "contiguous"),
        ([256, 513, 1, 0, 1000, 383], 300, "transposed"),
    ):
        check_counts(stack, weight, counts, dtype, extra, layout)


@pytest.mark.gpu
@each_encoding
@pytest.mark.parametrize(("count", "cols"), [(128, 512), (300, 512), (300, 520)])
def test_many_experts(count, cols, fp8):
    stack, weight = random_stack((count, 256, cols), "cuda", BF16, fp8, bias=False)
    for tokens in 8, 128, 2048, 20000:
        drawn = torch.multinomial(torch.rand(count) ** 6, tokens, replacement=True)
        check_counts(stack, weight, drawn.bincount(minlength=count).tolist(), BF16)


@each_encoding
def test_no_result_depends_on_another_experts_weights_or_rows(backend, fp8):
    counts = [0, 5, 0, 21, 0]
    stack, weight = random_stack((5, 72, 256), backend, BF16, fp8)
    stack.values.view(torch.uint8)[::2] = 0xFF
    stack.bias[::2] = torch.nan
    x = torch.randn(26, 256).to(backend, BF16)
    bounds = grouped_bounds(x, counts, weight, stack.bias, fp8)
    x[5:] = torch.inf
    results = every_way(x, ends_of(counts, backend), stack)
    assert_within({way: y[:5] for way, y in results.items()}, bounds.map(lambda t: t[:5]))


@each_encoding
def test_bad_ends_touch_nothing_outside(backend, fp8):
    """Each row is then some group's product, or is left as it was."""
    stack, weight = random_stack((4, 136, 256), backend, BF16, fp8)
    x = torch.randn(40, 256).to(backend, BF16)
    for ends in [30, 10, 35, 5], [-7, -(2**31), 2**31 - 1, 0], [2**31 - 1, 0, 2**31 - 1, 0]:
        every_way(x, torch.tensor(ends, dtype=torch.int32, device=backend), stack)
    clamped = every_way(x, torch.tensor([-3, 10, 900, 901], device=backend).int(), stack)
    assert_within(clamped, grouped_bounds(x, [0, 10, 30, 0], weight, stack.bias, fp8))


@pytest.mark.gpu
@each_encoding
def test_more_than_2_to_the_31_weights(much_memory, fp8):
    count, busy = 260, (0, 129, 259)
    few, exact = random_stack((3, 4096, 4096), "cuda", BF16, fp8)
    stack = Stack(*(None if t is None else t.new_zeros(count, *t.shape[1:]) for t in few))
    assert stack.values.numel() > 2**31
    for whole, part in zip(stack, few, strict=True):
        for index, group in enumerate(busy if part is not None else ()):
            whole[group] = part[index]
    for each in (1, 2, 3), (70, 1, 300):
        counts = [dict(zip(busy, each, strict=True)).get(group, 0) for group in range(count)]
        check_counts(stack, dict(zip(busy, exact, strict=True)), counts, BF16)


@pytest.mark.gpu
@each_encoding
@pytest.mark.parametrize("tokens", [8, 600])
def test_a_graph_follows_the_ends_and_the_values(tokens, fp8):
    stack, weight = random_stack((4, 384, 512), "cuda", BF16, fp8)
    x = torch.randn(tokens, 512, device="cuda", dtype=BF16)
    given, ends = ends_of([tokens, 0, 0, 0], "cuda"), ends_of([0] * 4, "cuda")
    ((product, ways),) = tuning.products_of(lambda: grouped_linear(x, given, stack)).items()
    signs = stack.values.view(torch.int8 if fp8 else torch.int16)
    for way in ways:
        tuning.choose(product, way)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.add(given, 0, out=ends)
            signs ^= torch.iinfo(signs.dtype).min
            y = grouped_linear(x, ends, stack)
        for counts in [1, tokens // 2, 0, 2], [0, 0, 0, tokens], [0] * 4:
            given.copy_(ends_of(counts, "cuda"))
            graph.replay()
            weight.neg_()
            assert_within({way: y}, grouped_bounds(x, counts, weight, stack.bias, fp8))


def test_operands_that_do_not_fit_are_refused(device):
    stack, _ = random_stack((3, 8, 32), device, torch.float32)
    x, ends = torch.randn(4, 32, device=device), ends_of([1, 1, 2], device)
    assert "groups" in plans(x.device, torch.float32, (4, 24, 32), groups=3).chosen
    for words, operands in {
        "has 16 features": (x[:, :16], ends, stack),
        "there are 384 values": (x[:, :28], ends, stack),
        "must be int32": (x, ends.long(), stack),
        "at least one group": (x, ends[:0], stack),
        "do not divide among 5 groups": (x, ends.repeat(2)[:5], stack),
        "must be bfloat16": (x.bfloat16(), ends, stack),
        "the bias has 16 elements": (x, ends, stack._replace(bias=stack.bias[:2])),
        "others take none": (x, ends, stack._replace(scales=stack.bias)),
    }.items():
        with pytest.raises(ValueError, match=words):
            grouped_linear(*operands)
