"""The three registries. A registration is checked when it is made, and the latest one wins."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from thinly.extend import _signatures
from thinly.extend._names import name_of
from thinly.extend.sparsifiers import KeepAll
from thinly.extend.wrapper import SparseTensorWrapper, check_format

Function = TypeVar("Function", bound=Callable[..., Any])
Formats = tuple[type | None, ...]
# For each result, the sparsifier's class and the format. No entries means that all are dense.
Results = tuple[tuple[type, type], ...]
DENSE = (KeepAll, Tensor)


@dataclass(frozen=True)
class Implementation:
    function: Callable[..., Any]
    inp: Formats
    results: Results
    grad_out: Formats = ()


SPARSIFIERS: dict[tuple[type, type, type], Callable[..., Any]] = {}
FORWARD: dict[Any, list[Implementation]] = {}
BACKWARD: dict[Any, list[Implementation]] = {}
# What calls have worked out from the two tables above.
RESOLVED: dict[Any, Any] = {}


def register_sparsifier_implementation(
    sparsifier: type, inp: type, out: type
) -> Callable[[Function], Function]:
    """Decorates `f(sparsifier, tensor, grad_fmt=None)`, which returns the tensor as an `out`.

    Args:
        sparsifier: The class of the sparsifiers that it serves.
        inp: The format that it takes. `torch.Tensor` is dense; any other comes in a wrapper.
        out: The format that it returns, in a `SparseTensorWrapper` unless it is `torch.Tensor`.
    """
    who = "register_sparsifier_implementation"
    _check_sparsifier_class(who, "sparsifier", sparsifier)
    check_format(who, "inp", inp)
    check_format(who, "out", out)

    def register(function: Function) -> Function:
        _check_signature(who, function, "sparsifier", "tensor", "grad_fmt=None")

        @functools.wraps(function)
        def remembering(sparsifier: Any, *args: Any, **kwargs: Any) -> Any:
            result = function(sparsifier, *args, **kwargs)
            if isinstance(result, SparseTensorWrapper):
                result._contents.origin = sparsifier
            return result

        SPARSIFIERS[sparsifier, inp, out] = remembering
        return remembering  # type: ignore[return-value]

    return register


def register_fwd_op_impl(
    operator: Callable[..., Any], inp: Sequence[type | None], out: Sequence[Any] | None = None
) -> Callable[[Function], Function]:
    """Decorates `f(ctx, inputs, output_sparsifiers)`, which computes an operator.

    Args:
        operator: A torch function, such as `F.linear`.
        inp: The format of each argument. `torch.Tensor` matches a dense tensor or an absent one,
            and None whatever is not a tensor.
        out: None for dense results, or a (sparsifier class, format) pair for each.
    """
    who = "register_fwd_op_impl"
    formats, results = _checked_inputs(who, operator, inp), _checked_results(who, "out", out)

    def register(function: Function) -> Function:
        _check_signature(who, function, "ctx", "inputs", "output_sparsifiers")
        _add(FORWARD, operator, Implementation(function, formats, results))
        return function

    return register


def register_bwd_op_impl(
    operator: Callable[..., Any],
    grad_out: Sequence[type] | None = None,
    grad_inp: Sequence[Any] | None = None,
    inp: Sequence[type | None] = (),
) -> Callable[[Function], Function]:
    """Decorates `f(ctx, grad_outputs, input_sparsifiers)`, which returns one gradient per input.

    Args:
        operator: A torch function, such as `F.linear`.
        grad_out: None for dense incoming gradients, or the format of each.
        grad_inp: None for dense results, or a (sparsifier class, format) pair for each input.
        inp: As for the forward implementation whose `ctx` it reads.
    """
    who = "register_bwd_op_impl"
    formats = _checked_inputs(who, operator, inp)
    results = _checked_results(who, "grad_inp", grad_inp)
    if grad_inp is not None and len(grad_inp) != len(formats):
        raise ValueError(
            f"{who}: grad_inp has {len(grad_inp)} entries, but inp has {len(formats)}; "
            "give one for each input, or None"
        )
    incoming = () if grad_out is None else _checked_formats(who, "grad_out", grad_out)
    if all(format in (Tensor, None) for format in incoming):
        incoming = ()

    def register(function: Function) -> Function:
        _check_signature(who, function, "ctx", "grad_outputs", "input_sparsifiers")
        _add(BACKWARD, operator, Implementation(function, formats, results, incoming))
        return function

    return register


def _add(table: dict[Any, list[Implementation]], operator: Any, entry: Implementation) -> None:
    for spelling in _signatures.spellings(operator):
        table[spelling] = [entry, *table.get(spelling, ())]
    RESOLVED.clear()


def _check_signature(who: str, function: Any, *parameters: str) -> None:
    wanted = f"f({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{who}: it decorates a function {wanted}, not {function!r}")
    signature = inspect.signature(function)
    try:
        signature.bind(*parameters)
    except TypeError:
        name = getattr(function, "__name__", "the function")
        raise TypeError(f"{who}: {name} takes {signature}; define it as {wanted}") from None


def _check_sparsifier_class(who: str, what: str, value: Any) -> None:
    if not isinstance(value, type):
        raise TypeError(
            f"{who}: {what} is {value!r}; pass the sparsifier's class, not an instance of it"
        )


def _checked_formats(who: str, what: str, formats: Any) -> Formats:
    if not isinstance(formats, tuple | list) or not formats:
        raise TypeError(
            f"{who}: {what} is {name_of(formats)}; pass a tuple with a format for each, "
            "such as (torch.Tensor, MyFormat, torch.Tensor)"
        )
    for position, format in enumerate(formats):
        if format is not None:
            check_format(who, f"{what}[{position}]", format)
    return tuple(formats)


def _checked_inputs(who: str, operator: Any, inp: Any) -> Formats:
    if not _is_overridable(operator):
        raise TypeError(
            f"{who}: the operator {name_of(operator)} does not pass through __torch_function__; "
            "pass a torch function such as F.linear, or torch.overrides.wrap_torch_function's"
        )
    if _signatures.is_in_place(operator):
        raise ValueError(
            f"{who}: {name_of(operator)} works in place; give the format a method of that name"
        )
    formats = _checked_formats(who, "inp", inp)
    if operator is torch.nn.functional.linear and len(formats) != 3:
        raise ValueError(
            f"{who}: inp has {len(formats)} entries, but F.linear takes (input, weight, bias); "
            "give all three, since torch.Tensor matches an absent bias too"
        )
    known = _signatures.parameters(operator) if inspect.isfunction(operator) else None
    if known is not None:
        required = sum(default is inspect.Parameter.empty for _, default in known)
        if not required <= len(formats) <= len(known):
            raise ValueError(
                f"{who}: inp has {len(formats)} entries, but {name_of(operator)} takes "
                f"({', '.join(name for name, _ in known)}); give one for each argument"
            )
    return formats


def _is_overridable(operator: Any) -> bool:
    if isinstance(operator, type | torch.nn.Module) or not callable(operator):
        return False
    if inspect.isfunction(operator):
        own = {"handle_torch_function", "has_torch_function"} & set(operator.__code__.co_names)
        return bool(own) or operator in torch.overrides.get_testing_overrides()
    owner = getattr(operator, "__objclass__", operator)
    module = getattr(owner, "__module__", None) or "torch"
    return module.startswith("torch")


def _checked_results(who: str, what: str, results: Any) -> Results:
    if results is None:
        return ()
    remedy = "pass None for dense, or pairs such as [(KeepAll, MyFormat)]"
    if not isinstance(results, tuple | list):
        raise TypeError(f"{who}: {what} is {name_of(results)}; {remedy}")
    pairs = tuple(DENSE if entry in (None, Tensor) else entry for entry in results)
    for position, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{who}: {what}[{position}] is {name_of(pair)}; {remedy}")
        _check_sparsifier_class(who, f"{what}[{position}][0]", pair[0])
        check_format(who, f"{what}[{position}][1]", pair[1])
    pairs = tuple((sparsifier, format) for sparsifier, format in pairs)
    return () if all(pair == DENSE for pair in pairs) else pairs
