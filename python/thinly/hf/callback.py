"""2:4 training under transformers' Trainer."""

import numbers
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback

from thinly.convert import Selector, fusion_states, sparsify
from thinly.decay import masked_decay
from thinly.layers import SemiSparseExperts, SemiSparseWeight, named_layers
from thinly.recipe import Recipe, resolve_recipe

_MASKING = SemiSparseWeight | SemiSparseExperts
_WHO = "SparsityCallback"
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], dtype=np.uint8)


class SparsityCallback(TrainerCallback):
    """Converts the model, and takes it through a dense start, the recipe, and a dense finish.

    The phase follows from the step alone, so a run resumes in any. Each log of the training loss
    gains `mask_flips`: the share of mask entries that differ from those at the last log.

    Args:
        recipe: How the layers train. The dense phases keep its `fp8`, and sample nothing.
        include: The layers to convert, as for `thinly.sparsify`.
        exclude: The layers to leave out.
        dense_start: The share of the steps, at the start, that run dense.
        dense_finish: The share at the end. After one, the model is dense.
        decay: The rate of `thinly.masked_decay`, while the weights are masked.
    """

    def __init__(
        self,
        recipe: Recipe | None,
        *,
        include: Selector | None = None,
        exclude: Selector | None = None,
        dense_start: float = 0.0,
        dense_finish: float = 0.0,
        decay: float = 2e-4,
    ) -> None:
        shares = {"dense_start": dense_start, "dense_finish": dense_finish, "decay": decay}
        for name, value in shares.items():
            if not isinstance(value, numbers.Real) or isinstance(value, bool):
                raise TypeError(f"{_WHO}: {name} is {value!r}; pass a number")
            if not 0 <= value < float("inf"):
                raise ValueError(f"{_WHO}: {name} is {value}, but must be finite and at least 0")
        if dense_start + dense_finish > 1:
            raise ValueError(
                f"{_WHO}: dense_start and dense_finish add up to {dense_start + dense_finish:g}; "
                "they are shares of the steps, such as 0.1, and at most 1 together"
            )
        self.recipe, self.include, self.exclude = resolve_recipe(_WHO, recipe), include, exclude
        self.dense_start, self.dense_finish, self.decay = dense_start, dense_finish, decay
        self._current: weakref.WeakKeyDictionary[nn.Module, Recipe] = weakref.WeakKeyDictionary()
        self._layers: list[Any] = []
        self._masks: list[np.ndarray] = []
        self._decay: RemovableHandle | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Before the Trainer loads a checkpoint, which holds the pruned weights too.
        self._switch(kwargs["model"], self._dense() if self.dense_start else self.recipe)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, step = kwargs["model"], state.global_step
        was_masked = step > 0 and self._recipe_at(step - 1, state).operand != "none"
        if was_masked and not any(isinstance(each, _MASKING) for _, each in named_layers(model)):
            raise ValueError(
                f"{_WHO}: the checkpoint was loaded before the model was converted, which loses "
                "its pruned weights; pass the callback in Trainer(callbacks=...), and call "
                "thinly.sparsify in any model_init"
            )
        self._switch(model, self._recipe_at(min(step, state.max_steps - 1), state))
        self._masks = self._packed_masks(model)
        self._end_decay()
        if self.decay and self.recipe.operand == "weights":
            self._decay = masked_decay(model, kwargs["optimizer"], self.decay)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, recipe = kwargs["model"], self._recipe_at(state.global_step, state)
        if recipe != self._current[model]:
            self._switch(model, recipe)
            self._masks = self._packed_masks(model)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, logs = kwargs["model"], kwargs["logs"]
        if "loss" not in logs or not self._masks:
            return
        old, self._masks = self._masks, self._packed_masks(model)
        flips = sum(int(_BITS_SET[a ^ b].sum()) for a, b in zip(old, self._masks, strict=True))
        share = flips / max(sum(each.in_features * each.out_features for each in self._layers), 1)
        logs["mask_flips"] = state.log_history[-1]["mask_flips"] = share

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_decay()
        self._masks = []
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            # Those weights give their score only in the phase in which they were saved.
            self._switch(kwargs["model"], self._recipe_at(state.best_global_step - 1, state))

    def _dense(self) -> Recipe:
        return replace(self.recipe, operand="none", weight_grad="dense")

    def _recipe_at(self, step: int, state: Any) -> Recipe:
        first = round(self.dense_start * state.max_steps)
        end = state.max_steps - round(self.dense_finish * state.max_steps)
        return self.recipe if first <= max(step, 0) < end else self._dense()

    def _switch(self, model: nn.Module, recipe: Recipe) -> None:
        if self._current.get(model) == recipe:
            return
        # A model that the user has fused stays so.
        fuse = bool(fusion_states(model))
        report = sparsify(model, recipe, include=self.include, exclude=self.exclude, fuse=fuse)
        named = dict(named_layers(model))
        layers = (named[layer.name] for layer in report.layers)
        self._layers = [layer for layer in layers if isinstance(layer, _MASKING)]
        if not self._layers:
            raise ValueError(f"{_WHO}: no layer can be converted.\n{report}")
        self._current[model] = recipe

    def _packed_masks(self, model: nn.Module) -> list[np.ndarray]:
        """One bit for each weight, in host memory. There are none unless weights are masked."""
        if self._current[model].operand != "weights":
            return []
        return [np.packbits(layer.mask().cpu().numpy()) for layer in self._layers]

    def _end_decay(self) -> None:
        if self._decay is not None:
            self._decay.remove()
        self._decay = None
