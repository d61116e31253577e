"""A `state_dict` that no plain layer loads into something that computes otherwise.

`weight` is what a plain layer would need: the masked weight, or a lone zero where none would
do. The Parameter itself lies beside it as `unmasked`, so writes through the dict still reach it.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thinly import guards, parallel

DCP = "torch.distributed.checkpoint.state_dict"


class MaskedState(nn.Module):
    @property
    def unmasked(self) -> Tensor | None:
        """torch.distributed.checkpoint looks every key up as an attribute."""
        return self._parameters.get("weight")

    def _is_plain_layer(self) -> bool:
        """Whether it computes as an nn.Linear with the same Parameters does, but for rounding."""
        return False

    def _plain_weight(self, stored: Tensor) -> Tensor:
        # Not an empty matrix, which set_state_dict would try to shard as it does the Parameter.
        return torch.zeros((), dtype=stored.dtype, device=stored.device)

    def _masked_parameters(self) -> list[tuple[str, str, Any]]:
        """The key of each Parameter, that of its unmasked form, and the layer that masks it."""
        return [("weight", "unmasked", self)]

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        found = super().named_buffers(*args, **kwargs)
        # set_state_dict renames, shards and sends only the keys that it finds here.
        if sys._getframe(1).f_globals.get("__name__") != DCP:
            return found
        aliases: dict[str, Any] = {}
        for _, key, layer in self._masked_parameters():
            if layer.unmasked is not None and not layer._is_plain_layer():
                aliases[key] = layer.unmasked.detach()
                aliases[key]._is_what_the_layer_has = True
        return itertools.chain(found, aliases.items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        guards.install()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        for key, unmasked, layer in self._masked_parameters():
            # Tracers pass `keep_vars` to find the Parameters by name.
            if keep_vars or layer._is_plain_layer():
                continue
            stored = destination.get(prefix + key)
            if stored is None:
                # The weight is computed from other tensors, so there is only a key to stumble on.
                destination[prefix + unmasked] = torch.empty(0, 0)
            else:
                destination[prefix + key] = layer._plain_weight(stored)
                destination[prefix + unmasked] = stored

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for key, unmasked, layer in self._masked_parameters():
            if not _take_unmasked(state, prefix + key, prefix + unmasked, layer.unmasked):
                others[-1].append(
                    f"{prefix}{key} is not {prefix}{unmasked} under a mask, as after a change "
                    "to only one of them or an average of checkpoints; delete the key that "
                    "is not to be loaded."
                )
                return
        super()._load_from_state_dict(state, prefix, *others)  # type: ignore[no-untyped-call]


def _take_unmasked(state: dict[str, Any], key: str, unmasked: str, own: Tensor | None) -> bool:
    """Puts the unmasked weight under `key`, unless the two contradict each other."""
    whole, plain = state.pop(unmasked, None), state.get(key)
    # That alias comes back untouched from a dense checkpoint, or filled in place.
    is_own = hasattr(whole, "_is_what_the_layer_has") and getattr(plain, "ndim", 0) >= 2
    if whole is None or is_own or own is None:
        return True
    if not parallel.is_sharded(whole) and whole.shape == own.shape:
        whole = parallel.shard_like(whole, own)
    if plain is not None and plain.shape == whole.shape:
        if not parallel.is_sharded(plain):
            plain = parallel.shard_like(plain, whole)
        if _contradicts(plain, whole):
            return False
    state[key] = whole
    return True


def _contradicts(plain: Any, whole: Any) -> bool:
    plain, whole = (t.to_local() if parallel.is_sharded(t) else t for t in (plain, whole))
    if plain.is_meta or whole.is_meta:
        return False
    whole = whole.to(plain)
    return bool(((plain != 0) & (plain != whole) & ~whole.isnan()).any())
