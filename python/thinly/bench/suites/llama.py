"""A training step of transformers' Llama as people run it, beside torchao's float8 and bf16.

The weights are fp32 under autocast, each block is compiled, and there is no CUDA graph. A step adds
up the gradients of several batches, clips them and runs fused AdamW.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import thinly
from thinly._timer import Timer, Variant
from thinly.bench.attempts import attempt
from thinly.bench.cases import SUBJECT, BenchmarkError, Case
from thinly.bench.checks import FP8_ERROR, SWAP_ERROR, check_alike, keep_two_of_four
from thinly.bench.workloads import transformers

# By width: the MLP's hidden features, and the blocks.
MODELS = {4096: (14336, 4), 2048: (8192, 8)}
BATCHES, SEQUENCES, TOKENS = 4, 4, 2048
HEADS, VOCABULARY = 32, 1024

FLOAT8 = "torchao float8"
_PEERS = ("dense", FLOAT8)
# By operand and width: the floor and the target.
GOALS = {
    "weights": {4096: (1.35, 1.50), 2048: (1.12, 1.30)},
    "activations": {4096: (1.15, 1.30), 2048: (1.05, 1.20)},
    "none": {},
}
# The layers that take each sparse recipe. The others train in dense FP8.
_SAMPLED = {"weights": None, "activations": thinly.mlp_layers}


def _sides(width: int) -> list[str]:
    """A dense finish, which has no MVUE, is timed only where the time to equal loss needs it."""
    return [side for side in (*_PEERS, *GOALS) if side != "none" or width == max(MODELS)]


def run(timer: Timer) -> Iterator[Case]:
    for width in MODELS:
        with attempt(f"width {width}"):
            yield from _measure(timer, width)


def _measure(timer: Timer, width: int) -> Iterator[Case]:
    steps = {}
    for side in _sides(width):
        with attempt(f"width {width}, {side}"):
            _check(timer.device, width, side)
            # With no bursts the run is only a check, which has no use for the whole model.
            depth = MODELS[width][1] if timer.burst_seconds else 1
            steps[side] = _stepper(timer.device, width, depth, side)
    # One step is about as long as a usual burst.
    times = replace(timer, burst_seconds=2.5 * timer.burst_seconds).measure(steps, graph=False)
    peers = {name: times[name] for name in _PEERS if name in times}
    for operand, goals in GOALS.items():
        if operand in times and peers:
            name, row = f"width {width}, {operand}", peers | {SUBJECT: times[operand]}
            if FLOAT8 in peers:
                yield Case(name, row, FLOAT8, *goals.get(width, (None, None)))
            else:
                yield Case(name, row)


def _dense(device: torch.device, width: int, depth: int, **settings: float) -> Any:
    hf = transformers()
    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=MODELS[width][0],
        num_hidden_layers=depth,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 4,
        vocab_size=VOCABULARY,
        use_cache=False,
        **settings,
    )
    torch.manual_seed(0)
    with device:
        return hf.LlamaForCausalLM(config).train()


def _convert(model: Any, side: str) -> None:
    if side == FLOAT8:
        try:
            from torchao.float8 import convert_to_float8_training
        except ImportError:
            raise BenchmarkError("the baseline needs torchao: pip install torchao") from None
        convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    elif side != "dense":
        thinly.sparsify(model, thinly.Recipe(fp8=True, operand="none"))
    if side in _SAMPLED:
        recipe = thinly.Recipe(weight_grad="mvue", fp8=True, operand=side)
        thinly.sparsify(model, recipe, include=_SAMPLED[side], fuse=True)
    for block in model.model.layers:
        block.compile(dynamic=False)


def _output(model: Any, tokens: Tensor) -> Any:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        return model(tokens, labels=tokens)


def _check(device: torch.device, width: int, side: str) -> None:
    """One block, in the graph that is timed. Smaller weights keep attention from amplifying."""
    model, twin = (_dense(device, width, 1, initializer_range=0.5 * width**-0.5) for _ in range(2))
    _convert(model, side)
    if side == "weights":
        thinly.sparsify(twin, exclude="lm_head")
        thinly.densify(twin)
    elif side == "activations":
        keep_two_of_four(twin.model.layers[0].mlp.down_proj)
    tokens = torch.randint(VOCABULARY, (SEQUENCES, TOKENS), device=device)

    def results(llama: Any) -> list[Tensor]:
        output, block = _output(llama, tokens), llama.model.layers[0]
        output.loss.backward()
        layers = llama.model.embed_tokens, block.mlp.down_proj, block.self_attn.o_proj
        return [output.logits.detach(), *(layer.weight.grad for layer in layers)]

    tolerance = 0.05 + 1.5 * FP8_ERROR * (side != "dense") + SWAP_ERROR * (side == "activations")
    sampled = {"weights": (2, 3), "activations": (2,)}.get(side, ())
    check_alike(side, results(model), results(twin), tolerance, sampled)


def _stepper(device: torch.device, width: int, depth: int, side: str) -> Variant:
    model = _dense(device, width, depth)
    _convert(model, side)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if side == "weights":
        thinly.masked_decay(model, optimizer)

    def step(_: int) -> None:
        # New tokens each time: a model that has learnt its batch has gradients of zero.
        for tokens in torch.randint(VOCABULARY, (BATCHES, SEQUENCES, TOKENS), device=device):
            _output(model, tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _compile(timer: Timer, width: int, side: str) -> Iterator[Case]:
    with attempt(f"width {width}, {side}"):
        _check(timer.device, width, side)
    yield from ()


AHEAD = tuple(
    partial(_compile, width=width, side=side) for width in MODELS for side in _sides(width)
)
