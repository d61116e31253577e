"""Carrying tensors that are shaped like a layer's values from one pattern to another."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from thinly._checks import check_tensor
from thinly.layers._distributed import shard_like, whole
from thinly.ops._pattern import Pattern

Carry = Callable[[Tensor], Tensor]


def carrier(who: str, old: Pattern, new: Pattern) -> Carry:
    """Entries that both patterns keep move to their new slots. All other slots are zero."""
    size = old.shape[0] * old.shape[1]
    known, slots = old.positions().sort()
    wanted = new.positions()
    # A sentinel that matches nothing gives every search a result.
    known = torch.cat([known, known.new_tensor([size + 1])])
    found = torch.searchsorted(known, wanted)
    targets = ((known[found] == wanted) & (wanted < size)).nonzero().flatten()
    sources = slots[found[targets]]
    old_shape, new_shape, count = old.values_shape, new.values_shape, new.slots

    def carry(tensor: Tensor) -> Tensor:
        check_tensor(who, "what is carried", tensor)
        if tensor.shape != old_shape:
            raise ValueError(
                f"{who}: only a tensor shaped like the old values, {old_shape}, can be carried, "
                f"not {tuple(tensor.shape)}"
            )
        flat = whole(tensor).flatten()
        result = flat.new_zeros(count)
        result[targets.to(flat.device)] = flat[sources.to(flat.device)]
        return shard_like(result.view(new_shape), tensor)

    return carry


def carried_state(
    who: str, optimizer: torch.optim.Optimizer, values: Tensor, carry: Carry, resized: bool
) -> dict[str, Tensor]:
    """The optimizer's state for each weight, in the new order. Nothing is changed yet."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{who}: expected an optimizer, not {type(optimizer).__name__}")
    if not any(p is values for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            f"{who}: the optimizer does not hold this layer's values; "
            "build it after pruning, and pass it to every update_mask"
        )
    carried = {}
    for name, state in optimizer.state.get(values, {}).items():
        if not isinstance(state, Tensor) or state.dim() == 0:
            continue
        if state.shape == values.shape:
            carried[name] = carry(state)
        elif resized:
            raise ValueError(
                f"{who}: the optimizer's {name!r} is not one number for each weight, so it cannot "
                "follow; keep the number of kept weights, or build a new optimizer"
            )
    return carried


def replace_parameters(optimizer: torch.optim.Optimizer, new: Mapping[int, Tensor]) -> None:
    """`new` goes by the ids of the old Parameters, whose places and state it takes over."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if id(old) in new:
                group["params"][position] = new[id(old)]
                if old in optimizer.state:
                    optimizer.state[new[id(old)]] = optimizer.state.pop(old)
