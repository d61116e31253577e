"""Leaving padding out of a layer's inputs."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinly._trial import Arguments
from thinly.calibration.key_padding import KeyPadding, parameters_of

_MASKS = _SOURCE, _TARGET = "attention_mask", "decoder_attention_mask"


class Padding:
    """Follows the model's calls, to know which tokens of each layer's input are padding.

    A mask counts wherever it is in a sample, or when the model makes it for a model inside it.
    """

    def __init__(
        self, model: nn.Module, layers: Iterable[nn.Module], scope: contextlib.ExitStack
    ) -> None:
        self._model = model
        self._masks: dict[str, Tensor] = {}
        self._encoded: Tensor | None = None
        # The inputs of the modules around the layers that are running, the outermost first.
        self._inputs: list[Any] = []
        self._decoding: set[nn.Module] = set()
        self._keys = KeyPadding(model, scope)

        hosts: list[Any] = list(_hosts(model))
        for host in hosts:
            scope.enter_context(host.register_forward_pre_hook(self._note, with_kwargs=True))
        for host in hosts:
            config = getattr(host, "config", None)
            if getattr(config, "is_encoder_decoder", False) and hasattr(host, "get_decoder"):
                encoder = host.get_encoder()
                self._decoding |= {*host.modules()} - {*encoder.modules()}
                scope.enter_context(encoder.register_forward_hook(self._note_encoded))
        for module in _around(model, set(layers)):
            scope.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            scope.enter_context(module.register_forward_hook(self._leave))

    @contextlib.contextmanager
    def following(self, sample: Arguments) -> Iterator[None]:
        """Surrounds a call of the model on this sample. Its masks hold until the next."""
        self._masks.clear()
        self._keys.start_sample()
        self._note(self._model, *sample)
        try:
            yield
        finally:
            self._inputs.clear()
            self._encoded = None

    def tokens(self, layer: nn.Module, x: Tensor) -> Tensor:
        """An input of this layer, or an output of its block, as (tokens, features)."""
        real = self.real(layer, x)
        return _rows(x) if real is None else _rows(x)[real]

    def real(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """Which of its rows are no padding, or None if all."""
        # A decoder's cross-attention reads the encoder's tokens.
        source = layer not in self._decoding or x is self._encoded
        mask, real = self._keys.real_tokens(layer, x), None
        if mask is None:
            mask = self._masks.get(_SOURCE if source else _TARGET)
        if mask is not None:
            given = [each for each in self._inputs if _has_features(each)]
            for outer, inner in zip([x, *given], [*given, x], strict=True):
                real = _real_rows(inner, mask.to(inner.device), outer, real)
        return real

    def _note(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = parameters_of(module)
        for name, mask in _masks_in([args, dict(zip(names, args, strict=False)) | kwargs]):
            if mask.all():
                self._masks.pop(name, None)
            else:
                self._masks[name] = mask != 0

    def _note_encoded(self, encoder: nn.Module, args: Any, output: Any) -> None:
        self._encoded = output[0]

    def _enter(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._inputs.append(next(iter([*args, *kwargs.values()]), None))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._inputs.pop()


def _hosts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that take a mask. Those inside them get forms that derive from it."""
    if _SOURCE in parameters_of(module):
        yield module
    else:
        for child in module.children():
            yield from _hosts(child)


def _around(model: nn.Module, layers: set[nn.Module]) -> list[nn.Module]:
    return [m for m in model.modules() if m not in layers and not layers.isdisjoint(m.modules())]


def _masks_in(value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, list | tuple):
        for member in value:
            yield from _masks_in(member)
    elif isinstance(value, Mapping):
        for name, member in value.items():
            if name in _MASKS and isinstance(member, Tensor):
                # One of floats with negative entries is added to the scores, and zero keeps.
                if member.dim() in (1, 2) and not (member < 0).any():
                    yield name, member
            else:
                yield from _masks_in(member)


def _real_rows(x: Tensor, mask: Tensor, outer: Tensor, outer_real: Tensor | None) -> Tensor | None:
    """Which rows of `x` are no padding, given the same of the input of the module around it."""
    if x.shape[:-1] == mask.shape:
        return mask.flatten()
    if outer_real is not None:
        outer_real = outer_real.to(x.device)
        # An expert gets a choice of its parent's tokens, in any order.
        if x.shape[-1] == outer.shape[-1] and x.dtype == outer.dtype:
            ours, theirs = _fingerprints(x), _fingerprints(outer).to(x.device)
            if torch.isin(ours, theirs).all():
                return torch.isin(ours, theirs[outer_real])
        if x.shape[:-1] == outer.shape[:-1]:
            return outer_real
    return mask.flatten() if x.shape[:-1] == (mask.numel(),) else None


def _fingerprints(x: Tensor) -> Tensor:
    """In integers, so that a row's does not depend on its place."""
    bits = _rows(x).detach().float().contiguous().view(torch.int32).long()
    places = torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (bits * (places.pow(3) % (2**31 - 1))).sum(1)


def _has_features(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
