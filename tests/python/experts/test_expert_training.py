"""Training sparse experts: decay, optimizers, distillation, compilers and ranks."""

import copy
import functools

import pytest
import torch

import thinly
from ranks import on_two_ranks
from thinly.parallel import whole

hf = pytest.importorskip("transformers")

from expert_models import (  # noqa: E402
    KEYS,
    close,
    experts,
    ids,
    laid_out_as,
    masks_of,
    moe,
    routed,
    twin_of,
)

LAYOUTS = pytest.mark.parametrize("family", ["Mixtral", "GptOss"])


def convert(model, how):
    if how == "sparsify":
        return thinly.sparsify(model)
    thinly.prune(model, thinly.NM(2, 4))
    return thinly.quantize(model, "fp8") if how == "quantize" else None


def step(module, optimizer, call):
    optimizer.zero_grad()
    module(*call).square().mean().backward()
    optimizer.step()


@LAYOUTS
@pytest.mark.parametrize("inner", [40, 21])
def test_masked_decay(family, inner, device):
    module = experts(family, device, intermediate_size=inner)
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    thinly.masked_decay(module, optimizer, 0.25)
    before = copy.deepcopy(module)
    thinly.sparsify(module)
    masks = masks_of(module)
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for key in KEYS:
        kept = laid_out_as(masks[key], before, key).to(device)
        close(getattr(module, key), getattr(before, key) * torch.where(kept, 1, 0.75), 1e-6)


@LAYOUTS
def test_recipes_switch_in_place_and_end_in_a_pruned_model(family):
    dense, call = experts(family), routed()
    module = copy.deepcopy(dense)
    parameters = list(module.named_parameters())
    report = thinly.sparsify(module, thinly.Recipe(operand="none"))
    assert {layer.format for layer in report.layers} == {"dense"}
    assert torch.equal(module(*call), dense(*call))
    report = thinly.sparsify(module, thinly.Recipe("signed", "mvue"))
    assert all("experts run without MVUE" in layer.reason for layer in report.layers)
    assert [(name, id(p)) for name, p in module.named_parameters()] == [
        (name, id(p)) for name, p in parameters
    ]
    expected, masks = module(*call), masks_of(module)
    close(expected, twin_of(dense, masks)(call[0].double(), call[1], call[2].double()))
    thinly.prune(module)
    assert all(torch.equal(mask, masks[key]) for key, mask in masks_of(module).items())
    close(module(*call), expected)


@LAYOUTS
def test_fine_tuning_equals_that_of_a_masked_twin(family):
    dense, call = experts(family), routed()
    module, wide = copy.deepcopy(dense), (call[0].double(), call[1], call[2].double())
    optimizer, stale = (torch.optim.SGD(module.parameters(), 0.1, 0.9) for _ in range(2))
    twin = twin_of(dense, {})
    theirs = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    for done in range(3):
        if done == 1:
            thinly.prune(module, thinly.NM(2, 4), optimizer=optimizer)
        if done == 2:
            module.down_proj.update_mask(thinly.NM(2, 4)(torch.rand(128, 40)), optimizer)
        for key, mask in masks_of(module).items():
            parameter, kept = getattr(twin, key), laid_out_as(mask, twin, key)
            parameter.detach().mul_(kept)
            theirs.state[parameter]["momentum_buffer"].mul_(kept)
        hooks = [
            getattr(twin, key).register_hook(laid_out_as(mask, twin, key).mul)
            for key, mask in masks_of(module).items()
        ]
        step(module, optimizer, call)
        step(twin, theirs, wide)
        for hook in hooks:
            hook.remove()
    with pytest.raises(RuntimeError, match="a Parameter that the model no longer has"):
        stale.step()
    thinly.densify(module)
    for ours, expected in zip(module.parameters(), twin.parameters(), strict=True):
        close(ours, expected)


def test_a_mask_cannot_change_before_backward():
    convert(module := experts("Mixtral"), "prune")
    y = module(*routed())
    module.down_proj.update_mask(thinly.NM(2, 4)(torch.rand(128, 40)))
    with pytest.raises(RuntimeError, match="between forward and backward"):
        y.sum().backward()


def test_distil_trains_the_experts(device):
    teacher = moe("Mixtral", device)
    thinly.prune(model := copy.deepcopy(teacher), thinly.NM(2, 4), include="*.experts")
    masks = masks_of(model)
    losses = thinly.distil(model, teacher, [ids(device, (2, 16))], steps=12, rate=0.01)
    assert losses[-1] < 0.5 * losses[0]
    assert all(torch.equal(mask, masks[name]) for name, mask in masks_of(model).items())


@pytest.mark.parametrize(
    ("family", "how"), [("Mixtral", "prune"), ("GptOss", "sparsify"), ("GptOss", "quantize")]
)
def test_compiled_equals_eager(family, how, device):
    torch.compiler.reset()
    convert(module := experts(family, device), how)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for tokens in (7, 20):
        x, indices, shares = routed(tokens, device)
        inputs = [x.requires_grad_(), shares.requires_grad_(), *module.parameters()]
        results = [each(x, indices, shares) for each in (compiled, module)]
        gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in results]
        for pair in (results, *zip(*gradients, strict=True)):
            close(*pair, 1e-6)
    with torch.no_grad():
        close(compiled(x, indices, shares), module(x, indices, shares), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["prune", "quantize", "sparsify"])
def test_a_cuda_graph_follows_the_routing(how):
    convert(module := experts("GptOss", "cuda").bfloat16(), how)
    call, other = (routed(13, "cuda", torch.bfloat16) for _ in range(2))
    with torch.no_grad():
        expected, graph = module(*other), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = module(*call)
        for old, new in zip(call, other, strict=True):
            old.copy_(new)
        graph.replay()
    assert torch.equal(y, expected)


def check_ranks(folder, dense, rank):
    from torch.distributed.checkpoint import state_dict as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    mesh, calls = init_device_mesh("cpu", (2,)), [routed(count=3) for _ in range(2)]
    both = [torch.cat(parts) for parts in zip(*calls, strict=True)]
    for how, is_late in ("prune", False), ("sparsify", False), ("sparsify", True):
        alone, module = copy.deepcopy(dense), copy.deepcopy(dense)
        convert(alone, how)
        for action in (convert, lambda m, _: fully_shard(m, mesh=mesh))[:: -1 if is_late else 1]:
            action(module, how)
        for each, call in ((alone, both), (module, calls[rank])):
            optimizer = torch.optim.SGD(each.parameters(), 0.1, 0.9)
            thinly.masked_decay(each, optimizer, 0.5)
            for _ in range(2):
                step(each, optimizer, call)
        for ours, theirs in zip(module.parameters(), alone.parameters(), strict=True):
            close(whole(ours), theirs)

        thinly.save(module, folder / how)
        thinly.load(loaded := copy.deepcopy(dense), folder / how)
        close(loaded(*both), alone(*both))
        options = dcp.StateDictOptions(full_state_dict=True)
        convert(fresh := copy.deepcopy(dense), how)
        state = dcp.get_model_state_dict(module, options=options)
        dcp.set_model_state_dict(fully_shard(fresh, mesh=mesh), state, options=options)
        close(fresh(*both), alone(*both))

    thinly.densify(module)
    thinly.densify(alone)
    close(module(*both), alone(*both))

    # Under `param_dtype`, the mask that trains is the one that is saved.
    module = copy.deepcopy(dense)
    module.down_proj.data = 1 + torch.rand(module.down_proj.shape) / 16
    thinly.sparsify(module)
    unrounded = masks_of(module)["down_proj"]
    expected = masks_of(copy.deepcopy(module).bfloat16())["down_proj"]
    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        module(both[0].requires_grad_(), *both[1:]).sum().backward()
    assert torch.uint8 not in {tensor.dtype for tensor in saved}, "a packed copy was kept"
    thinly.save(module, folder / "narrow")
    thinly.load(loaded, folder / "narrow")
    assert not torch.equal(unrounded, expected)
    assert all(torch.equal(masks_of(each)["down_proj"], expected) for each in (module, loaded))


def test_two_ranks_under_fsdp2_equal_one_process(tmp_path):
    # The shards are unequal, and those of the values cut through an expert.
    dense = experts("GptOss", num_local_experts=3)
    on_two_ranks(functools.partial(check_ranks, tmp_path, dense), tmp_path)
