"""A layer under tensor parallelism: its Parameters are DTensors, and a rank multiplies by its part.

A rank's part is whole tiles, groups or blocks, so its mask is that of the whole weight.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from thinly import functional, guards, parallel
from thinly._modes import as_computed
from thinly.weights import Pattern

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Split:
    """`dim` is that of the (out, in) weight along which the `ranks` share it."""

    def __init__(self, layer: Any, mesh: "DeviceMesh", dim: int, unit: int, units: str) -> None:
        self.dim, self.ranks, self.rank = dim, mesh.size(), mesh.get_local_rank()
        who, size = layer._who(), (layer.out_features, layer.in_features)[dim]
        if layer._is_fsdp_managed_module or any(map(parallel.is_sharded, layer.parameters())):
            raise ValueError(f"{who}: it is sharded already; split it once, and before FSDP2")
        if size % (self.ranks * unit):
            cut = f"equal shards that cut through no {units}" if unit > 1 else "equal shards"
            raise ValueError(
                f"{who}: its {size} {('outputs', 'inputs')[dim]} do not make {self.ranks} {cut}; "
                f"they must be a multiple of {self.ranks * unit}"
            )
        self.extent = size // self.ranks

    def distribute(
        self, layer: Any, name: str, whole: Tensor, dim: int, mesh: "DeviceMesh", source: int | None
    ) -> None:
        """Puts `whole`, sharded along `dim`, in the place of the Parameter, and shards the bias."""
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        changes: dict[str, Any] = {name: (whole, Shard(dim))}
        if layer.bias is not None:
            changes["bias"] = layer.bias, Replicate() if self.dim else Shard(0)
        for key, (tensor, placement) in changes.items():
            old = layer._parameters[key]
            new = distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=source)
            layer._parameters[key] = nn.Parameter(new, old.requires_grad)
            guards.retire(old, f"{layer._who()} was split by tensor parallelism", layer)
        layer._split = self

    def forward(self, layer: Any, input: Any, stored: Any) -> Tensor:
        """The input is replicated or sharded as the weight needs, and so is the result."""
        from torch.distributed.tensor import DTensor, Partial, Shard

        layer._check_input(input, stored)
        x = input.to_local(grad_placements=None if self.dim else [Partial()])
        bias = None if layer.bias is None else layer.bias.to_local()
        if bias is not None and self.dim and self.rank:
            # The sum over the ranks must hold it once, but each needs its gradient.
            bias = bias - bias.detach()
        y = self._multiply(layer, x, stored.to_local(), bias)
        placement = Partial() if self.dim else Shard(y.dim() - 1)
        return DTensor.from_local(y, stored.device_mesh, [placement], run_check=False)

    def _multiply(self, layer: Any, x: Tensor, stored: Tensor, bias: Tensor | None) -> Tensor:
        return layer._multiply(x, stored, bias)


class PatternSplit(Split):
    """Every rank keeps the whole pattern, and beside it that of its own part.

    2:4 values are sharded as the weight is. Ranks have unequal numbers of blocks, so each fills its
    own up with zeros to the largest number, and their n-th blocks lie side by side along `dim`.
    """

    fingerprint: Tensor

    def __init__(self, layer: Any, mesh: "DeviceMesh", dim: int) -> None:
        who, pattern = layer._who(), layer._pattern()
        if pattern.format == "unstructured":
            raise ValueError(f"{who}: it is unstructured, and only 2:4 and blocks can be split")
        if pattern.first.is_meta:
            raise ValueError(f"{who}: it is on the meta device; load it before you split it")
        self.in_blocks = pattern.format == "block"
        unit = pattern.block[dim] if self.in_blocks else (1, 4)[dim]
        super().__init__(
            layer, mesh, dim, unit, f"{'block' if self.in_blocks else 'group'} of {unit}"
        )
        ranks = SimpleNamespace(process_group=mesh.get_group(), device=mesh.device_type)
        parallel.check_agreement(who, ranks, [pattern.first, pattern.columns])
        self.values_dim = dim + self.in_blocks
        # A layer without values, so that a change of pattern reaches all that derives from it.
        self.part = type(layer)._holding(self._part_of(pattern), layer.values.new_empty(0), None)
        # Whether a state_dict has given the pattern to someone who may write to it.
        self.is_lent = False
        self._note(pattern)

    def values_shape(self, pattern: Pattern) -> tuple[int, ...]:
        if not self.in_blocks:
            return pattern.values_shape
        sides = list(pattern.block)
        sides[self.dim] *= self.ranks
        return int(self._places(pattern)[1].bincount(minlength=1).max()), *sides

    def spread(self, pattern: Pattern, values: Tensor) -> Tensor:
        """From the order of the whole layer's values to that of the DTensor."""
        if not self.in_blocks:
            return values
        spread = values.new_zeros(self.values_shape(pattern))
        self._by_rank(spread)[self._places(pattern)] = values
        return spread

    def collected(self, pattern: Pattern, spread: Tensor) -> Tensor:
        return self._by_rank(spread)[self._places(pattern)] if self.in_blocks else spread

    def check_fit(self, layer: Any, pattern: Pattern, values: Tensor) -> None:
        """Raises unless a checkpoint is that of a layer that was split in the same way."""
        own = layer._pattern()
        same = (pattern.format, pattern.shape, pattern.block) == (own.format, own.shape, own.block)
        shape = layer.values.shape
        if not (same and parallel.is_sharded(values)) or not (
            values.shape == shape == self.values_shape(pattern)
        ):
            raise ValueError(
                f"{layer._who()}: it is split by tensor parallelism, and the checkpoint's values "
                f"are not a DTensor of shape {tuple(shape)} in its format; load it before splitting"
            )

    def follow(self, pattern: Pattern) -> None:
        self.part._set_pattern(self._part_of(pattern))
        self._note(pattern)

    def move(self, fn: Callable[[Tensor], Tensor]) -> None:
        self.part._apply(fn)
        self.fingerprint = fn(self.fingerprint)

    def _part_of(self, pattern: Pattern) -> Pattern:
        return pattern.shard(self.dim, self.rank * self.extent, (self.rank + 1) * self.extent)

    def _by_rank(self, spread: Tensor) -> Tensor:
        """A view of shape (number, rank, rows, cols)."""
        return spread.unflatten(self.values_dim, (self.ranks, -1)).movedim(self.values_dim, 1)

    def _places(self, pattern: Any) -> tuple[Tensor, Tensor]:
        """For each block, its number among those of its rank, and that rank."""
        lines = pattern.coordinates()[self.dim]
        owners = lines // (self.extent // pattern.block[self.dim])
        earlier = nn.functional.one_hot(owners, self.ranks).cumsum(0) - 1
        return earlier.gather(1, owners[:, None])[:, 0], owners

    def _note(self, pattern: Pattern) -> None:
        self.versions, self.fingerprint = _versions(pattern), _fingerprint(pattern)

    def _multiply(self, layer: Any, x: Tensor, stored: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_lent:
            self._notice_writes(layer, stored)
        pattern, x = self.part._pattern(), as_computed(x, stored)
        values = stored[: pattern.values_shape[0]] if self.in_blocks else stored
        return functional.fixed_linear(pattern, values.to(x.dtype), x, bias)

    def _notice_writes(self, layer: Any, stored: Tensor) -> None:
        pattern = layer._pattern()
        if torch.compiler.is_compiling():
            torch._assert_async(
                _fingerprint(pattern) == self.fingerprint,
                "thinly: a split layer's pattern was overwritten; call load_state_dict afterwards",
            )
        elif _versions(pattern) != self.versions:
            pattern.validate(layer._who())
            if self.in_blocks and self.values_shape(pattern)[0] != len(stored):
                raise ValueError(f"{layer._who()}: its pattern was overwritten without its values")
            self.follow(pattern)


def _arrays(pattern: Pattern) -> list[Tensor]:
    return [array for array in (pattern.first, pattern.columns) if array is not None]


def _versions(pattern: Pattern) -> list[int]:
    return [array._version for array in _arrays(pattern)]


def _fingerprint(pattern: Pattern) -> Tensor:
    numbers = torch.cat([array.flatten().int() for array in _arrays(pattern)])
    places = torch.arange(len(numbers), dtype=torch.int32, device=numbers.device)
    return (numbers * (places % 1021 + 1)).sum()
