"""Leaving padding out of a layer's inputs."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from thinly._trial import Arguments


class Padding:
    """Follows the model's calls, to know the mask that applies to each layer's input."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments: dict[str, Any] = {}
        two_sided = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self._encoder = model.get_encoder() if two_sided and hasattr(model, "get_decoder") else None
        self._encoding = set((self._encoder or model).modules())
        self._encoded: Tensor | None = None

    @contextlib.contextmanager
    def following(self, sample: Arguments) -> Iterator[None]:
        """Surrounds a call of the model on this sample."""
        names = inspect.signature(self._model.forward).parameters
        self._arguments = dict(zip(names, sample[0], strict=False)) | sample[1]
        with contextlib.ExitStack() as stack:
            if self._encoder is not None:
                stack.enter_context(self._encoder.register_forward_hook(self._note_encoded))
            yield
        self._encoded = None

    def _note_encoded(self, encoder: nn.Module, arguments: Any, output: Any) -> None:
        self._encoded = output[0]

    def tokens(self, layer: nn.Module, x: Tensor) -> Tensor:
        """The input as (tokens, in). All count if it does not line up with a mask."""
        # A decoder's cross-attention reads the encoder's tokens.
        source = layer in self._encoding or x is self._encoded
        mask = self._arguments.get("attention_mask" if source else "decoder_attention_mask")
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        if isinstance(mask, Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.flatten().to(x.device) != 0]
        return rows
