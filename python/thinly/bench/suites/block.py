"""Block sparsity, masks on inputs and outputs, and tuned layers."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from thinly import Blocks, Random, SparseInputLinear, SparseLinear, SparseOutputLinear, tune
from thinly._timer import Timer
from thinly.bench.attempts import attempt
from thinly.bench.cases import SUBJECT, Case, geometric_mean
from thinly.bench.checks import check_alike
from thinly.bench.fixed_layers import layers, time_both_ways, time_forward
from thinly.bench.internals import kernel_of, never_expanding
from thinly.bench.passes import Passes

SIDE = 4096
TRAINING_TOKENS = 8192
_TRITON = "Triton BSR"

# Beside dense, by block and sparsity: the floor and the target.
_GOALS = {(128, 0.5): (1.3, 1.8), (128, 0.9): (4.0, 6.0)}


def run(timer: Timer) -> Iterator[Case]:
    like = torch.empty(0, device=timer.device, dtype=torch.bfloat16)
    kinds = [(block, sparsity) for block in (16, 32, 64, 128) for sparsity in (0.5, 0.9)]
    alone, tuned = [], []
    for block, sparsity in kinds:
        with attempt(f"blocks of {block}, {sparsity:.0%}"):
            pair = _product(timer, like, block, sparsity)
            alone.append(pair[0])
            tuned.append(pair[1])
            yield from pair
    if len(alone) == len(kinds):
        mean = geometric_mean("the product, geometric mean", alone, floor=1.15, target=1.8)
        yield replace(mean, baseline=_TRITON)

    with attempt(name := "blocks of 128, 90%, forward and backward"):
        dense, sparse = layers(like, (SIDE, SIDE), Blocks(0.9, 128), bias=True)
        yield Case(name, time_both_ways(timer, dense, sparse, TRAINING_TOKENS), floor=3, target=5)
    for kind in (SparseInputLinear, SparseOutputLinear):
        with attempt(kind.__name__):
            yield _masked(timer, like, kind)

    with attempt(name := "fp32, 99%, 2048 x 1024, 512 tokens"):
        dense, sparse = layers(like.float(), (2048, 1024), Random(0.99))
        tuned.append(_tuned(timer, name, dense, sparse, 512))
        yield replace(tuned[-1], floor=2, target=4)
    with attempt(name := "blocks of 128, 90%, 8192 tokens"):
        dense, sparse = layers(like, (SIDE, SIDE), Blocks(0.9, 128))
        tuned.append(_tuned(timer, name, dense, sparse, TRAINING_TOKENS))
    if len(tuned) == len(kinds) + 2:
        worst = min(tuned, key=lambda case: case.speedup)
        name = "the slowest tuned product"
        yield replace(worst, name=name, floor=0.8, target=0.95, note=worst.name)


def _product(timer: Timer, like: Tensor, block: int, sparsity: float) -> tuple[Case, Case]:
    """The block kernel whatever planning would prefer, and then the tuned layer."""
    dense, sparse = layers(like, (SIDE, SIDE), Blocks(sparsity, block))
    name = f"blocks of {block}, {sparsity:.0%}"
    with never_expanding(sparse, SIDE, like.dtype) as kernel:
        peers = {_TRITON: _best_triton(timer, dense.weight.detach(), block)}
        times = time_forward(timer, dense, sparse, SIDE, peers)
    floor, target = _GOALS.get((block, sparsity), (None, None))
    alone = Case(name, times, "dense", floor, target, kernel)
    return alone, _tuned(timer, name, dense, sparse, SIDE, alone)


def _best_triton(timer: Timer, weight: Tensor, block: int) -> Callable[[Tensor], Tensor]:
    """Of torch's two kernels, each with x in the layout that it likes best, and at no cost."""
    from torch.sparse._triton_ops import bsr_dense_addmm, bsr_dense_mm

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse BSR tensor support is in beta")
        bsr = weight.to_sparse_bsr((block, block))
    turned: dict[int, Tensor] = {}

    def using(fused: bool, turn: bool) -> Callable[[Tensor], Tensor]:
        def product(x: Tensor) -> Tensor:
            if turn and x.data_ptr() not in turned:
                turned[x.data_ptr()] = x.t().contiguous()
            columns = turned[x.data_ptr()] if turn else x.t()
            if not fused:
                return bsr_dense_mm(bsr, columns).t()
            out = x.new_empty(len(weight), len(x))
            return bsr_dense_addmm(out, bsr, columns, beta=0, out=out).t()

        return product

    x = torch.randn_like(weight)
    ways = {str((f, t)): using(f, t) for f in (False, True) for t in (False, True)}
    brief = replace(timer, burst_seconds=0.02, rounds=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "bsr_dense_addmm uses non-optimal")
        times = brief.measure({name: lambda _, w=way: w(x) for name, way in ways.items()})
    turned.clear()
    return ways[min(times, key=times.__getitem__)]


def _tuned(
    timer: Timer,
    name: str,
    dense: nn.Linear,
    sparse: SparseLinear,
    tokens: int,
    timed: Case | None = None,
) -> Case:
    """`timed` is this product with one kernel, which serves if tuning picks the same."""
    tune(sparse, dense.weight.new_zeros(tokens, dense.in_features))
    kernel = kernel_of(sparse, tokens, dense.weight.dtype)
    if timed and timed.note == kernel:
        times = {side: timed.microseconds[side] for side in ("dense", SUBJECT)}
    else:
        times = time_forward(timer, dense, sparse, tokens)
    return Case(f"{name}, tuned", times, note=kernel)


class _MaskMultiply(nn.Module):
    def __init__(self, linear: nn.Linear, mask: Tensor, on_input: bool) -> None:
        super().__init__()
        self.linear, self.mask, self.on_input = linear, mask, on_input

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x * self.mask) if self.on_input else self.linear(x) * self.mask


def _masked(timer: Timer, like: Tensor, kind: type[SparseInputLinear | SparseOutputLinear]) -> Case:
    linear = nn.Linear(SIDE, SIDE, device=like.device, dtype=like.dtype)
    mask = Blocks(0.9, 128)(like.new_empty(TRAINING_TOKENS, SIDE).normal_())
    dense = _MaskMultiply(linear, mask.to(like.dtype), kind is SparseInputLinear)
    sparse = kind.from_dense(linear, mask)
    passes = Passes.random(like, (TRAINING_TOKENS, SIDE, SIDE))
    check_alike(SUBJECT, passes.run(sparse), passes.run(dense), 2 * torch.finfo(like.dtype).eps)
    times = passes.measure(timer, {"dense": dense, SUBJECT: sparse})
    name = f"{kind.__name__}, blocks of 128, 90%, forward and backward"
    return Case(name, times, floor=2.5, target=4)
