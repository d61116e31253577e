"""Formats, sparsifiers and operators as a user would write them, and twins to compare with."""

import torch
import torch.nn.functional as F
from torch import Tensor

from thinly import extend

wrapped_from_dense = extend.SparseTensorWrapper.wrapped_from_dense


class Coordinates:
    """Indices and values, with no in-place method."""

    __slots__ = ("indices", "shape", "values")

    def __init__(self, dense, mask):
        self.shape, self.indices, self.values = dense.shape, mask.nonzero(), dense[mask]

    def to_dense(self):
        return self.values.new_zeros(self.shape).index_put_(tuple(self.indices.t()), self.values)


class Above:
    """Keeps what is larger in magnitude than a bound. It is not callable."""

    def __init__(self, bound):
        self.bound = bound


@extend.register_sparsifier_implementation(sparsifier=Above, inp=Tensor, out=Coordinates)
def to_coordinates(sparsifier, tensor, grad_fmt=None):
    kept = Coordinates(tensor.detach(), tensor.abs() > sparsifier.bound)
    return wrapped_from_dense(kept, tensor, grad_fmt)


def linear_forward(ctx, inputs, output_sparsifiers):
    x, weight, bias = inputs
    ctx.save_for_backward(x, weight)
    return F.linear(x.to_dense(), weight.to_dense(), bias)


def linear_backward(ctx, grad_outputs, input_sparsifiers):
    grad, (x, weight) = grad_outputs[0].to_dense(), (t.to_dense() for t in ctx.saved_tensors)
    tokens = grad.reshape(-1, grad.shape[-1])
    return grad @ weight, tokens.t() @ x.reshape(-1, x.shape[-1]), tokens.sum(0)


extend.register_fwd_op_impl(F.linear, (Tensor, Coordinates, Tensor))(linear_forward)
extend.register_bwd_op_impl(F.linear, inp=(Tensor, Coordinates, Tensor))(linear_backward)


def new_format():
    """A format that holds a dense tensor, and for which nothing is registered yet."""

    class Held:
        def __init__(self, data):
            self.data = data

        def to_dense(self):
            return self.data

    return Held


def held(format, dense, grad_fmt=None):
    return wrapped_from_dense(format(dense.detach().clone()), dense, grad_fmt)


def largest(x, dropped):
    """The mask that drops that share of x by magnitude."""
    order = sorted(range(x.numel()), key=x.detach().abs().flatten().tolist().__getitem__)
    mask = torch.ones(x.numel(), dtype=torch.bool)
    mask[order[: round(dropped * x.numel())]] = False
    return mask.view(x.shape).to(x.device)


def assert_close(actual, exact, tolerance=1e-4):
    """Beside an fp64 result, element by element."""
    actual, exact = actual.to_dense().detach().double(), exact.detach().double()
    size = exact.abs().mean().item()
    torch.testing.assert_close(actual, exact, rtol=tolerance, atol=tolerance * size)
