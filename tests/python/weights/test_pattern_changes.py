"""A pattern that changes, or is reached past its layer, never leaves a wrong number."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import thinly
from layer_kinds import mask_of
from layer_reference import check_layer
from patterns import layer_and_twin
from reference import assert_product
from thinly.weights import buffers, derived

KINDS = ["csr", "bitmask", "2:4", "block"]

CALLS = {
    "plain": lambda layer, x: layer(x),
    "frozen": lambda layer, x: layer.requires_grad_(False)(x),
    "autocast": lambda layer, x: torch.autocast(x.device.type, torch.bfloat16)(layer)(x),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "compiled": lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True)(x),
}


def layer_of(kind, device="cpu", share=1.0):
    return layer_and_twin(kind, 32, 256, device, mask=mask_of(kind, 32, 256, share))


@pytest.mark.parametrize("share", [1, 2])
@pytest.mark.parametrize("call", CALLS)
def test_a_new_mask_before_backward_always_raises(device, call, share):
    torch.compiler.reset()
    layer, x = layer_of("bitmask", device)[0], torch.randn(4, 256, device=device).requires_grad_()
    for with_another_forward in False, True:
        stale = CALLS[call](layer, x)
        layer.update_mask(mask_of("bitmask", 32, 256, share ** (1 + with_another_forward)))
        fresh = CALLS[call](layer, x) if with_another_forward else 0
        with pytest.raises(RuntimeError, match=r"inplace operation|Recomputed values"):
            (stale + fresh).sum().backward()
    x.grad = None
    CALLS[call](layer, x).sum().backward()
    assert_close(x.grad, layer.to_dense().weight.sum(0).expand(4, -1), atol=0.01, rtol=0.01)


def test_nested_checkpoints_go_on_after_a_new_mask(device):
    layer, x = layer_of("bitmask", device)[0], torch.randn(4, 256, device=device).requires_grad_()
    layer.update_mask(mask_of("bitmask", 32, 256))
    checkpoint(CALLS["reentrant"], layer, x, use_reentrant=True).sum().backward()
    assert_product(x.grad, x.new_ones(4, 32), layer.to_dense().weight)


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_through_data_is_seen(device, kind):
    (layer, twin, mask), (other, new, new_mask) = layer_of(kind, device), layer_of(kind, device)
    x = torch.randn(70, 256, device=device)
    check_layer(layer, twin.weight, mask, x)
    for ours, theirs in zip(
        *([*m.parameters(), *m.buffers()] for m in (layer, other)), strict=True
    ):
        ours.data.copy_(theirs)
    check_layer(layer, new.weight, new_mask, x)


RAW_WRITES = {
    "copy_": lambda ours, theirs: ours.copy_(theirs),
    "data": lambda ours, theirs: ours.data.copy_(theirs),
    "detached": lambda ours, theirs: ours.detach().copy_(theirs),
    "index": lambda ours, theirs: ours.__setitem__(..., theirs),
    "view": lambda ours, theirs: ours.view(-1)[:].copy_(theirs.flatten()),
}


def overwrite(layer, other, write):
    layer.values.data.copy_(other.values)
    for ours, theirs in zip(layer.buffers(), other.buffers(), strict=True):
        RAW_WRITES[write](ours, theirs)


@pytest.mark.parametrize("write", RAW_WRITES)
@pytest.mark.parametrize("kind", ["csr", "block"])
def test_a_write_renews_a_captured_layers_forms_with_no_call(monkeypatch, kind, write):
    monkeypatch.setattr(buffers, "_UNCOMPARED", {"cpu"})
    layer, other = layer_of(kind)[0], layer_of(kind)[0]
    for each in layer, other:
        each(torch.randn(70, 256, requires_grad=True)).sum().backward()
    ours, theirs = (derived(each._pattern().first) for each in (layer, other))
    ours.users.note_capture(layer.values, through_twin=False)
    assert any(not torch.equal(form, theirs._forms[n]) for n, form in ours._forms.items())
    overwrite(layer, other, write)
    assert_close(ours._forms, theirs._forms)


def test_a_gpus_buffers_behave_as_plain_tensors(monkeypatch, tmp_path):
    monkeypatch.setattr(buffers, "_UNCOMPARED", {"cpu"})
    torch.compiler.reset()
    layer, twin, mask = layer_of("csr")
    with torch.inference_mode():
        copies = [layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    thinly.save(nn.Sequential(layer), tmp_path)
    for start in layer_of("csr")[0], nn.Linear(256, 32):
        thinly.load(nn.Sequential(start), tmp_path)
        copies.append(start)
    for each in copies:
        assert torch.equal(each.to_dense().weight, twin.weight)
        version = each._pattern().columns._version
        each.column_indices.data.add_(0)
        assert each._pattern().columns._version > version
    assert {type(tensor) for tensor in layer.state_dict().values()} == {torch.Tensor}
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    check_layer(layer, twin.weight, mask, torch.randn(7, 256), compiled)


@pytest.mark.parametrize("share", [1, 2])
def test_a_change_under_inference_mode_still_trains(share):
    layer, other = layer_of("bitmask")[0], layer_of("bitmask", share=share**2)[0]
    for change in (
        lambda: layer.update_mask(mask_of("bitmask", 32, 256, share)),
        lambda: layer.load_state_dict(other.state_dict()),
    ):
        with torch.inference_mode():
            change()
        check_layer(layer, layer.to_dense().weight, layer.mask(), torch.randn(5, 256))
        assert not any(t.is_inference() for t in (*layer.parameters(), *layer.buffers()))
    with torch.inference_mode():
        (empty := thinly.SparseLinear(256, 32)).load_state_dict(other.state_dict())
    assert torch.equal(empty.to_dense().weight, other.to_dense().weight)


@pytest.mark.parametrize("kind", ["csr", "bitmask", "block"])
def test_one_compiled_graph_serves_any_count(kind):
    torch.compiler.reset()
    layer, x = layer_of(kind)[0], torch.randn(5, 256)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for share in 1, 1.2, 1.4, 1.6, 1.8:
        layer.update_mask(mask := mask_of(kind, 32, 256, share))
        layer.values.data.normal_()
        with torch._dynamo.config.patch(recompile_limit=2):
            check_layer(layer, layer.to_dense().weight, mask, x, compiled)


@pytest.mark.parametrize("kind", KINDS)
def test_selective_checkpointing_of_a_fresh_layer(device, kind):
    layer, twin, mask = layer_of(kind, device)

    def call(x):
        contexts = create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
        return checkpoint(layer, x, use_reentrant=False, context_fn=lambda: contexts)

    check_layer(layer, twin.weight, mask, torch.randn(70, 256, device=device), call)


def test_a_write_to_the_weight_is_an_error():
    layer, twin, _ = layer_of("bitmask")
    for write in (
        lambda: setattr(layer, "weight", twin.weight),
        lambda: setattr(layer.weight, "requires_grad", False),
        lambda: setattr(layer.weight, "data", twin.weight),
        lambda: layer.weight.requires_grad_(False),
        lambda: layer.weight.__setitem__(0, 0),
        lambda: nn.init.zeros_(layer.weight),
    ):
        with pytest.raises(AttributeError, match="no dense weight"):
            write()
    assert (layer.weight.shape, layer.weight.requires_grad) == ((32, 256), True)


def test_parametrizations_are_refused_before_any_harm():
    model, x = nn.Sequential(layer_of("bitmask")[0]), torch.randn(3, 256)
    expected = model(x)
    with pytest.raises(ValueError, match="neither deleted nor parametrized"):
        parametrizations.weight_norm(model[0], "values", dim=None)
    parametrize.register_parametrization(model[0], "bias", nn.Identity())
    with pytest.raises(ValueError, match="remove the parametrization"):
        thinly.densify(model)
    assert torch.equal(copy.deepcopy(model)(x), expected)


def test_torchs_own_mask_on_the_values():
    model, x = nn.Sequential(layer_of("bitmask")[0]), torch.randn(3, 256)
    prune.l1_unstructured(model[0], "values", 0.5)
    model[0].values_orig.data.normal_()
    dense = model[0].to_dense()
    assert_product(model(x), x, dense.weight.t(), dense.bias)
    model.load_state_dict(model.state_dict())
    for change in lambda: model[0].update_mask(torch.ones(32, 256)), lambda: thinly.densify(model):
        with pytest.raises(ValueError, match="pruning hook"):
            change()
    assert "torch.nn.utils.prune" in str(thinly.prune(model, thinly.Magnitude(0.9)).skipped)
    assert_product(model(x), x, dense.weight.t(), dense.bias)


@pytest.mark.parametrize("convert", [thinly.sparsify, thinly.prune])
def test_tracers_name_the_remedy(convert, monkeypatch):
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(4, 16)
    convert(model)
    jit = [lambda model: torch.jit.trace(model, x)] if hasattr(torch.jit, "trace") else []
    for trace in torch.fx.symbolic_trace, *jit:
        with pytest.raises(ValueError, match="densify"):
            trace(model)
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    with pytest.raises(ValueError, match=r"ONNX.*densify"):
        torch.export.export(model, (x,))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_holds_its_part_of_the_matrix(kind, dim):
    layer, _, _ = layer_of(kind)
    part = layer._pattern().shard(dim, 16, 32)
    assert part.format == layer.format
    assert torch.equal(part.mask(), layer.mask().narrow(dim, 16, 16))
    if kind == "block" or (kind == "2:4" and dim == 1):
        with pytest.raises(ValueError, match="cut through"):
            layer._pattern().shard(dim, 2, 32)


def test_running_out_of_memory_is_one_plain_error(device, capfd):
    layer = thinly.SparseLinear(1, 2**20, False, device)
    with pytest.raises(torch.OutOfMemoryError, match="use fewer tokens"):
        layer(torch.zeros(1, 1, device=device).expand(2**30, 1))
    assert capfd.readouterr().err == ""


def captured(layer):
    x, graph, stream = torch.randn(8, 256).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.no_grad():
        layer(x)
    with torch.cuda.graph(graph, stream=stream), torch.no_grad():
        y = layer(x)
    return graph, x, y


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_follows_a_load_or_the_load_is_refused(kind, tmp_path):
    model, other, larger = (nn.Sequential(layer_of(kind, "cuda", s)[0]) for s in (1, 1, 1.5))
    graph, x, y = captured(model)
    thinly.save(other, tmp_path / "other")
    thinly.load(model, tmp_path / "other")
    if kind != "2:4":
        thinly.save(larger, tmp_path / "larger")
        with pytest.raises(ValueError, match="CUDA graph"):
            thinly.load(model, tmp_path / "larger")
    graph.replay()
    assert_product(y, x, other[0].to_dense().weight.t(), other[0].bias, rounded_first=True)


@pytest.mark.gpu
@pytest.mark.parametrize("write", RAW_WRITES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_follows_a_write_to_the_buffers(kind, write):
    layer, other = layer_of(kind, "cuda")[0], layer_of(kind, "cuda")[0]
    graph, x, y = captured(layer)
    overwrite(layer, other, write)
    graph.replay()
    assert_product(y, x, other.to_dense().weight.t(), layer.bias, rounded_first=True)
