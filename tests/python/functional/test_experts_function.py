"""Routing, and a whole module of experts with its gradients, against fp64."""

from functools import partial

import pytest
import torch

from grouped_kernels import GATES, check_sort, ends_of, gate_of, random_stack, stored
from reference import assert_same, tile_mask
from thinly import functional
from thinly.functional import Gate, Stack, Trained, _grouped_dense, experts

COUNT, WIDTH, HIDDEN = 5, 24, 40
SHAPES = (COUNT, 2 * HIDDEN, WIDTH), (COUNT, WIDTH, HIDDEN)
OUT_OF_RANGE = [-1, COUNT, 2**32 + 1, -(2**63)]


@pytest.mark.parametrize(
    ("tokens", "slots", "count"),
    [(0, 2, 3), (3, 0, 3), (1, 8, 128), (512, 8, 128), (513, 8, 128), (9001, 6, 7), (700, 3, 4096)],
)
def test_the_sort_is_stable(device, tokens, slots, count):
    indices = torch.randint(-1, count + 1, (tokens, slots), device=device)
    check_sort(indices, count)
    check_sort(torch.full_like(indices, count - 1), count)


def inputs_of(device, dtype, tokens=19):
    """Expert 2 gets no token, and token 0 has no expert in range."""
    indices = torch.tensor([0, 1, 3, 4])[torch.randint(4, (tokens, 4))]
    indices[0], indices[1:5, 1] = torch.tensor(OUT_OF_RANGE), torch.tensor(OUT_OF_RANGE)
    x, weights = torch.randn(tokens, WIDTH).to(device, dtype), torch.rand(tokens, 4).to(device)
    return x, indices.to(device), weights


def reference(x, indices, weights, gate, first, first_bias, second, bias):
    y = torch.zeros_like(x)
    for expert in range(COUNT):
        hidden = gate_of(gate)(x @ first[expert].t() + first_bias[expert])
        share = torch.where(indices == expert, weights, 0).sum(1, keepdim=True)
        y = y + share * (hidden @ second[expert].t() + bias[expert])
    return y


def assert_near(results, expected, dtype):
    """Element by element, to a few roundings of each tensor's largest."""
    for result, exact in zip(results, expected, strict=True):
        allowed = 4 * torch.finfo(dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=allowed)


def gradients(y, leaves, grad):
    return y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))


def wide(tensors):
    return [t.detach().double().requires_grad_() for t in tensors]


def maybe_compiled(function, compiled, device):
    if not compiled:
        return function
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def dtype_on(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.mark.parametrize("gate", GATES[-2:], ids=["silu", "clamped"])
@pytest.mark.parametrize("fp8", [False, True])
def test_one_call_equals_its_parts(backend, gate, fp8):
    (first, _), (second, _) = (random_stack(s, backend, torch.bfloat16, fp8) for s in SHAPES)
    x, indices, weights = inputs_of(backend, torch.bfloat16)
    whole = experts(x, indices, weights, COUNT, first, gate, second)
    parts = experts(x, indices, weights, COUNT, first, partial(functional.gated, gate=gate), second)
    assert_same(whole, parts)
    assert not whole[0].any()
    assert whole[1:].any(1).all()
    assert experts(x[:0], indices[:0], weights[:0], COUNT, first, gate, second).shape == (0, WIDTH)


@pytest.mark.parametrize("compiled", [False, True])
def test_pruned_experts_have_exact_gradients(device, compiled):
    dtype = dtype_on(device)
    (first, w1), (second, w2) = (random_stack(s, device, dtype, kept=0.9) for s in SHAPES)
    x, indices, weights = inputs_of(device, dtype)
    leaves = [t.requires_grad_() for t in (x, weights, *first[1:3], *second[1:3])]
    run = maybe_compiled(experts, compiled, device)
    grad = torch.randn_like(x)
    found = gradients(run(x, indices, weights, COUNT, first, Gate(), second), leaves, grad)

    twins = wide([x, weights, w1, first.bias, w2, second.bias])
    y = reference(twins[0], indices, twins[1], Gate(), *twins[2:])
    expected = list(gradients(y, twins, grad))
    for place, weight in (3, w1), (5, w2):
        expected[place] = stored(expected[place], weight != 0, 0)[1]
    assert_near(found, expected, dtype)
    assert not found[1][0].any()
    assert not found[2][(indices < 0) | (indices >= COUNT)].any()
    assert not any(of_weights[2].any() for of_weights in found[3:])
    with torch.no_grad():
        assert_same(run(x, indices, weights, COUNT, first, Gate(), second), found[0])


def test_fp8_experts_pass_gradients_to_the_rows_and_the_bias(device):
    dtype = dtype_on(device)
    stack, weight = random_stack(SHAPES[0], device, dtype, fp8=True)
    ends = torch.tensor([0, 0, 0, 6, 6], dtype=torch.int32, device=device)
    x = torch.randn(7, WIDTH).to(device, dtype).requires_grad_()
    y = functional.grouped_linear(x, ends, stack._replace(bias=stack.bias.requires_grad_()))
    grad = torch.randn_like(y)
    _, of_x, of_bias = gradients(y, [x, stack.bias], grad)
    exact = grad[:6].double()
    assert_near([of_x[:6], of_bias[3]], [exact @ weight[3], exact.sum(0)], dtype)
    assert not of_x[6].any()
    assert not of_bias[:3].any()


@pytest.mark.parametrize(
    ("algorithms", "transposed", "keeps", "compiled"),
    [
        (("magnitude", "signed"), False, True, False),
        ((None, "magnitude"), True, True, False),
        (("signed", "magnitude"), True, False, False),
        (("magnitude", None), False, True, True),
    ],
)
def test_trained_experts_equal_their_masked_twins(device, algorithms, transposed, keeps, compiled):
    dtype, gate = dtype_on(device), GATES[-1]._replace(clamp=(1.702, 9.0))
    x, indices, weights = inputs_of(device, dtype)
    leaves, projections, masked = [x, weights], [], [x, weights]
    for shape, algorithm in zip(SHAPES, algorithms, strict=True):
        # As under autocast, the weights are wider than the rows.
        weight, bias = (torch.randn(s, device=device) / 5 for s in (shape, shape[:2]))
        weight = weight.mT.contiguous().mT if transposed else weight
        mask = torch.stack([tile_mask(w, algorithm) for w in weight]) if algorithm else 1
        leaves += weight, bias
        masked += (weight * mask).to(dtype), bias
        projections.append(Trained(weight, bias, algorithm, keeps))
    leaves = [t.requires_grad_() for t in leaves]
    run, grad = maybe_compiled(experts, compiled, device), torch.randn_like(x)
    y = run(x, indices, weights, COUNT, projections[0], gate, projections[1])
    found = gradients(y, leaves, grad)
    twins = wide(masked)
    expected = gradients(reference(twins[0], indices, twins[1], gate, *twins[2:]), twins, grad)
    assert_near(found, expected, dtype)
    assert not any(of_weights[2].any() for of_weights in found[3:])


def test_a_weight_that_is_packed_again_has_no_copy_saved():
    x, weight = torch.randn(3, WIDTH, requires_grad=True), torch.randn(SHAPES[0])
    ends = torch.full((COUNT,), 3, dtype=torch.int32)
    y = functional.grouped_linear(x, ends, Trained(weight.requires_grad_(), keeps=False))
    saved = {t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None}
    assert saved == {t.data_ptr() for t in (x, weight, ends)}


def test_an_idle_experts_gradient_is_zero_whatever_torch_leaves_there(monkeypatch):
    monkeypatch.setattr(_grouped_dense, "_has_kernel", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    monkeypatch.setattr(torch, "_grouped_mm", lambda *_: torch.full((4, 1, 1), torch.inf))
    ends = torch.tensor([0, 2, 2, 3], dtype=torch.int32)
    sums = _grouped_dense.outer(torch.ones(3, 1), torch.ones(3, 1), ends)
    assert sums.flatten().tolist() == [0, torch.inf, 0, torch.inf]


@pytest.mark.gpu
@pytest.mark.parametrize("pruned", [False, True], ids=["trained", "pruned"])
def test_gradients_of_more_than_2_to_the_31_weights(much_memory, pruned):
    """Only the last expert has tokens."""
    count, side, dtype = 130, 4096, torch.bfloat16
    x, grad, last = (torch.randn(n, side, device="cuda", dtype=dtype) for n in (70, 70, side))
    ends, mask = ends_of([0] * (count - 1) + [70], "cuda"), tile_mask(last, "magnitude")

    def stacked(matrix):
        stack = matrix.new_zeros(count, *matrix.shape)
        stack[-1] = matrix
        return stack

    weights = Stack(*map(stacked, stored(last, mask, 0))) if pruned else Trained(stacked(last))
    leaves = [t.requires_grad_() for t in (x, weights.values if pruned else weights.weight)]
    *found, of_weights = gradients(functional.grouped_linear(x, ends, weights), leaves, grad)
    twins = wide([x, last * mask])
    *expected, exact = gradients(twins[0] @ twins[1].t(), twins, grad)
    exact = stored(exact, mask, 0)[1] if pruned else exact
    assert_near([*found, of_weights[-1]], [*expected, exact], dtype)
    assert not any(each.any() for each in of_weights[:-1])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 2000])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "trained"])
def test_a_graph_follows_other_routing(kind, tokens):
    dtype = torch.bfloat16
    stacks = [random_stack(shape, "cuda", dtype, kind == "fp8") for shape in SHAPES]
    x, indices, weights = inputs_of("cuda", dtype, tokens)
    leaves = [w.to(dtype).requires_grad_() for _, w in stacks] if kind == "trained" else []
    first, second = map(Trained, leaves) if leaves else (stack for stack, _ in stacks)

    def step():
        y = experts(x, indices, weights, COUNT, first, Gate(), second)
        return gradients(y, leaves, x) if leaves else [y]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for low, high in (2, 3), (-1, COUNT + 1), (COUNT, COUNT + 1):
        indices.random_(low, high)
        graph.replay()
        assert_same(results, step())
    assert not any(result.any() for result in results)


def test_what_experts_cannot_do_raises():
    (first, _), (second, _) = (random_stack(shape, "cpu", torch.float32) for shape in SHAPES)
    x, indices, weights = inputs_of("cpu", torch.float32)
    given = {"x": x, "indices": indices, "weights": weights, "count": COUNT, "gate": Gate()}
    run = partial(experts, **given, first=first, second=second)
    for words, changed in {
        "must be int64 or int32": {"indices": indices.float()},
        "a matrix of .tokens, chosen.": {"indices": indices[0]},
        "the matrix of tokens is 3 x 24": {"x": x[:3]},
        "the matrix of weights is 19 x 2": {"weights": weights[:, :2]},
        "between 1 and 4096": {"count": 0},
        "not 'mish'": {"gate": Gate("mish")},
        "the input has 40 features": {"second": Stack(*first)},
        "there are 5 groups": {"first": Trained(torch.randn(4, 8, WIDTH))},
    }.items():
        with pytest.raises(ValueError, match=words):
            run(**changed)
    with pytest.raises(ValueError, match=r"no torch\.func"):
        torch.func.grad(lambda x: run(x=x).sum())(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(run(x=x.requires_grad_()).sum(), x, create_graph=True)
