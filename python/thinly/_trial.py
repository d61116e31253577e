"""Running a model on a user's sample without leaving a trace."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinly.layers._patterned import Patterned

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(who: str, what: str, sample: Any) -> Arguments:
    """A sample as positional and keyword arguments."""
    if isinstance(sample, Mapping):
        return (), dict(sample)
    if not isinstance(sample, Tensor | Sequence) or isinstance(sample, str):
        raise TypeError(
            f"{who}: {what} is a {type(sample).__name__}; "
            "pass a tensor, a sequence of arguments or a dict of keywords"
        )
    return (sample,) if isinstance(sample, Tensor) else tuple(sample), {}


@contextlib.contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Eager and without gradients. Running statistics change in copies that are then dropped."""
    kept = {m: dict(m._buffers) for m in model.modules() if not isinstance(m, Patterned)}
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for module, buffers in kept.items():
                module._buffers.update({n: b.clone() for n, b in buffers.items() if b is not None})
            yield
    finally:
        for module, buffers in kept.items():
            module._buffers.update(buffers)
