"""Whole layer calls on the CPU in fp32, beside dense and torch's CSR."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from thinly import NM, Blocks, Random, SparseLinear, report
from thinly._timer import Timer, Variant
from thinly.bench.attempts import attempt
from thinly.bench.cases import SUBJECT, BenchmarkError, Case, geometric_mean
from thinly.bench.checks import check_product
from thinly.bench.csr_peer import TorchCsr
from thinly.bench.fixed_layers import Rule, expanded, layers
from thinly.bench.passes import Passes
from thinly.ops import Csr

TOKENS = 512
SHAPES = [(3072, 768), (768, 3072)]
ONE_TOKEN_SHAPE = (4096, 4096)
CSR = "torch CSR"

# Forward and backward: the name, the rule, the baseline, the floor and the target.
_TRAINING: list[tuple[str, Rule, str, float, float]] = [
    ("unstructured 99%", Random(0.99), CSR, 1.1, 2.0),
    ("unstructured 90%", Random(0.9), "dense", 2.5, 4.0),
    ("unstructured 80%", Random(0.8), "dense", 1.4, 2.3),
    ("unstructured 60%", Random(0.6), "dense", 0.85, 1.0),
    ("unstructured 40%", Random(0.4), "dense", 0.85, 1.0),
    ("unstructured 5%", Random(0.05), "dense", 0.85, 1.0),
    ("blocks of 32, 80%", Blocks(0.8, 32), "dense", 2.5, 4.0),
    ("blocks of 16, 20%", Blocks(0.2, 16), "dense", 0.85, 1.0),
    ("blocks of 128, 5%", Blocks(0.05, 128), "dense", 0.85, 1.0),
    ("fixed 2:4", NM(2, 4), "dense", 0.85, 1.2),
]


def in_short_bursts(timer: Timer) -> Timer:
    """A CPU has no clock to settle, but it has neighbours: many bursts give a steady median."""
    return replace(timer, burst_seconds=timer.burst_seconds / 5, rounds=3 * timer.rounds)


def run(timer: Timer, dlmc: Sequence[tuple[str, Csr]] = ()) -> Iterator[Case]:
    timer = in_short_bursts(timer)
    for shape in SHAPES:
        size = "{} x {}".format(*shape)
        for name, rule, baseline, floor, target in _TRAINING:
            with attempt(f"{name}, {size}"):
                times, note = _training(timer, shape, rule, baseline == CSR or floor > 1)
                title = f"{name}, {size}, forward and backward"
                yield Case(title, times, baseline, floor, target, note)
        with attempt(name := f"SemiSparseLinear, {size}, forward and backward"):
            yield _semi_sparse(timer, shape, name)
        times = _inference(timer, [Random(0.9)(torch.empty(shape))], TOKENS)
        yield Case(f"unstructured 90%, {size}, forward", times, "dense", 2.8, 4.5)

    masks = [Random(0.8, seed)(torch.empty(ONE_TOKEN_SHAPE)) for seed in range(8)]
    times = _inference(timer, masks, 1)
    faster = min(("dense", CSR), key=times.__getitem__)
    yield Case(
        "unstructured 80%, 8 of {} x {}, 1 token".format(*ONE_TOKEN_SHAPE), times, faster, 1.0, 1.5
    )
    yield from _scaling(timer)
    if dlmc:
        cases = [Case(name, _inference(timer, [a.to_dense() != 0], 256), CSR) for name, a in dlmc]
        yield from cases
        yield geometric_mean("DLMC, 256 tokens, forward, geometric mean", cases, 1.8, 3.0)


def _layers(shape: tuple[int, ...], rule: Rule) -> tuple[nn.Linear, SparseLinear]:
    return layers(torch.empty(0), (shape[0], shape[1]), rule, bias=True)


def _fastest(timer: Timer, variant: Callable[[bool], Variant]) -> Variant:
    candidates = {str(copies): variant(copies) for copies in (False, True)}
    times = replace(timer, rounds=3).measure(candidates)
    return candidates[min(times, key=times.__getitem__)]


def _check(name: str, results: list[Tensor], expected: list[Tensor]) -> None:
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if not (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max():
            raise BenchmarkError(f"{name}: result {index} differs from dense")


def _training(
    timer: Timer, shape: tuple[int, int], rule: Rule, with_csr: bool
) -> tuple[dict[str, float], str]:
    dense, sparse = _layers(shape, rule)
    passes = Passes.random(dense.weight, (TOKENS, *shape))
    expected, results = passes.run(dense), passes.run(sparse)
    expected[2], results[2] = expected[2] * sparse.mask(), expanded(sparse, results[2])
    _check(SUBJECT, results, expected)

    def peer(copies: bool) -> Variant:
        layer = TorchCsr(dense.weight, dense.bias, copies)
        # The peer drops a kept weight that happens to be zero.
        x, kept = passes.inputs[0], expected[2][dense.weight != 0]
        _check(CSR, layer.both_ways(x, passes.grad), [*expected[:2], kept, expected[3]])
        return lambda _: layer.both_ways(x, passes.grad)

    variants: dict[str, Variant] = {
        "dense": lambda _: passes.run(dense),
        SUBJECT: lambda _: passes.run(sparse),
    }
    if with_csr:
        variants[CSR] = _fastest(timer, peer)
    layer = report(sparse).layers[0]
    return timer.measure(variants), layer.kernel + (
        ", partly dense" if layer.reason and layer.kernel != "expand" else ""
    )


def _semi_sparse(timer: Timer, shape: tuple[int, int], name: str) -> Case:
    dense = nn.Sequential(nn.Linear(shape[1], shape[0]))
    passes = Passes.random(next(dense.parameters()), (TOKENS, *shape))
    models = {"dense": dense, SUBJECT: passes.sparse_copy(dense)}
    return Case(name, passes.measure(timer, models), floor=0.85, target=1.2)


@torch.no_grad()
def _inference(timer: Timer, masks: list[Tensor], tokens: int) -> dict[str, float]:
    """Forward through a layer for each mask, in rotation."""
    pairs = [_layers(mask.shape, lambda _, mask=mask: mask) for mask in masks]  # type: ignore[misc]
    x = torch.randn(tokens, masks[0].shape[1])

    def peer(copies: bool) -> Variant:
        layers = [TorchCsr(dense.weight, dense.bias, copies) for dense, _ in pairs]
        return lambda i: layers[i].forward(x)

    variants: dict[str, Variant] = {
        "dense": lambda i: pairs[i][0](x),
        CSR: _fastest(timer, peer),
        SUBJECT: lambda i: pairs[i][1](x),
    }
    # The bias is the weight of one more input, which is always 1.
    weight = torch.cat([pairs[0][0].weight, pairs[0][0].bias[:, None]], 1)
    for name, variant in variants.items():
        check_product(name, variant(0), nn.functional.pad(x, (0, 1), value=1), weight)  # type: ignore[arg-type]
    return timer.measure(variants, calls=len(pairs))


def _scaling(timer: Timer) -> Iterator[Case]:
    """Each baseline here is the time that thinly would take if it scaled as it should."""
    dense, sparse = _layers(SHAPES[0], Random(0.9))
    few, many = (Passes.random(dense.weight, (n, *SHAPES[0])) for n in (TOKENS, 10 * TOKENS))
    times = timer.measure({"few": lambda _: few.run(sparse), "many": lambda _: many.run(sparse)})
    scaled = {"ideal": 10 * times["few"], SUBJECT: times["many"]}
    yield Case("unstructured 90%, ten times the tokens", scaled, "ideal", 10 / 11, 1.0)

    threads = torch.get_num_threads()

    def on(count: int, layer: nn.Module) -> Variant:
        def variant(_: int) -> None:
            torch.set_num_threads(count)
            few.run(layer)

        return variant

    sides = {"dense": dense, SUBJECT: sparse}
    # This figure is a ratio of four times, so it takes more bursts to steady.
    timer = replace(timer, rounds=5 * timer.rounds)
    try:
        times = timer.measure({f"{n} {c}": on(c, m) for n, m in sides.items() for c in (1, 2)})
    finally:
        torch.set_num_threads(threads)
    gain = times["dense 1"] / times["dense 2"]
    scaled = {"ideal": times[f"{SUBJECT} 1"] / gain, SUBJECT: times[f"{SUBJECT} 2"]}
    note = f"dense gains {gain:.2f}x"
    yield Case("unstructured 90%, a second thread", scaled, "ideal", 0.9, 1.0, note)
