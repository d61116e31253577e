"""Applying sparsifiers: from one format to another, and to the gradient on its way back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from thinly._checks import check_tensor
from thinly.extend import registry
from thinly.extend._names import name_of
from thinly.extend.failure import DispatchError
from thinly.extend.formats import DenseTensor, MaskedSparseTensor, as_mask
from thinly.extend.sparsifiers import KeepAll, SameFormatSparsifier
from thinly.extend.wrapper import (
    Contents,
    Role,
    SparseTensorWrapper,
    Stages,
    TakesWrappers,
    check_format,
    check_sparsifier,
    expanded,
    format_of,
    gradient_stages,
    in_role,
    understands_wrappers,
    wrap,
)

Route = Callable[[Any, Tensor], Tensor]

# The formats that can hold what any mask keeps: how to make one, and how to read its mask.
FROM_MASK: dict[type, Callable[[Tensor, Tensor], Any]] = {
    DenseTensor: lambda dense, mask: DenseTensor(torch.where(mask, dense, 0)),
    MaskedSparseTensor: lambda dense, mask: MaskedSparseTensor(torch.where(mask, dense, 0), mask),
}
MASK_OF: dict[type, Callable[[Any], Tensor]] = {
    DenseTensor: lambda stored: torch.ones_like(stored.data, dtype=torch.bool),
    MaskedSparseTensor: lambda stored: stored.mask,
}


def apply_sparsifier(
    sparsifier: Any,
    tensor: Tensor,
    out_format: type = Tensor,
    grad_fmt: Sequence[Any] | None = None,
) -> Tensor:
    """Sparsifies a tensor inside autograd, with a straight-through gradient.

    Args:
        sparsifier: An object with a registered implementation, or a callable that gives a mask.
        tensor: A dense tensor or a wrapper.
        out_format: The result is a wrapper of this format, or plain for `torch.Tensor`.
        grad_fmt: How the result's gradient is sparsified, as for `wrapped_from_dense`.
    """
    who = "apply_sparsifier"
    check_sparsifier(who, "the sparsifier", sparsifier)
    check_tensor(who, "the tensor", tensor)
    check_format(who, "out_format", out_format)
    stages = Stages(sparsifier, out_format, KeepAll(), out_format)
    return sparsified(tensor, stages, gradient_stages(who, grad_fmt))


def find_route(sparsifier: Any, inp: type, out: type) -> Route | None:
    """A registered implementation, or else a way through dense."""
    for kind in type(sparsifier).__mro__:
        for source in inp.__mro__[:1] if issubclass(inp, Tensor) else inp.__mro__:
            if (kind, source, out) in registry.SPARSIFIERS:
                return partial(_registered, registry.SPARSIFIERS[kind, source, out], out)
    keeps_all = type(sparsifier) is KeepAll
    if keeps_all and out in (inp, Tensor):
        return lambda _, tensor: tensor if out is inp else expanded(tensor)
    if keeps_all and inp in MASK_OF and inp is not DenseTensor and out in FROM_MASK:
        # The pattern is carried over, since a kept entry may be zero.
        return lambda _, tensor: _by_mask(out, SameFormatSparsifier(tensor), expanded(tensor))
    if inp is not Tensor:
        from_dense = find_route(sparsifier, Tensor, out)
        return from_dense and (lambda chooser, tensor: from_dense(chooser, expanded(tensor)))
    if isinstance(sparsifier, SameFormatSparsifier):
        gives_mask = format_of(sparsifier.ref_tensor) in MASK_OF
    else:
        gives_mask = callable(sparsifier)
    if gives_mask and (out is Tensor or out in FROM_MASK):
        return partial(_by_mask, out)
    if keeps_all or out is Tensor:
        return None
    prune, store = find_route(sparsifier, Tensor, Tensor), find_route(KeepAll(), Tensor, out)
    return prune and store and partial(_in_two_steps, prune, store)


def _in_two_steps(prune: Route, store: Route, sparsifier: Any, dense: Tensor) -> Tensor:
    return in_role(store(KeepAll(), prune(sparsifier, dense)), Role.WEIGHT, origin=sparsifier)


def route(sparsifier: Any, inp: type, out: type) -> Route:
    found = find_route(sparsifier, inp, out)
    if found is None:
        raise DispatchError(
            "thinly: no implementation; add one with @register_sparsifier_implementation("
            f"sparsifier={type(sparsifier).__name__}, inp={name_of(inp)}, out={name_of(out)})"
        )
    return found


def check_routes(stages: Stages) -> None:
    if not _is_direct(stages):
        route(stages.inline_sparsifier, Tensor, stages.tmp_format)
    route(*_last_step(stages))


def _is_direct(stages: Stages) -> bool:
    """Whether one step does, so that the pattern need not be guessed from values in between."""
    return stages.tmp_format is Tensor and KeepAll in map(type, stages[::2])


def _last_step(stages: Stages) -> tuple[Any, type, type]:
    inline, tmp_format, external, out_format = stages
    only_inline = _is_direct(stages) and type(external) is KeepAll
    return inline if only_inline else external, tmp_format, out_format


def convert(sparsifier: Any, tensor: Tensor, out: type) -> Tensor:
    """Outside autograd."""
    with torch.no_grad():
        return route(sparsifier, format_of(tensor), out)(sparsifier, tensor.detach())


def run_stages(stages: Stages, tensor: Tensor) -> Tensor:
    if not _is_direct(stages):
        tensor = convert(stages.inline_sparsifier, tensor, stages.tmp_format)
    return convert(_last_step(stages)[0], tensor, stages.out_format)


def after_inline(stages: Stages) -> Stages:
    """What is left to do once an operator has fused the first stage."""
    return stages._replace(inline_sparsifier=KeepAll(), tmp_format=Tensor)


def _registered(function: Any, out: type, sparsifier: Any, tensor: Tensor) -> Tensor:
    result = function(sparsifier, tensor, None)
    if out is Tensor:
        result = expanded(result)
    if not isinstance(result, Tensor) or not issubclass(format_of(result), out):
        found = format_of(result) if isinstance(result, Tensor) else type(result)
        wanted = "a tensor" if out is Tensor else f"wrapped_from_dense({out.__name__}(...), tensor)"
        raise TypeError(f"{name_of(function)} returned a {name_of(found)}; return {wanted}")
    if result.shape != tensor.shape:
        raise ValueError(
            f"{name_of(function)} returned shape {tuple(result.shape)}; "
            f"a sparsifier must keep the shape, {tuple(tensor.shape)}"
        )
    return result


def _by_mask(out: type, sparsifier: Any, dense: Tensor) -> Tensor:
    if isinstance(sparsifier, SameFormatSparsifier):
        stored = sparsifier.ref_tensor.wrapped_tensor  # type: ignore[attr-defined]
        mask = MASK_OF[type(stored)](stored)
    else:
        mask = sparsifier(dense)
    mask = as_mask(name_of(sparsifier), mask, dense)
    if out is Tensor:
        return torch.where(mask, dense, 0)
    return wrap(Contents(FROM_MASK[out](dense, mask), origin=sparsifier), dense)


def refuse_second_derivative(what: str) -> None:
    """For a backward that autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"thinly: {what} has no second derivative; leave out create_graph=True")


@_disable_dynamo
def sparsify_gradient(stages: Stages, grad: Tensor) -> Tensor:
    refuse_second_derivative("a sparsified gradient")
    if isinstance(grad, SparseTensorWrapper) and grad._contents.origin is stages:
        stages = after_inline(stages)
    return in_role(run_stages(stages, grad), Role.GRADIENT, grad_fmt=None, origin=None)


def watch_gradient(wrapper: SparseTensorWrapper) -> None:
    """Hooks `grad_fmt` to a wrapper. This is done on use, since copies of a tensor lose hooks."""
    stages = wrapper._contents.grad_fmt
    if stages is None or wrapper._watched:
        return
    with torch._C.DisableTorchFunctionSubclass():
        # The gradient of a copy such as `w.half()` is sparsified when it reaches w.
        made_here = issubclass(getattr(wrapper.grad_fn, "_forward_cls", object), TakesWrappers)
        if wrapper.requires_grad and (wrapper.is_leaf or made_here):
            wrapper.register_hook(partial(sparsify_gradient, stages))
            wrapper._watched = True


def sparsified(tensor: Tensor, stages: Stages, grad_fmt: Stages | None) -> Tensor:
    if isinstance(tensor, SparseTensorWrapper):
        watch_gradient(tensor)
    result = _Sparsify.apply(tensor, stages, grad_fmt)
    if isinstance(result, SparseTensorWrapper):
        result._watched = result.requires_grad
    return result


class _Sparsify(TakesWrappers):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, stages: Stages, grad_fmt: Stages | None) -> Tensor:
        ctx.grad_fmt, ctx.understood = grad_fmt, understands_wrappers(tensor)
        result = run_stages(stages, tensor)
        return in_role(result, Role.ACTIVATION, grad_fmt=grad_fmt, after_update=None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.grad_fmt is not None:
            grad = sparsify_gradient(ctx.grad_fmt, grad)
        return grad if ctx.understood else grad.to_dense(), None, None
