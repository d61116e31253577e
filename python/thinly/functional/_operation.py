"""The one way in which a layer's computation gets its backward.

Of torch's ways, a plain Function costs the host least. Compilers would drop its backward, so they
are shown a twin: an operator that calls the Function once they trace beneath autograd. What they
record is then the library's own operators, and a compiled graph runs none of this Python.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_exporting

from thinly._library import restored

Step = Callable[..., Any]


class Operation:
    """A computation with a backward, called with the inputs that `schema` lists.

    Args:
        name: The twin is `thinly::name`.
        schema: The inputs, such as "Tensor x, Tensor? bias, int mode". An eager call is not held
            to it.
        differentiable: How many inputs, from the first, may get a gradient.
        run: Takes the inputs and then `needed`, with a bit for each input whose gradient may be
            asked for. Returns the result, then any new tensors that backward needs, or None.
        save: Takes the context, what `run` took, and what it returned.
        backward: Takes the context and the result's gradient, and returns the gradients of the
            first inputs, as many as it likes. Compilers trace it, so it may only call operators.
        fake: Gives the shapes of what `run` returns. Pass it only if `run` cannot be traced;
            compiled graphs then call `run` itself.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        differentiable: int,
        run: Step,
        save: Step,
        backward: Step,
        fake: Step | None = None,
    ) -> None:
        nothing = (None,) * (differentiable + 1)

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            inputs = arguments[-1]
            outputs = run(*inputs)
            save(ctx, inputs, outputs)
            return outputs[0]

        def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            try:
                return (*backward(ctx, grad), *nothing)[: differentiable + 1]
            except (RuntimeError, ValueError) as error:
                raise restored(error) from None

        def whole_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
            rest = len(ctx.needs_input_grad) - differentiable - 1
            return *gradients(ctx, grads[0]), *(None,) * rest

        def save_whole(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*output[1:])
            save(ctx, inputs, [None if _is_absent(each) else each for each in output])

        def twin(*inputs: Any) -> Tensor:
            onnx = sys.modules.get("torch.onnx")
            if onnx is not None and onnx.is_in_onnx_export():
                raise ValueError(
                    "ONNX has no operator for thinly's layers; call thinly.densify(model) first"
                )
            # An exported program has no guards, so any of its inputs may need a gradient later.
            if is_exporting():
                present = (t is not None for t in inputs[:differentiable])
                return whole(*inputs, sum(bit << index for index, bit in enumerate(present)))[0]
            if fake is not None:
                return whole(*inputs, _needed(inputs[:differentiable]))[0]
            return self.eager(*inputs)

        members = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        self._apply = bare_apply(type(name, (torch.autograd.Function,), members))
        self._run, self._differentiable = run, differentiable

        whole = torch.library.custom_op(
            f"thinly::{name}_whole",
            lambda *inputs: _filled(run(*inputs)),
            mutates_args=(),
            schema=f"({schema}, int needed) -> Tensor[]",
        )
        whole.register_fake(lambda *inputs: _filled((fake or run)(*inputs)))
        whole.register_autograd(whole_gradients, setup_context=save_whole)
        torch.library.define(f"thinly::{name}", f"({schema}) -> Tensor")
        torch.library.impl(f"thinly::{name}", "CompositeImplicitAutograd", twin)
        self.twin: Step = getattr(torch.ops.thinly, name).default

    def __call__(self, *inputs: Any) -> Tensor:
        return self.twin(*inputs) if is_compiling() else self.eager(*inputs)

    def eager(self, *inputs: Any) -> Tensor:
        """The call, for a caller that knows that no compiler is tracing it."""
        leaves = inputs[: self._differentiable]
        needed = _needed(leaves)
        try:
            # Autograd spends time on each argument, so it gets only the leaves one by one.
            return self._apply(*leaves, (*inputs, needed)) if needed else self._run(*inputs, 0)[0]
        except (RuntimeError, ValueError) as error:
            raise restored(error) from None


def _needed(leaves: Sequence[Tensor | None]) -> int:
    needed, bit = 0, 1
    if is_grad_enabled():
        for leaf in leaves:
            if leaf is not None and leaf.requires_grad:
                needed |= bit
            bit <<= 1
    return needed


def _filled(outputs: Sequence[Any]) -> list[Tensor]:
    """An operator's list of tensors can hold no None, so an empty bool tensor stands for it."""
    return [outputs[0].new_empty(0, dtype=torch.bool) if t is None else t for t in outputs]


def _is_absent(output: Tensor) -> bool:
    return output.dtype is torch.bool and output.numel() == 0


def bare_apply(function: type[torch.autograd.Function]) -> Step:
    """`function.apply` without its Python preamble, which serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
