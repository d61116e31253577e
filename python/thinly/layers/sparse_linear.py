"""The layer that stores, trains and multiplies only the weights of a fixed pattern."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune as torch_prune

from thinly import functional, guards, parallel, weights
from thinly._checks import check_matrix, check_numbers, check_same_device, check_tensor
from thinly._library import restored
from thinly._modes import as_computed, is_plain_eager, needs_torch_operations
from thinly.functional import LINEAR
from thinly.layers._alignment import aligned
from thinly.layers._packed import Packed, put_first
from thinly.layers._split import PatternSplit
from thinly.layers.base import Layer, current, is_conv1d
from thinly.layers.semi_sparse import SemiSparseWeight
from thinly.weights import Carry, CsrPattern, Pattern, unwatched


class SparseLinear(Packed):
    """`y = x W^T + b`, where W is `values` on a fixed pattern and zero elsewhere.

    Make one with `from_dense`, `from_csr` or `thinly.prune`. The constructor gives a layer that
    keeps no weight, for `load_state_dict` to fill.
    """

    values: nn.Parameter

    _products: ClassVar = {
        "linear": "the output",
        "transposed": "the input gradient",
        "sampled": "the weight gradient",
    }

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = weights.checked_shape(type(self).__name__, (out_features, in_features))
        self.out_features, self.in_features = shape
        self.values = nn.Parameter(torch.zeros(0, device=device, dtype=dtype))
        zeros = self.values.new_zeros
        self.register_parameter("bias", nn.Parameter(zeros(out_features)) if bias else None)
        offsets, columns = zeros(out_features + 1, dtype=torch.int64), zeros(0, dtype=torch.int32)
        self._set_pattern(CsrPattern(offsets, columns, shape, 0))

    @classmethod
    def from_dense(
        cls, linear: nn.Linear, mask: Any = None, *, format: str | None = None
    ) -> "SparseLinear":
        """A new layer with copies of the weights under `mask`, and of the bias.

        Args:
            linear: It is left as it is.
            mask: (out, in), of bools or of zeros and ones. By default, the non-zeros.
            format: "unstructured", "2:4" or "block". By default it is found from the mask.
        """
        who = f"{cls.__name__}.from_dense"
        if not isinstance(linear, nn.Linear):
            raise TypeError(
                f"{who}: expected an nn.Linear, not {type(linear).__name__}; "
                "use thinly.prune for whole models and for Conv1D"
            )
        weight, kept, requires_grad = weight_and_mask(who, linear)
        if mask is not None:
            shape = (linear.out_features, linear.in_features)
            kept = weights.as_mask(who, mask, shape, "(out, in)").to(weight.device)
        pattern = weights.from_mask(who, weight != 0 if kept is None else kept, format)
        layer = cls._holding(pattern, functional.gather(pattern, weight), linear.bias)
        layer.values.requires_grad_(requires_grad)
        return layer.train(linear.training)

    @classmethod
    def from_csr(
        cls,
        shape: Sequence[int],
        row_offsets: Tensor,
        column_indices: Tensor,
        values: Tensor,
        bias: Tensor | None = None,
    ) -> "SparseLinear":
        """A new unstructured layer of `shape` (out, in), with copies of `values` and `bias`.

        Columns may come in any order within a row. The layer sorts them.
        """
        who = f"{cls.__name__}.from_csr"
        pattern, order = weights.from_indices(who, shape, row_offsets, column_indices)
        weights.check_values(who, pattern, values)
        if bias is not None:
            check_tensor(who, "the bias", bias)
            check_numbers(who, "the bias", bias)
            check_same_device(who, "the bias", bias, "values", values)
            if bias.shape != pattern.shape[:1]:
                raise ValueError(
                    f"{who}: the bias has shape {tuple(bias.shape)}, "
                    f"but must be {pattern.shape[:1]}"
                )
        values = values.detach()
        values = values.clone() if order is None else values[order.to(values.device)]
        return cls._holding(pattern.smallest().to(values.device), values, bias)

    @classmethod
    def _holding(cls, pattern: Pattern, values: Tensor, bias: Tensor | None) -> "SparseLinear":
        layer = cls(pattern.shape[1], pattern.shape[0], False, "meta")
        layer.values = nn.Parameter(values)
        if bias is not None:
            trains = bias.requires_grad or not isinstance(bias, nn.Parameter)
            layer.bias = nn.Parameter(parallel.whole(bias).clone(), trains)
        layer._hold(pattern)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        parameters: Any = self._parameters
        plain = "values" in parameters and "bias" in parameters
        values = parameters["values"] if plain else self.values
        bias = parameters["bias"] if plain else self.bias
        if self._split is not None:
            return self._split.forward(self, input, values)
        direct = is_plain_eager(input) and not values.is_meta
        if not direct:
            self._check_input(input, values)
        # A step is often bound by the host, so a bad input is explained only once it has failed.
        try:
            x = as_computed(input, values)
            computed = values if values.dtype is x.dtype else values.to(x.dtype)
            if not direct and needs_torch_operations(x):
                return functional.fixed_linear(self._pattern(), computed, x, bias)
            buffers = self._buffers
            if "bitmask" in buffers:
                first, columns = unwatched(buffers["bitmask"]), None
            else:
                first = unwatched(buffers["row_offsets"])
                columns = unwatched(buffers["column_indices"])
            product = LINEAR.eager if direct else LINEAR.twin
            return product(computed, x, bias, None, first, columns, self._layout, False, False)
        except (AttributeError, IndexError, RuntimeError, ValueError) as error:
            self._check_input(input, values)
            raise restored(error, self._who()) from None

    def __delattr__(self, name: str) -> None:
        # torch's parametrizations start with this, and would then fail on the name.
        if name == "values" and name in self._parameters:
            raise ValueError(
                f"{self._who()}: its values can be neither deleted nor parametrized; "
                "use thinly.densify and parametrize the dense weight"
            )
        super().__delattr__(name)

    def _enlist(self) -> None:
        super()._enlist()
        guards.packs(self)

    def _dense_weight(self) -> Tensor:
        return self._masked_weight(self._stored_weight())

    def _stored_weight(self) -> Tensor:
        """All its values, in the order of its pattern."""
        values = parallel.whole(current(self, "values"))
        return values if self._split is None else self._split.collected(self._pattern(), values)

    def _split_over(self, mesh: Any, dim: int, source: int | None) -> None:
        self._check_own("values", "splitting it")
        split = PatternSplit(self, mesh, dim)
        self._check_change(self._pattern(), new_values=True)
        values = split.spread(self._pattern(), self.values.detach())
        split.distribute(self, "values", values, split.values_dim, mesh, source)

    def _check_own(self, name: str, action: str) -> None:
        self._check_unsplit(action)
        super()._check_own(name, action)

    def _set_pattern(self, pattern: Pattern, new_values: bool = False) -> None:
        super()._set_pattern(pattern, new_values)
        if self._split is not None:
            self._split.follow(self._pattern())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._split is not None:
            self._split.move(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._split is not None:
            self._split.is_lent = True
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _plans(self, tokens: int, dtype: torch.dtype) -> dict[str, str]:
        if self._split is not None:
            return self._split.part._plans(tokens, dtype)
        return functional.plans(self._pattern(), dtype, tokens, layer=True)

    def _masked_weight(self, stored: Tensor) -> Tensor:
        """The (out, in) matrix, with a gradient for `stored`."""
        return functional.expand(self._pattern(), stored)

    def update_mask(
        self, mask: Any, optimizer: torch.optim.Optimizer | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Changes the pattern. Weights that stay keep their value, gradient and optimizer state.

        New weights start at zero. `values` stays the same Parameter while its shape does, and is
        otherwise replaced, in `optimizer` too. The format stays if the mask fits it. Under DDP or
        FSDP2, every rank must pass the same mask, and it must keep the format and the count.

        Returns:
            A function that carries any tensor shaped like the old `values` into the new order.
        """
        who = f"{self._who()}.update_mask"
        self._check_own("values", "update_mask")
        old, values = self._pattern(), self.values
        if self._is_fsdp_managed_module and not parallel.is_sharded(values):
            raise ValueError(f"{who}: FSDP2 has gathered the values; call reshard() first")
        with torch.inference_mode(False):
            mask = weights.as_mask(who, mask, old.shape, "(out, in)").to(old.device)
            new = old.with_mask(mask) or weights.from_mask(who, mask)
        group = values if parallel.is_sharded(values) else parallel.ddp_around(self)
        if group is not None:
            parallel.check_agreement(who, group, [new.first, new.columns])
            if new.values_shape != old.values_shape:
                raise ValueError(
                    f"{who}: under DDP or FSDP2 the values must stay {self.format} of shape "
                    f"{old.values_shape}, but the mask needs {new.values_shape}; "
                    "keep the format and the count, or change the mask before wrapping"
                )
        if isinstance(optimizer, torch.optim.Optimizer) and not any(
            p is values for each in optimizer.param_groups for p in each["params"]
        ):
            raise ValueError(
                f"{who}: the optimizer does not hold this layer's values; "
                "build it after pruning, and pass it to every update_mask"
            )
        return self._follow(new, optimizer)

    def _follow(self, pattern: Pattern, optimizer: Any = None) -> Carry:  # type: ignore[override]
        who, values = f"{self._who()}.update_mask", self.values
        resized = pattern.values_shape != values.shape
        with torch.inference_mode(not resized and values.is_inference()), torch.no_grad():
            carry = weights.carrier(who, self._pattern(), pattern)
            moved, grad = carry(values), None if values.grad is None else carry(values.grad)
            new = nn.Parameter(moved, values.requires_grad) if resized else values
            moves: Any = {} if optimizer is None else {values: (new, carry)}
            commit = guards.follow(who, optimizer, moves) if moves else None
            self._set_pattern(pattern, new_values=resized)
            if resized:
                guards.retire(values, f"{who} changed the number of kept weights", self)
                self.values, new.grad = new, grad
            else:
                # In place, because DDP's buckets and CUDA graphs point to this memory.
                values.copy_(moved)
                if values.grad is not None and grad is not None:
                    values.grad.copy_(grad)
            if commit is not None:
                commit()
        return carry

    @contextlib.contextmanager
    def dense_grad(self) -> Iterator[Tensor]:
        """Gives an (out, in) tensor, to which each backward pass adds the unmasked weight gradient.

        It is this rank's own gradient, and has the scale of the loss.
        """
        self._check_unsplit("dense_grad")
        if not self.values.requires_grad:
            raise ValueError(
                f"{self._who()}.dense_grad: the values are frozen; call requires_grad_() on them"
            )
        pattern = self._pattern()
        watchers = weights.derived(pattern.first).users.watchers
        dtype = torch.promote_types(self.values.dtype, torch.float32)
        watchers.append(total := torch.zeros(pattern.shape, dtype=dtype, device=pattern.device))
        try:
            yield total
        finally:
            watchers[:] = [other for other in watchers if other is not total]

    def _adopt(self, pattern: Pattern, state: dict[str, Tensor]) -> None:
        if self._split is not None:
            self._split.check_fit(self, pattern, state["values"])
            return
        who, values, shape = self._who(), self.values, pattern.values_shape
        super()._adopt(pattern, state)
        if "scales" in state:
            raise ValueError(
                f"{who}: the checkpoint's layer is quantized; "
                "call thinly.quantize first, or use thinly.load"
            )
        if values.shape == shape:
            return
        self._check_own("values", "loading another number of them")
        if self._is_fsdp_managed_module or parallel.ddp_around(self) is not None:
            raise ValueError(
                f"{who}: the checkpoint's values have shape {shape}, not {tuple(values.shape)}; "
                "load it before wrapping the model in DDP or FSDP2"
            )
        room = values.new_zeros(shape)
        if values.is_inference():
            self.values = nn.Parameter(room, values.requires_grad)
            return
        # The Parameter stays, for an optimizer that holds it. Passing through another dtype makes
        # autograd forget its old shape.
        values.grad = None
        values.data = values.new_zeros(0, dtype=torch.complex64)
        values.data = room

    def _drop_values(self) -> None:
        guards.retire(self.values, f"{self._who()} was made dense", self)
        del self._parameters["values"]


def weight_and_mask(who: str, module: Any) -> tuple[Tensor, Tensor | None, bool]:
    """A linear layer's detached (out, in) weight, the mask that it has, and whether it trains."""
    if isinstance(module, Layer):
        module._check_unsplit("pruning")
    if isinstance(module, Packed):
        stored: Any = module._parameters.get("values_orig", module.values)
    else:
        stored = getattr(module, "weight_orig" if is_pruned_by_torch(module) else "weight")
    if stored.is_meta:
        raise ValueError(f"{who}: the weight is on the meta device; load it first")
    if isinstance(module, Packed):
        return module._dense_weight(), module.mask(), stored.requires_grad
    weight, mask = aligned(parallel.whole(stored)), None
    check_matrix(who, "the weight", weight)
    if is_pruned_by_torch(module):
        weight, mask = weight * module.weight_mask, module.weight_mask != 0
    if is_conv1d(module):
        weight, mask = weight.t(), None if mask is None else mask.t()
    if mask is None and isinstance(module, SemiSparseWeight):
        mask = module.mask()
    return weight, mask, stored.requires_grad


def is_pruned_by_torch(module: nn.Module) -> bool:
    """Whether torch.nn.utils.prune has put a mask on its weight."""
    return "weight_orig" in module._parameters and "weight_mask" in module._buffers


def carrier_to(who: str, layer: Any, pattern: Pattern) -> Carry:
    """From a tensor shaped like any linear layer's stored weight to values on the pattern."""
    if isinstance(layer, SparseLinear):
        return weights.carrier(who, layer._pattern(), pattern)
    conv1d = is_conv1d(layer)

    def carry(tensor: Tensor) -> Tensor:
        matrix = tensor.detach().to(pattern.device)
        return pattern.gather(matrix.t() if conv1d else matrix).to(tensor.device)

    return carry


def make_sparse(module: Any, name: str, pattern: Pattern, values: nn.Parameter) -> None:
    """Turns a linear layer into a `SparseLinear` in place."""
    if isinstance(module, SemiSparseWeight | Packed) and not isinstance(module, SparseLinear):
        module._prepare_densify(False, {})()
    if isinstance(module, SparseLinear):
        module._check_own("values", "a new pattern")
        module._check_change(pattern, new_values=True)
        old, module.values = module.values, values
    else:
        if is_pruned_by_torch(module):
            torch_prune.remove(module, "weight")
        old, dense_class = module.weight, type(module)
        module.__class__ = SparseLinear
        if dense_class is not nn.Linear:
            module._dense_class = dense_class
        del module._parameters["weight"]
        put_first(module, "values", values)
    module.out_features, module.in_features = pattern.shape
    module._name = name
    module._set_pattern(pattern, new_values=True)
    guards.retire(old, f"{module._who()} was pruned, quantized or loaded", module)
