"""What another module sees when its `forward` reads a layer's weight without calling the layer.

nn.MultiheadAttention does that, and any model may, on any branch. So each read is observed as it
happens, which costs the layer's own calls nothing. A read from inside a forward gets the masked
weight. So does a matrix product in any other method of a module that is called with data, such as
`encode(x)`. Everyone else, such as an optimizer, a hook or a loader, gets what is stored.
"""

import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

from thinly._modes import needs_torch_operations
from thinly.layers.base import conv1d_class
from thinly.parallel import is_sharded

# For each layer whose masked weight has been written out for a reader: the reader's name.
weight_readers: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

_MODULE = nn.Module.__module__
_ATTENTION = nn.MultiheadAttention.forward.__code__

# By name, the tensor operations that need no mask, those that concern the stored Parameter, and
# those that give a view, through which a write must still reach that Parameter.
_DESCRIBING = {
    *("dtype", "device", "shape", "size", "ndim", "dim", "numel", "element_size", "layout"),
    *("__len__", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_floating_point"),
}
_OF_THE_PARAMETER = {
    *("grad", "grad_fn", "is_leaf", "requires_grad", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
_VIEWS = {"data", "detach", "T", "t", "transpose", "view", "__getitem__", "narrow", "diagonal"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "einsum", "tensordot"),
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "inner", "linalg_multi_dot"),
}
# What may lie between a weight and its product, beside a view.
_RECASTS = {"to", "float", "half", "bfloat16", "double", "type_as", "contiguous", "mT", "reshape"}


def shown_weight(layer: Any, stored: Tensor) -> Tensor | None:
    """The masked weight if a module's forward is what asks for it, and else None.

    `layer._masked_weight(stored)` must give it as (out, in), differentiably.
    """
    if is_dynamo_compiling():
        # The compiler drops it if only its dtype or shape is read.
        return _masked(layer, stored)
    forward = reading_forward(sys._getframe(1))
    reader = forward or _reading_method(sys._getframe(1))
    if reader is None or is_sharded(stored):
        return None
    name = getattr(reader, "co_qualname", reader.co_name).rpartition("<locals>.")[2]

    def expand() -> Tensor:
        weight_readers[layer] = name
        return _masked(layer, stored)

    # Attention's fused path, the only one for nested tensors, takes no tensor subclass.
    if reader is _ATTENTION or is_compiling() or needs_torch_operations(stored):
        return expand()
    is_dense = isinstance(layer, ShowsMaskedWeight)
    like, target = _StandIn.apply(stored, layer), stored if is_dense else None
    return _LazyWeight.of(like, expand, target, only_products=is_dense and forward is None)


class ShowsMaskedWeight(nn.Module):
    """For a layer that stores a dense `weight`, and masks it on each call."""

    @property
    def weight(self) -> Any:
        # DataParallel and torch.nn.utils.prune put a plain tensor in the Parameter's place.
        stored = self._parameters.get("weight")
        if stored is None:
            stored = self.__dict__.get("weight")
        if stored is None:
            raise AttributeError("weight")
        shown = shown_weight(self, stored)
        return stored if shown is None else shown

    @weight.setter
    def weight(self, value: Any) -> None:
        self.__dict__["weight"] = value

    @weight.deleter
    def weight(self) -> None:
        del self.__dict__["weight"]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        stored = self._parameters.get("weight")
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name, self.weight if parameter is stored else parameter

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # This is how the `parameters()` of an enclosing module gets to the weight.
        module: nn.Module = self
        if not is_dynamo_compiling() and _lists_parameters(sys._getframe(1)):
            stored = self._parameters.get("weight")
            if stored is not None and (shown := shown_weight(self, stored)) is not None:
                module = nn.Module()
                module._parameters.update(self._parameters, weight=shown)  # type: ignore
        for name, found in super().named_modules(*args, **kwargs):
            yield name, module if found is self else found


class MasksTokens(ShowsMaskedWeight):
    """For a layer that masks its input or its output, which no weight can stand for."""

    def _masked_weight(self: Any, stored: Tensor) -> Tensor:
        raise ValueError(
            f"{self._who()}: another module's forward computes with its weight, which would bypass "
            "the mask; call the layer there, or leave it dense"
        )

    def _own_weight(self) -> Tensor:
        """As it is stored, for the layer's own forward."""
        stored = self._parameters.get("weight")
        stored = self.__dict__.get("weight") if stored is None else stored
        return self.weight if stored is None else stored


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _lists_parameters(frame: FrameType | None) -> bool:
    while frame is not None and _package(frame) == _MODULE:
        if frame.f_code.co_name == "named_parameters":
            return True
        frame = frame.f_back
    return False


def reading_forward(frame: FrameType | None) -> CodeType | None:
    """The forward that this frame works for, unless it is torch's or thinly's own bookkeeping."""
    while frame is not None and (
        _package(frame) in (_MODULE, __name__)
        or (frame.f_code.co_name == "weight" and _package(frame).startswith("thinly."))
    ):
        frame = frame.f_back
    package = "" if frame is None else _package(frame)
    if package.startswith(("thinly.", "torch.")) and not package.startswith("torch.nn.modules."):
        return None
    passed: list[CodeType] = []
    while frame is not None:
        code, package = frame.f_code, _package(frame)
        if code.co_name == "forward":
            return code
        if package == "torch.utils.checkpoint":
            # In backward it repeats a part of a forward.
            return passed[-1] if passed else None
        if package == _MODULE and isinstance(called := frame.f_locals.get("self"), nn.Module):
            # A call runs hooks too, and its forward may have any name.
            own = getattr(inspect.unwrap(called.forward), "__code__", None)
            return own if any(own is each for each in passed) else None
        passed.append(code)
        frame = frame.f_back
    return None


def _reading_method(frame: FrameType | None) -> CodeType | None:
    """The method of a module that was given tensors, if it reads outside any module's call."""
    while frame is not None and frame.f_code.co_name == "weight":
        frame = frame.f_back
    if frame is None or _package(frame).startswith("torch."):
        return None
    found = None
    while frame is not None:
        if _package(frame) == _MODULE or _package(frame).startswith("thinly."):
            return None
        if found is None and _is_method_on_data(frame):
            found = frame.f_code
        frame = frame.f_back
    return found


def _is_method_on_data(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_varnames[:1] != ("self",) or code.co_name in ("__init__", "__setstate__"):
        return False
    names, rest, keywords, values = inspect.getargvalues(frame)
    if not isinstance(values.get("self"), nn.Module) or "state_dict" in names:
        return False
    return any(_holds_tensors(values.get(name)) for name in (*names, rest, keywords) if name)


def _holds_tensors(argument: object) -> bool:
    if isinstance(argument, Mapping):
        argument = list(argument.values())
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(argument))


def _masked(layer: Any, stored: Tensor) -> Tensor:
    """Laid out as the dense layer's weight is."""
    weight = layer._masked_weight(stored)
    return weight.t() if _is_transposed(layer) else weight


def _is_transposed(layer: Any) -> bool:
    return issubclass(getattr(layer, "_dense_class", nn.Linear), conv1d_class() or ())


class _StandIn(torch.autograd.Function):
    """No values, but the masked weight's place in the graph, for a Function that is handed it."""

    @staticmethod
    def forward(ctx: Any, stored: Tensor, layer: Any) -> Tensor:
        ctx.layer, ctx.stored = layer, stored
        shape = layer.out_features, layer.in_features
        return stored.new_full((), math.nan).expand(shape[::-1] if _is_transposed(layer) else shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        again, leaf = torch.is_grad_enabled(), ctx.stored.detach().requires_grad_()
        with torch.enable_grad():
            masked = _masked(ctx.layer, leaf)
        return torch.autograd.grad(masked, leaf, grad, create_graph=again)[0], None


class _LazyWeight(Tensor):
    """The masked weight, written out only for an operation that reads its values."""

    _is_param = True
    _expand: Callable[[], Tensor]
    # Where writes go, or None if nothing dense is stored.
    _stored: Tensor | None
    # The values whose address has been given out.
    _held: Tensor | None = None
    # Outside a forward, anything but a product may be bookkeeping, and gets what is stored.
    _only_products = False

    @staticmethod
    def of(
        like: Tensor, expand: Callable[[], Tensor], stored: Tensor | None, only_products: bool
    ) -> "_LazyWeight":
        lazy = like.as_subclass(_LazyWeight)
        lazy._expand, lazy._stored, lazy._only_products = expand, stored, only_products
        return lazy

    def _parameter_behind(self) -> Tensor | None:
        """The guards give it to an optimizer or a module that has been handed this tensor."""
        return self._stored if isinstance(self._stored, nn.Parameter) else None

    def _values(self) -> Tensor:
        return self._expand() if self._held is None else self._held

    def _target(self) -> Tensor:
        if self._stored is None:
            raise TypeError(
                "thinly: a pruned layer has no dense weight to change; change its values, "
                "or leave the layer out with exclude="
            )
        return self._stored

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        first = args[0] if args else kwargs.get("tensor")
        is_own = isinstance(first, cls)
        if is_own and (
            name in _DESCRIBING or (name in _OF_THE_PARAMETER and first._stored is None)
        ):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if is_own and (name in _VIEWS or (name in _RECASTS and first._only_products)):
            return first._view(lambda tensor: func(tensor, *args[1:], **kwargs))
        if is_own and name == "data_ptr" and not first._only_products:
            first._held = first._values()
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if name in _OF_THE_PARAMETER:
            targets = tree_leaves((args, kwargs))
        else:
            targets = tree_leaves((first if writes else None, kwargs.get("out")))

        def resolved(lazy: _LazyWeight) -> Tensor:
            is_target = any(lazy is each for each in targets)
            if is_target or (lazy._only_products and name not in _PRODUCTS):
                return lazy._target()
            return lazy._values()

        args, kwargs = tree_map_only(cls, resolved, (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, view: Callable[[Tensor], Tensor]) -> "_LazyWeight":
        with torch._C.DisableTorchFunctionSubclass():
            like = view(self)
        stored = None if self._stored is None else view(self._stored)
        return _LazyWeight.of(like, lambda: view(self._values()), stored, self._only_products)
