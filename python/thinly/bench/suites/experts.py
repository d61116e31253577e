"""transformers' module of experts, pruned, quantised and sparsified, beside its dense self."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import thinly
from thinly import functional
from thinly._timer import Timer, Variant
from thinly.bench.attempts import attempt
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.checks import FP8_ERROR, check_alike
from thinly.bench.internals import kernel_of
from thinly.bench.served_fp8 import rounded
from thinly.bench.workloads import transformers


class Shape(NamedTuple):
    experts: int
    width: int
    hidden: int
    chosen: int

    def __str__(self) -> str:
        return f"{self.experts} x {self.width} x {self.hidden}"


# Qwen3-30B-A3B's and Mixtral-8x7B's.
SHAPES = [Shape(128, 2048, 768, 8), Shape(8, 4096, 14336, 2)]
TOKENS = (1, 16, 256, 4096)
TRAINING = SHAPES[1], 8192

DENSE_FP8 = "dense FP8"
_GOALS = {"bf16": (1.3, 1.7), "FP8": (1.9, 2.8)}
_ERRORS = {"bf16": 0.02, "FP8": FP8_ERROR}
_PROJECTIONS = "gate_up_proj", "down_proj"
# Up to so many tokens, transformers may pick `batched_mm`, which copies an expert for each pair.
_MOST_BATCHED = 16

# The tokens, their experts and those experts' weights.
Inputs = tuple[Tensor, Tensor, Tensor]


def run(timer: Timer) -> Iterator[Case]:
    for shape in SHAPES:
        with attempt(str(shape)):
            yield from _serving(timer, shape)
    with attempt("sparsify"):
        yield _training(timer, *TRAINING)
    for shape in SHAPES:
        with attempt(f"products, {shape}"):
            yield from _products(timer, shape)


def _module(shape: Shape, device: torch.device) -> Any:
    hf = transformers()
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"hidden_size": shape.width, "intermediate_size": shape.hidden}
    config = hf.MixtralConfig(num_local_experts=shape.experts, **sizes)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = MixtralExperts(config).bfloat16()
    for weight in module.to_empty(device=device).parameters():
        weight.data.normal_(std=weight.shape[2] ** -0.5)
    return module


def _inputs(shape: Shape, tokens: int, skewed: bool, device: torch.device) -> list[Inputs]:
    """Draws to take in turn, so that neither an expert nor an input stays in L2.

    Skewed routing follows Zipf's law, with the experts in another order for each draw.
    """
    draws = []
    for _ in range(16 if tokens <= _MOST_BATCHED else 4):
        ranks = torch.randperm(shape.experts, device=device) + 1.0
        chances = (ranks ** -float(skewed)).expand(tokens, -1)
        x = torch.randn(tokens, shape.width, device=device, dtype=torch.bfloat16)
        weights = torch.randn(tokens, shape.chosen, device=device).softmax(1).to(x.dtype)
        draws.append((x, torch.multinomial(chances, shape.chosen), weights))
    return draws


def _in_turn(side: Callable[..., object], draws: Sequence[Sequence[Any]]) -> Variant:
    return lambda i: side(*draws[i])


def _sides(dense: nn.Module) -> dict[str, nn.Module]:
    """Copies, since the peer must not be pruned. Zeros would save the card power."""
    thinly.prune(pruned := copy.deepcopy(dense), thinly.NM(2, 4))
    thinly.quantize(quantized := copy.deepcopy(pruned), "fp8")
    return {"bf16": pruned, "FP8": quantized}


def _timer_for(timer: Timer, tokens: int) -> Timer:
    """With few tokens the card stays under its power limit, and short bursts do."""
    return replace(timer, burst_seconds=timer.burst_seconds / (2 if tokens >= 1024 else 8))


@torch.no_grad()
def _serving(timer: Timer, shape: Shape) -> Iterator[Case]:
    sides = _sides(dense := _module(shape, timer.device))
    thinly.densify(twin := copy.deepcopy(sides["bf16"]))
    for tokens in TOKENS:
        for routing in "even", "skewed":
            draws = _inputs(shape, tokens, routing == "skewed", timer.device)
            with attempt(name := f"{shape}, {routing}, tokens {tokens}"):
                yield from _modules(_timer_for(timer, tokens), name, dense, sides, twin, draws)


@torch.no_grad()
def _products(timer: Timer, shape: Shape) -> Iterator[Case]:
    products = _Products(dense := _module(shape, timer.device), _sides(dense))
    for tokens in TOKENS:
        name, draws = f"{shape}, tokens {tokens}", _inputs(shape, tokens, False, timer.device)
        with attempt(f"products, {name}"):
            yield from products.cases(_timer_for(timer, tokens), name, draws)


def _modules(
    timer: Timer, name: str, dense: Any, sides: Mapping[str, Any], twin: Any, draws: list[Inputs]
) -> Iterator[Case]:
    for precision, side in sides.items():
        check_alike(precision, [side(*draws[0])], [twin(*draws[0])], _ERRORS[precision])

    def peer(implementation: str, *inputs: Tensor) -> Tensor:
        dense.config._experts_implementation = implementation
        return dense(*inputs)

    best = "grouped_mm"
    if len(draws[0][0]) <= _MOST_BATCHED:
        ways = {way: _in_turn(partial(peer, way), draws) for way in (best, "batched_mm")}
        times = replace(timer, rounds=1).measure(ways, calls=4)
        best = min(times, key=times.__getitem__)
    every = {"dense": partial(peer, best), **sides}
    times = timer.measure({n: _in_turn(side, draws) for n, side in every.items()}, calls=len(draws))
    for precision, side in sides.items():
        yield Case(
            f"{precision}, {name}",
            {"dense": times["dense"], SUBJECT: times[precision]},
            "dense",
            *_GOALS[precision],
            note=f"{_kernels(side, draws[0][1].numel())}; the peer is {best}",
        )


def _layers(module: nn.Module) -> list[Any]:
    return [module.get_submodule(name) for name in _PROJECTIONS]


def _kernels(module: nn.Module, rows: int) -> str:
    return " and ".join(kernel_of(layer, rows, torch.bfloat16) for layer in _layers(module))


class _Products:
    """A module's two products alone. The FP8 peer's rows are rounded beforehand, and ours not."""

    def __init__(self, dense: nn.Module, sides: Mapping[str, Any]) -> None:
        self.weights = [dense.get_parameter(name).detach() for name in _PROJECTIONS]
        self.in_fp8 = [rounded(weight) for weight in self.weights]
        self.layers = {precision: _layers(side) for precision, side in sides.items()}

    def cases(self, timer: Timer, name: str, draws: list[Inputs]) -> Iterator[Case]:
        count, first = len(self.weights[0]), draws[0]
        xs = [first[0].new_empty(first[1].numel(), w.shape[2]).normal_() for w in self.weights]
        all_ends = [[functional.route(indices, count).ends] for _, indices, _ in draws]
        rounded_xs = [rounded(x) for x in xs]

        def dense(ends: Tensor) -> list[Tensor]:
            return [torch._grouped_mm(x, w.mT, ends) for x, w in zip(xs, self.weights, strict=True)]

        def dense_fp8(ends: Tensor) -> list[Tensor]:
            return [
                _scaled_product(x, w.mT, x_scales[:, 0], scales[..., 0], ends)
                for (x, x_scales), (w, scales) in zip(rounded_xs, self.in_fp8, strict=True)
            ]

        def sparse(precision: str, ends: Tensor) -> list[Tensor]:
            return [layer(x, ends) for x, layer in zip(xs, self.layers[precision], strict=True)]

        sides: dict[str, Callable[[Tensor], object]] = {p: partial(sparse, p) for p in self.layers}
        sides["dense"] = dense
        with attempt(f"products, {DENSE_FP8}, {name}"):
            check_alike(DENSE_FP8, dense_fp8(*all_ends[0]), dense(*all_ends[0]), FP8_ERROR)
            sides[DENSE_FP8] = dense_fp8
        variants = {side: _in_turn(call, all_ends) for side, call in sides.items()}
        times = timer.measure(variants, calls=len(draws))
        for precision, peer in ("bf16", "dense"), ("FP8", DENSE_FP8):
            if peer in times:
                own = {peer: times[peer], SUBJECT: times[precision]}
                yield Case(f"products, {precision}, {name}", own, peer)


def _scaled_product(x: Tensor, w: Tensor, of_x: Tensor, of_w: Tensor, ends: Tensor) -> Tensor:
    return torch._scaled_grouped_mm(
        x, w, of_x, of_w, ends, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _training(timer: Timer, shape: Shape, tokens: int) -> Case:
    dense = _module(shape, timer.device)
    sparse = copy.deepcopy(dense)
    thinly.sparsify(sparse)
    x, indices, weights = _inputs(shape, tokens, False, timer.device)[0]
    grad = torch.randn_like(x)

    def step(module: nn.Module) -> Sequence[Tensor]:
        inputs = x.detach().requires_grad_(), weights.detach().requires_grad_()
        y = module(inputs[0], indices, inputs[1])
        return y.detach(), *torch.autograd.grad(y, [*inputs, *module.parameters()], grad)

    twin = copy.deepcopy(sparse)
    thinly.densify(twin)
    check_alike(SUBJECT, step(sparse), step(twin), _ERRORS["bf16"])
    del twin
    times = timer.measure({"dense": lambda _: step(dense), SUBJECT: lambda _: step(sparse)})
    return Case(f"sparsify, {shape}, tokens {tokens}", times, "dense", 1.12, 1.3)
