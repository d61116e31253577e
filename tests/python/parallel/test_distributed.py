"""Layers with 2:4 weights under FSDP2: when they are converted, what they keep, and fusion."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinly
from ranks import on_two_ranks
from reference import mlp

assert_close = torch.testing.assert_close


def seeded_model(seed=0):
    # Shards of 50 rows cut through tiles.
    torch.manual_seed(seed)
    return mlp(width=16, hidden=100, out=10).double()


def batch():
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(5), dtype=torch.float64)


def train(model, optimizer, x):
    for _ in range(3):
        (model(x) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def with_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    thinly.masked_decay(model, optimizer, 0.1)
    return model, optimizer


def sharded(convert_first):
    model, mesh = seeded_model(), init_device_mesh("cpu", (2,))
    if convert_first:
        thinly.sparsify(model)
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    if not convert_first:
        assert thinly.sparsify(model).skipped == {}
    return model


def check_fsdp(rank):
    for convert_first, masked in ((True, False), (False, True)):
        thinly.sparsify(single := seeded_model())
        single, single_optimizer = with_optimizer(single)
        model, optimizer = with_optimizer(sharded(convert_first))
        x, first_mask = batch().chunk(2)[rank], model[0].mask()

        train(single, single_optimizer, batch())
        train(model, optimizer, x)
        assert torch.equal(model[0].mask(), single[0].mask())
        assert not torch.equal(model[0].mask(), first_mask)
        assert_close(model[0].to_dense().weight, single[0].to_dense().weight)

        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            model(x.clone().requires_grad_())
        assert sum(t.numel() for t in saved if t.dtype is torch.uint8) == 2 * 13 * 2 * 8, (
            "only bitmasks"
        )

        thinly.densify(single, masked=masked)
        thinly.densify(model, masked=masked)
        assert isinstance(model[0], FSDPModule)
        assert not isinstance(model[0], thinly.SemiSparseLinear)
        train(single, single_optimizer, batch())
        train(model, optimizer, x)
        whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
        assert_close(whole, dict(single.state_dict()))


def check_fused_fsdp(rank):
    mesh = init_device_mesh("cpu", (2,))
    single, whole, by_layer = seeded_model(), seeded_model(), seeded_model()
    for model in (single, whole, by_layer):
        thinly.sparsify(model, fuse=True)
    fully_shard(by_layer[0], mesh=mesh)
    train(*with_optimizer(single), batch())
    for model in (whole, by_layer):
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
        assert thinly.report(model).layers[0].fused == (model is whole)
        train(*with_optimizer(model), batch().chunk(2)[rank])
        assert_close(model[0].weight.full_tensor(), single[0].weight)


def check_switching_recipes(rank):
    """Both ranks see one batch and one seed, since FP8's scales and the samples depend on them."""
    models = single, replicated, in_shards = [seeded_model() for _ in range(3)]
    fully_shard(in_shards, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    wrapped = single, DistributedDataParallel(replicated), in_shards
    for operand in "weights", "activations", "none":
        for model in models:
            thinly.sparsify(model, thinly.Recipe("magnitude", "mvue", True, operand), fuse=True)
        if operand == "weights":
            runs = [with_optimizer(model) for model in wrapped]
        for run in runs:
            torch.manual_seed(1)
            train(*run, batch())
        assert_close(list(replicated.parameters()), list(single.parameters()))
        assert_close([p.full_tensor() for p in in_shards.parameters()], list(single.parameters()))


def check_fsdp_with_and_without_fusion(rank):
    check_fsdp(rank)
    check_fused_fsdp(rank)
    check_switching_recipes(rank)


def test_fsdp_trains_exports_and_finishes_dense(tmp_path):
    on_two_ranks(check_fsdp_with_and_without_fusion, tmp_path)
