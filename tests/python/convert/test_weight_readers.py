"""Modules that multiply by a layer's weight without calling the layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import thinly
from reference import tile_mask

CONVERSIONS = {
    "sparsify": thinly.sparsify,
    "prune": lambda model: thinly.prune(model, thinly.Transposable()),
}


@pytest.fixture(params=CONVERSIONS)
def convert(request):
    return CONVERSIONS[request.param]


def masked_twin(model):
    twin = copy.deepcopy(model).double()
    for layer in twin.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= tile_mask(layer.weight)
    return twin


def assert_same_gradient(layer, twin):
    if isinstance(layer, thinly.SparseLinear):
        layer.values.data = layer.values.grad
        assert_near(layer.to_dense().weight, twin.weight.grad * layer.mask())
    else:
        assert_near(layer.weight.grad, twin.weight.grad)


def assert_near(found, expected):
    assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


def multiply(layer, x):
    return x @ layer.weight.T


READS = {
    "attribute": lambda self, x: F.linear(x, self.inner[0].weight, self.inner[0].bias),
    "free function": lambda self, x: multiply(self.inner[0], x),
    "stacked": lambda self, x: x @ torch.stack([each.weight for each in self.inner]).mT,
    "sliced": lambda self, x: x[:, :5] @ self.inner[0].weight[:, :5].t(),
    "by name": lambda self, x: x @ self.get_parameter("inner.0.weight").t(),
    "own parameters": lambda self, x: F.linear(x, *self.inner[0].parameters()),
    "all parameters": lambda self, x: x @ dict(self.named_parameters())["inner.0.weight"].t(),
    "Function": lambda self, x: Product.apply(x, self.inner[0].weight),
    "recomputed": lambda self, x: checkpoint(multiply, self.inner[0], x, use_reentrant=False),
    "reentrant": lambda self, x: checkpoint(multiply, self.inner[0], x, use_reentrant=True),
}


def reader(forward):
    model = type("Reader", (nn.Module,), {"forward": forward})()
    model.inner = nn.ModuleList([nn.Linear(12, 8)])
    return model


@pytest.mark.parametrize("way", READS)
def test_every_way_of_reading_gets_the_masked_weight(convert, way):
    model, x = reader(READS[way]), torch.randn(5, 12, requires_grad=True)
    twin, wide = masked_twin(model), x.detach().double().requires_grad_()
    assert convert(model).skipped == {}
    if convert is not thinly.sparsify and "parameters" in way:
        # A pruned layer's Parameter is `values`, which no dense product accepts.
        with pytest.raises((KeyError, RuntimeError)):
            model(x)
        return
    y, expected = model(x), twin(wide)
    assert_near(y, expected)
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_near(x.grad, wide.grad)
    assert_same_gradient(model.inner[0], twin.inner[0])
    assert thinly.report(model).layers[0].kernel == "expand"


def test_a_branch_is_right_when_it_runs_and_costs_nothing_before(convert):
    def forward(self, x):
        layer = self.inner[0]
        return layer(x.to(layer.weight.dtype)) if len(x) > 1 else multiply(layer, x) + layer.bias

    model, x = reader(forward), torch.randn(5, 12)
    expected = masked_twin(model)(x.double())
    convert(model)
    assert_near(model(x), expected)
    assert "reads" not in (thinly.report(model).layers[0].reason or "")
    assert_near(model(x[:1]), expected[:1])
    assert "forward reads its weight" in thinly.report(model).layers[0].reason


def test_hooks_get_the_parameter_and_writes_reach_it():
    def forward(self, x):
        self.inner[0].weight.data[0].zero_()
        with torch.no_grad():
            self.inner[0].weight.mul_(2)
        return self.inner[0](x)

    model, seen = reader(forward), []
    weight = model.inner[0].weight
    expected = (2 * weight.detach()).index_fill(0, torch.tensor(0), 0)
    thinly.sparsify(model)
    model.inner[0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight))
    model(torch.randn(5, 12))
    assert seen[0] is weight
    assert torch.equal(weight, expected)
    thinly.prune(model)
    with pytest.raises(TypeError, match="no dense weight to change"):
        model(torch.randn(5, 12))


@pytest.mark.parametrize(
    "method",
    [
        *(READS[way] for way in ("attribute", "free function", "sliced", "Function")),
        lambda self, x: torch.einsum("ti,oi->to", x, self.inner[0].weight.to(x.dtype)),
        lambda self, x: x @ self.inner[0].weight.mT.contiguous(),
    ],
)
def test_a_product_in_another_method_is_masked_too(convert, method):
    model, x = reader(None), torch.randn(5, 12)
    type(model).encode = method
    twin = masked_twin(model)
    convert(model)
    y, expected = model.encode(x), twin.encode(x.double())
    assert_near(y, expected)
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradient(model.inner[0], twin.inner[0])
    assert thinly.report(model).layers[0].kernel == "expand"


def test_bookkeeping_in_such_a_method_gets_the_parameter():
    class Model(nn.Sequential):
        def fit(self, x):
            self.start = self[0].weight.detach().clone()
            self.optimizer = torch.optim.SGD([self[0].weight], 0.5)
            self.other = nn.Linear(12, 8)
            self.other.weight = self[0].weight
            self[0].weight.square().sum().backward()
            self.optimizer.step()
            return next(self.parameters())

        def without_data(self):
            return self[0].weight

    model = Model(nn.Linear(12, 8))
    weight, start = model[0].weight, model[0].weight.detach().clone()
    thinly.sparsify(model)
    assert model.fit(torch.randn(5, 12)) is model.without_data() is model.other.weight is weight
    assert model.optimizer.param_groups[0]["params"][0] is weight
    assert torch.equal(model.start, start)
    assert torch.equal(weight.grad, 2 * start)
    assert not weight.any()


def test_a_weight_that_is_also_kept_in_a_list_is_skipped(convert):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.weights = [model[0].weight]
    assert "Sequential.weights holds its weight" in convert(model).skipped["0"]


def encoder():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(block, 2)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("first", [0, 1])
def test_torchs_encoder_is_right_on_all_its_paths(device, convert, first):
    model, x = encoder().to(device), torch.randn(3, 6, 16, device=device)
    twin = copy.deepcopy(model).double()
    twin.layers[first:].load_state_dict(masked_twin(model.layers[first:]).state_dict())
    report = convert(model.layers[first:])
    assert len(report.layers) == 3 * (2 - first)
    assert report.layers[0].kernel == "expand"

    y, expected = model(x), twin(x.double())
    assert_near(y, expected)
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [4], [2]], device=device)
    with torch.no_grad():
        assert_near(model.eval()(x), expected)
        found = model(x, src_key_padding_mask=padding)
        assert_near(found[~padding], twin(x.double(), src_key_padding_mask=padding)[~padding])
    for output in (y, expected):
        output[..., 0].square().sum().backward()
    assert_same_gradient(model.layers[1].self_attn.out_proj, twin.layers[1].self_attn.out_proj)


def test_layers_put_in_by_hand_are_right():
    block, x = encoder().layers[0].eval(), torch.randn(3, 6, 16)
    twin = masked_twin(block)
    attention, mask = block.self_attn, tile_mask(block.linear2.weight)
    attention.out_proj = thinly.SemiSparseLinear.from_dense(attention.out_proj)
    block.linear1 = thinly.SemiSparseLinear.from_dense(block.linear1)
    block.linear2 = thinly.SparseLinear.from_dense(block.linear2, mask)
    with torch.no_grad():
        assert_near(block(x), twin(x.double()))


def test_a_compiled_reader_is_right(convert):
    model, x = reader(READS["attribute"]), torch.randn(5, 12)
    twin = masked_twin(model)
    convert(model)
    y, expected = torch.compile(model, backend="aot_eager", fullgraph=True)(x), twin(x.double())
    assert_near(y, expected)
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradient(model.inner[0], twin.inner[0])


@pytest.mark.parametrize(
    ("forward", "converts"),
    [
        (lambda self, x: x @ self.weight.T + self.bias, True),
        (lambda self, x: F.linear(x, self.weight, self.bias), True),
        (lambda self, x: torch.matmul(x, self.weight.t()) + self.bias, True),
        (lambda self, x: x @ self.weight.T, False),
        (lambda self, x: x @ self.weight + self.bias, False),
        (lambda self, x: F.linear(x.detach(), self.weight, self.bias), False),
        (lambda self, x: F.linear(x, self.weight, self.bias) if self.training else x, False),
        (lambda self, x: F.linear(x, self.weight, self.bias) if len(x) < 9 else x, False),
    ],
)
def test_an_own_forward_converts_only_if_it_is_the_plain_product(convert, forward, converts):
    model = nn.Sequential(type("Own", (nn.Linear,), {"forward": forward})(8, 8))
    assert bool(convert(model).layers) == converts
