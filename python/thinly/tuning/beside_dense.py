"""Timing a step beside its dense form."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from thinly._timer import Timer
from thinly.tuning.cache import Cache, Times
from thinly.tuning.kernels import Step


@contextlib.contextmanager
def as_called(device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    with (
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
        torch.autocast(device.type, autocast, autocast is not None),
    ):
        yield


def stepping(
    modules: Sequence[nn.Module], forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor
) -> Step:
    """It goes backward too if x needs a gradient."""
    backward = x.requires_grad
    trained = [p for module in modules for p in module.parameters() if p.requires_grad]

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            y = forward(x)
        grads = torch.autograd.grad(y, [x, *trained], grad, allow_unused=True) if backward else ()
        torch.clear_autocast_cache()
        return [y.detach(), *(each for each in grads if each is not None)]

    return step


def times(
    timer: Timer, cache: Cache, problem: object, steps: Callable[[], tuple[Step, Step]]
) -> Times:
    """`steps` makes the dense step and the sparse one, unless their times are known."""

    def measure() -> Times:
        dense, sparse = steps()
        variants = {"dense": lambda _: dense(), "sparse": lambda _: sparse()}
        return timer.measure(variants, graph=False)

    return cache.times(timer.device, problem, {"dense", "sparse"}, measure)


def speedup(calls: Sequence[Times]) -> float | None:
    return sum(t["dense"] for t in calls) / sum(t["sparse"] for t in calls) if calls else None
