"""Saving and loading whole models."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune as torch_prune
from torch.testing import assert_close

import thinly
from reference import assert_product, mlp
from thinly.checkpoint import describe, is_checkpoint
from zoo import (
    RECIPE,
    TOKENS,
    WIDTH,
    Zoo,
    blank_zoo,
    dense_zoo,
    masks,
    quantized_zoo,
    sparse_zoo,
    tokens,
)

DATA = Path(__file__).parents[1] / "data"


def on_meta(build):
    with torch.device("meta"):
        return build()


def assert_same(model, saved, device="cpu"):
    assert [type(m) for m in model.modules()] == [type(m) for m in saved.modules()]
    assert list(dict(model.named_parameters())) == list(dict(saved.named_parameters()))
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert thinly.report(model) == thinly.report(saved)
    if isinstance(model, Zoo):
        assert torch.equal(model(tokens(device=device)), saved(tokens(device=device)))


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
@pytest.mark.parametrize("start", ["dense", "meta", "converted"])
def test_every_layer_comes_back(tmp_path, device, dtype, name, start):
    saved, path = sparse_zoo().to(device, dtype), tmp_path / "new" / name
    thinly.save(saved, path, shard_bytes=4000)
    assert is_checkpoint(path)
    if start == "meta":
        model = blank_zoo().to(dtype)
    else:
        model = (Zoo() if start == "dense" else sparse_zoo(salt=3, shift=1)).to(device, dtype)
    modules = list(model.modules())
    report = thinly.load(model, str(path), device=device if start == "meta" else None)
    assert report == thinly.report(saved)
    assert list(model.modules()) == modules
    assert model.head.weight is model.embedding.weight
    assert model.mlp[0].recipe == model.activation.recipe == RECIPE
    assert_same(model, saved, device)


@pytest.mark.parametrize("name", ["version-1.safetensors", "version-1"])
def test_version_1_stays_readable(name):
    model, dense, expected = on_meta(Zoo), dense_zoo().half(), masks()
    thinly.load(model, DATA / name)
    for key in ("bitmask", "two_four", "block", "csr"):
        layer, twin = getattr(model, key), getattr(dense, key)
        assert torch.equal(layer.mask(), expected[key])
        x = torch.randn(3, layer.in_features).half()
        assert_product(layer(x), x, (twin.weight * expected[key]).t(), twin.bias)
    x = torch.randn(TOKENS, WIDTH).half()
    layer = dense.inputs
    assert_product(model.inputs(x), x * expected["inputs"], layer.weight.t(), layer.bias, True)
    assert torch.equal(model.outputs(x) != 0, expected["outputs"])
    assert model.head.weight is model.embedding.weight
    assert_same(model, sparse_zoo().half())


@pytest.mark.parametrize("name", ["version-2.safetensors", "version-2"])
def test_version_2_stays_readable(name):
    thinly.load(model := blank_zoo().half(), DATA / name)
    assert_same(model, quantized_zoo().half())
    layer = next(layer for layer in describe(DATA / name).layers if layer.name == "two_four")
    assert (layer.type, layer.dtype) == ("QuantizedSparseLinear", torch.float8_e4m3fn)
    # Values, bitmask, scales, bias and shape
    assert (layer.bytes, layer.dense_bytes) == (800 + 200 + 160 + 80 + 32, 3200 + 80)


def test_buffers_outside_the_state_dict_are_not_saved(tmp_path):
    model, path = sparse_zoo(), tmp_path / "model.safetensors"
    model.register_buffer("cache", torch.tensor(list(b"a private prompt")).byte(), persistent=False)
    thinly.save(model, path)
    assert b"a private prompt" not in path.read_bytes()
    with pytest.raises(ValueError, match="'scale' cannot be filled on the meta device"):
        thinly.load(on_meta(Zoo), path)


@pytest.mark.parametrize("masked", [(), ("weight", "bias")])
def test_a_mask_of_torch_comes_back(tmp_path, masked):
    saved, model, x = mlp(), mlp(), torch.randn(3, 16)
    thinly.prune(saved, thinly.Magnitude(0.5), include="0")
    torch_prune.l1_unstructured(saved[0], "bias", 0.5)
    torch_prune.l1_unstructured(saved[2], "weight", 0.5)
    for layer, name in ((layer, name) for layer in model[::2] for name in masked):
        torch_prune.random_unstructured(layer, name, 0.3)
    thinly.save(saved, tmp_path)
    thinly.load(model, tmp_path)
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert torch.equal(model[2].weight, saved[2].weight)
    assert torch.equal(model(x), saved(x))


def test_ctrl_c_waits_for_the_last_tensor(tmp_path, monkeypatch):
    thinly.save(saved := sparse_zoo(), tmp_path)
    model, copy_ = sparse_zoo(salt=3, shift=1), torch.Tensor.copy_

    def interrupting(target, source):
        signal.raise_signal(signal.SIGINT)
        return copy_(target, source)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(torch.Tensor, "copy_", interrupting)
        thinly.load(model, tmp_path)
    signal.signal(signal.SIGINT, before)
    assert_same(model, saved)


def test_an_earlier_optimizer_trains_the_loaded_weights_or_raises(tmp_path):
    thinly.prune(saved := mlp(), thinly.Magnitude(0.5))
    thinly.save(saved, tmp_path)
    model = mlp()
    for fits in (False, True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.inference_mode():
            thinly.load(model, tmp_path)
        model(torch.randn(3, 16)).sum().backward()
        if not fits:
            with pytest.raises(RuntimeError, match="no longer has"):
                optimizer.step()
    optimizer.step()
    assert_close(model[0].values, saved[0].values - 0.1 * model[0].values.grad)


def test_a_model_keeps_its_dtype_flags_and_unchanged_parameters(tmp_path):
    saved = sparse_zoo()
    saved.two_four.values.data[0] = 0
    thinly.save(saved, tmp_path)
    model = Zoo().double()
    model.block.requires_grad_(False)
    weight, memory = model.mlp[0].weight, model.mlp[0].weight.data_ptr()
    with torch.inference_mode():
        thinly.load(model, tmp_path)
    assert (model.mlp[0].weight is weight, weight.data_ptr()) == (True, memory)
    assert not model.block.values.requires_grad
    assert_same(model, saved.double())
    model(tokens()).square().sum().backward()
    assert model.two_four.values.grad[0].any(), "a kept weight that is zero still trains"

    before = [*model.parameters(), *model.buffers()]
    thinly.load(model, tmp_path)
    assert list(map(id, before)) == list(map(id, [*model.parameters(), *model.buffers()]))


def test_a_loaded_model_does_not_depend_on_the_file(tmp_path):
    path, model = tmp_path / "model.safetensors", blank_zoo()
    thinly.save(sparse_zoo(), path)
    thinly.load(model, path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(model, sparse_zoo())


CONVERSIONS = {
    "dense": lambda model: None,
    "pruned": lambda model: thinly.prune(model, thinly.Magnitude(0.7)),
    "quantised": lambda model: (
        thinly.prune(model, thinly.NM(2, 4)),
        thinly.quantize(model, "fp8"),
    ),
    "empty": lambda model: thinly.prune(model, thinly.Threshold(9)),
    "fused": lambda model: thinly.sparsify(model, thinly.Recipe("causal", "mvue", True), fuse=True),
    "half fused": lambda model: (
        thinly.sparsify(model, fuse=True),
        thinly.sparsify(model, include="0"),
    ),
}


@pytest.mark.parametrize("stored", CONVERSIONS)
@pytest.mark.parametrize("start", CONVERSIONS)
@pytest.mark.parametrize("meta", [False, True])
def test_any_conversion_replaces_any_other(tmp_path, stored, start, meta):
    saved, model = mlp(), mlp()
    CONVERSIONS[stored](saved)
    CONVERSIONS[start](model)
    thinly.save(saved, tmp_path)
    thinly.load(model.to("meta" if meta else "cpu"), tmp_path)
    assert_same(model, saved)
    assert getattr(model[0], "recipe", None) == getattr(saved[0], "recipe", None)


@pytest.mark.parametrize("start", [0, 1, 63])
def test_a_large_tensor_is_filled_to_its_edges_and_no_further(tmp_path, start):
    size, saved, model = 2**19 + 777, nn.Module(), nn.Module()
    saved.data = nn.Buffer(torch.randint(1, 256, (size,), dtype=torch.uint8))
    memory = torch.zeros(size + 128, dtype=torch.uint8)
    model.data = nn.Buffer(memory[start : start + size])
    thinly.save(saved, tmp_path)
    thinly.load(model, tmp_path)
    assert torch.equal(memory, nn.functional.pad(saved.data, (start, 128 - start)))


def test_tensors_of_every_dtype_and_size_are_found_in_the_file(tmp_path):
    saved, model = nn.Module(), nn.Module()
    kinds = "bool uint8 int16 int32 int64 float8_e4m3fn float16 bfloat16 float32 float64"
    for kind in kinds.split():
        for shape in (), (0, 2), (3,), (2, 1, 5):
            tensor = torch.randint(9, shape).to(getattr(torch, kind))
            saved.register_buffer(f"{kind}_{len(shape)}", tensor)
            model.register_buffer(f"{kind}_{len(shape)}", torch.zeros_like(tensor))
    thinly.save(saved, tmp_path)
    thinly.load(model, tmp_path)
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_layer_too_large_to_be_dense(tmp_path):
    side = 1_000_000
    offsets, columns = torch.arange(side + 1) // 1000, torch.arange(1000) * 999
    layer = thinly.SparseLinear.from_csr((side, side), offsets, columns, torch.randn(1000))
    thinly.save(nn.Sequential(layer), tmp_path)
    for first in (nn.Linear(side, side, False, "meta"), thinly.SparseLinear(side, side, False)):
        thinly.load(model := nn.Sequential(first), tmp_path)
        assert_close(model[0].state_dict(), layer.state_dict())
    assert describe(tmp_path).layers[0].dense_bytes == 4 * side**2


def test_the_checkpoint_decides_what_is_tied(tmp_path):
    def pair(tied):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        if tied:
            model[1].weight = model[0].weight
        return model

    for tied in (True, False):
        thinly.save(saved := pair(tied), tmp_path)
        thinly.load(model := pair(not tied), tmp_path)
        assert (model[0].weight is model[1].weight) == tied
        assert_same(model, saved)


def test_a_layer_under_two_names(tmp_path):
    saved, model = (nn.Sequential(*[nn.Linear(8, 8)] * 2) for _ in range(2))
    thinly.prune(saved, thinly.Magnitude(0.5))
    thinly.save(saved, tmp_path)
    thinly.load(model, tmp_path)
    assert_same(model, saved)
    assert [layer.name for layer in describe(tmp_path).layers] == ["0"]
    apart = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    thinly.prune(apart, thinly.Magnitude(0.5))
    thinly.save(apart, tmp_path)
    with pytest.raises(ValueError, match="are one in the model, but differ"):
        thinly.load(model, tmp_path)


def test_wrappers_are_no_part_of_a_name(tmp_path):
    saved = nn.Sequential(mlp(out=16), mlp())
    thinly.prune(saved, thinly.Magnitude(0.5))
    wrapped = nn.Sequential(checkpoint_wrapper(saved[0]), nn.DataParallel(saved[1]))
    thinly.save(torch.compile(wrapped, backend="eager"), tmp_path)
    thinly.load(model := nn.Sequential(mlp(out=16), mlp()), tmp_path)
    assert_same(model, saved.cpu())


class Odd(nn.Module):
    """Views of one allocation, a broadcast buffer, a recurrent layer and extra state."""

    def __init__(self, state=None):
        super().__init__()
        memory, self.state = torch.randn(4, 6), state
        self.whole, self.part = nn.Parameter(memory), nn.Parameter(memory[1:].t())
        self.register_buffer("broadcast", torch.randn(1).expand(3))
        self.rnn, self.norm = nn.GRU(4, 4), nn.BatchNorm1d(4)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state
        assert not isinstance(state, str), "refused"


@pytest.mark.parametrize("state", [{"epoch": [3]}, torch.arange(3)], ids=["json", "tensor"])
@pytest.mark.parametrize("meta", [False, True])
def test_other_kinds_of_state(tmp_path, state, meta):
    saved, model, x = Odd(state), on_meta(Odd) if meta else Odd(), torch.randn(2, 4)
    thinly.save(saved, tmp_path)
    thinly.load(model, tmp_path)
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.rnn(x)[0], saved.rnn(x)[0])


def test_extra_state_that_is_refused_changes_nothing(tmp_path):
    thinly.save(Odd("text"), tmp_path)
    model = Odd(5)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(AssertionError, match="refused"):
        thinly.load(model, tmp_path)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_describe_agrees_with_the_model():
    contents, model = describe(DATA / "version-1"), sparse_zoo().half()
    assert contents.version == 1
    assert contents.bytes == sum(map(os.path.getsize, DATA.glob("version-1/*.safetensors")))
    fields = ("name", "format", "sparsity", "bytes")
    assert [[getattr(layer, key) for key in fields] for layer in contents.layers] == [
        [getattr(layer, key) for key in fields] for layer in thinly.report(model).layers
    ]
    csr = next(layer for layer in contents.layers if layer.name == "csr")
    assert (csr.type, csr.out_features, csr.in_features) == ("SparseLinear", 10, 300)
    assert (csr.dtype, csr.dense_bytes) == (torch.float16, 2 * 3010)
    assert [layer.name for layer in contents.layers if layer.fuse] == ["mlp.0", "mlp.2"]
