"""MLPs under each recipe, forward and backward in bf16, with all packing and quantising counted."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.checks import check_alike, check_product
from thinly.bench.dense_fp8 import fp8_copy
from thinly.bench.passes import Passes
from thinly.bench.workloads import VIT_SHAPE, SwiGlu, vit_mlp
from thinly.layers.semi_sparse_activation import SemiSparseActivationLinear
from thinly.ops import tile
from thinly.recipe import Recipe

_FUSED = {
    "fused": Recipe(),
    "fused, MVUE": Recipe(weight_grad="mvue"),
    "fused, MVUE, FP8": Recipe(weight_grad="mvue", fp8=True),
}
_GOALS = {
    "ViT-L, fused": (1.28, 1.40),
    "ViT-L, fused, MVUE, FP8": (1.55, 1.9),
    "ViT-L, sparse activation": (0.93, 1.02),
    "Llama-8B, fused, MVUE, FP8": (1.7, 2.2),
}


def run(timer: Timer) -> Iterator[Case]:
    with timer.device:
        vit, llama = vit_mlp().bfloat16(), SwiGlu(4096, 14336).bfloat16()
    yield from _measure(timer, "ViT-L", vit, VIT_SHAPE, {"sparse activation": _sparse_input(vit)})
    yield from _measure(timer, "Llama-8B", llama, (8192, 4096, 4096), {})


def _sparse_input(dense: nn.Sequential) -> nn.Module:
    model = copy.deepcopy(dense)
    last = SemiSparseActivationLinear.from_dense(model[2])  # type: ignore[arg-type]
    x, bias = last.weight.new_empty(2048, last.in_features).normal_(), last.bias
    last.bias = None  # type: ignore[assignment]
    check_product(SUBJECT, last(x).detach(), tile(x).to_dense(), last.weight.detach())
    last.bias, model[2] = bias, last
    return model


def _measure(
    timer: Timer,
    title: str,
    dense: nn.Module,
    shape: tuple[int, int, int],
    others: dict[str, nn.Module],
) -> Iterator[Case]:
    passes = Passes.random(next(dense.parameters()), shape)
    peers = {"dense": dense}
    for name, peer, tolerance in (
        ("compiled", copy.deepcopy(dense), 0.02),
        ("compiled FP8", fp8_copy(dense), 0.12),
    ):
        peers[name] = torch.compile(peer, dynamic=False)  # type: ignore[assignment]
        check_alike(name, passes.run(peers[name]), passes.run(dense), tolerance)
    ours = {
        name: passes.sparse_copy(dense, recipe, True) for name, recipe in _FUSED.items()
    } | others
    times = passes.measure(timer, peers | ours)
    for name in ours:
        row = {peer: times[peer] for peer in peers} | {SUBJECT: times[name]}
        yield Case(f"{title}, {name}", row, "dense", *_GOALS.get(f"{title}, {name}", (None, None)))
