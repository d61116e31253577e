"""A tensor that is mapped from a file can start at any byte, which the kernels refuse."""

from torch import Tensor, nn

from thinly.layers.base import own_parameters
from thinly.parallel import is_sharded


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it does not start at a multiple of its element size."""
    in_place = is_sharded(tensor) or tensor.data_ptr() % tensor.element_size() == 0
    return tensor if in_place else tensor.detach().clone()


def align_parameters(layer: nn.Module) -> None:
    """The Parameters keep their identity."""
    for parameter in own_parameters(layer):
        if (moved := aligned(parameter)) is not parameter:
            parameter.data = moved
