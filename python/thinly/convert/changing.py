"""The two phases of a conversion: all that can fail, and then the change itself."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from thinly._interrupts import uninterrupted
from thinly.convert.forwards import rebinding_forwards
from thinly.convert.saves import mark_saves


@contextlib.contextmanager
def making_trainable_tensors() -> Iterator[None]:
    """What is made under inference mode could never train. The gradient mode stays the caller's."""
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


@contextlib.contextmanager
def changing(model: nn.Module) -> Iterator[None]:
    """The last phase, which must end with every layer changed."""
    with uninterrupted(), rebinding_forwards(model):
        yield
        mark_saves(model)
