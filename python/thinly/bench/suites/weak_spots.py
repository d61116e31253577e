"""Where thinly is known to lose: between few tokens and many, and where the host is the limit."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.fixed_layers import kernel_of, layers, time_both_ways, time_few_tokens
from thinly.bench.passes import Passes
from thinly.sparsifiers import NM

SIDE = 4096
_SMALL = 256


def run(timer: Timer) -> Iterator[Case]:
    like = torch.empty(0, device=timer.device, dtype=torch.bfloat16)
    dense, sparse = layers(like, (SIDE, SIDE), NM(2, 4))
    for tokens, times in time_few_tokens(timer, dense, sparse, (64, 256, 1024)).items():
        name = f"fixed 2:4, {SIDE} x {SIDE}, forward, {tokens} tokens"
        yield Case(name, times, note=kernel_of(sparse, tokens))

    # The host's speed drifts, so the eager layers take many short turns.
    turns = replace(timer, burst_seconds=timer.burst_seconds / 10, rounds=5 * timer.rounds)
    small = f"{_SMALL} x {_SMALL}, both ways, {_SMALL} tokens, eager"
    dense, sparse = layers(like, (_SMALL, _SMALL), NM(2, 4), bias=True)
    yield Case(f"fixed 2:4, {small}", time_both_ways(turns, dense, sparse, _SMALL, graph=False))
    plain = nn.Sequential(nn.Linear(_SMALL, _SMALL, device=like.device, dtype=like.dtype))
    passes = Passes.random(like, (_SMALL, _SMALL, _SMALL))
    models = {"dense": plain, SUBJECT: passes.sparse_copy(plain)}
    yield Case(f"SemiSparseLinear, {small}", passes.measure(turns, models, graph=False))
