"""Choosing patterns block by block, so that only one block's statistics and inputs are held."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from thinly._offload import is_offloaded
from thinly._progress import progress
from thinly.calibration.blocks import Blocks, Store
from thinly.calibration.choice import Choice, weight_and_kept
from thinly.calibration.experts import Hidden, Routed, choose_experts
from thinly.calibration.fitting import fit, paired
from thinly.calibration.method import Calibrated, SecondOrder, widened
from thinly.calibration.refit import Refit
from thinly.calibration.samples import samples_of
from thinly.calibration.sparing import spared
from thinly.calibration.stand_in import StandIn
from thinly.layers import ExpertMatrix, expert_keys, expert_layer

_SPARED = "keep_dense spared it, as one of the layers where pruning hurts most"


def calibrate(
    model: nn.Module,
    layers: dict[str, nn.Module],
    methods: Mapping[str, Calibrated | Choice],
    calibration: Any,
    keep_dense: float = 0.0,
) -> dict[str, Choice | str]:
    """For each layer its choice, or why it has none. The model is left as it was.

    A layer that needs inputs and gets none is left out.
    """
    kinds = sorted({type(m).__name__ for m in methods.values() if isinstance(m, Calibrated)})
    title = " and ".join(kinds) or "keep_dense"
    samples = samples_of(title, calibration)
    if not layers:
        return {}
    for module in model.modules():
        if any(p.is_meta for p in module.parameters(recurse=False)) and not is_offloaded(module):
            raise ValueError("prune: the model is on the meta device; load it first")
    names = {layer: f"prune: layer {name!r}" for name, layer in layers.items()}
    rules = {layer: methods[name] for name, layer in layers.items()}
    found: dict[nn.Module, Choice | str] = {}
    with contextlib.ExitStack() as scope:
        stand_in = StandIn(model, names, samples, any(map(_passes, rules.values())), scope)
        walk = _Walk(model, stand_in, rules, scope)
        if keep_dense > 0:
            drafts = walk.draft()
            for layer in spared(stand_in, drafts, keep_dense):
                found[layer] = _SPARED
                del rules[layer], drafts[layer]
            walk.drafts = {layer: drafts[layer] for layer in drafts if _passes(rules[layer])}
            del drafts
        found |= walk.prune(f"Pruning blocks by {title}")
    if not found:
        raise ValueError(
            "prune: no calibration token reached a layer; "
            "check that the inputs are not empty or all padding"
        )
    return {name: found[layer] for name, layer in layers.items() if layer in found}


def _passes(rule: Calibrated | Choice) -> int:
    return rule.passes if isinstance(rule, Refit) else 0


class _Walk:
    """Each block is pruned on what the pruned blocks before it give.

    One that trains needs a run of the dense model for its targets, so its statistics come from that
    run too, and training makes up for the difference.

    Attributes:
        drafts: Choices that were made from the dense model's inputs, and need not be made again.
    """

    def __init__(
        self,
        model: nn.Module,
        stand_in: StandIn,
        rules: dict[nn.Module, Calibrated | Choice],
        scope: contextlib.ExitStack,
    ) -> None:
        self._model, self._rules = stand_in, rules
        self._indices = range(len(stand_in.samples))
        runs = [functools.partial(stand_in.run, index) for index in self._indices]
        held: dict[nn.Module, list[nn.Module]] = {}
        for layer in rules:
            held.setdefault(stand_in.module_of(layer), []).append(layer)
        self._blocks = Blocks(model, list(held), runs, scope)
        self._layers = {
            block: [layer for module in modules for layer in held[module]]
            for block, modules in self._blocks.layers.items()
        }
        self.drafts: dict[nn.Module, Choice] = {}

    def draft(self) -> dict[nn.Module, Choice]:
        """The choices that the dense model's inputs lead to."""
        choices, dense = self._given(), self._stores()
        for block in progress(self._blocks.layers, "Trying each layer's pattern"):
            choices |= self._choose(block, dense, final=True)[0]
        return choices

    def prune(self, doing: str) -> dict[nn.Module, Choice]:
        model, dense, pruned = self._model, self._stores(), self._stores()
        model.choices = self._given()
        last = next(reversed(self._blocks.layers), None)
        for block in progress(self._blocks.layers, doing):
            layers = [layer for layer in self._layers[block] if layer in self._rules]
            trained = [layer for layer in layers if _passes(self._rules[layer])]
            if trained:
                with model.pruning_only({}):
                    choices, targets = self._choose(block, dense, final=True)
            else:
                choices, targets = self._choose(block, pruned, final=False)
            model.choices |= choices
            model.weights = {x: model.expand(x) for x in layers if x in model.choices}
            if trained := [layer for layer in trained if layer in choices]:
                self._train(block, trained, pruned, targets)
            del targets
            if block is not last and self._blocks.stores(block):
                for index in self._indices:
                    self._blocks.run(block, index, pruned[index], final=True)
            model.weights = {}
        return model.choices

    def _given(self) -> dict[nn.Module, Choice]:
        return {layer: rule for layer, rule in self._rules.items() if isinstance(rule, Choice)}

    def _stores(self) -> list[Store]:
        return [{} for _ in self._indices]

    def _choose(
        self, block: nn.Module, stores: list[Store], final: bool
    ) -> tuple[dict[nn.Module, Choice], list[Any]]:
        """The choices of the block's calibrated layers, and its outputs if it is `final`."""
        layers, places = self._layers[block], self._model.places
        choices = {layer: self.drafts.pop(layer) for layer in layers if layer in self.drafts}
        methods = {
            layer: rule
            for layer in layers
            if isinstance(rule := self._rules.get(layer), Calibrated) and layer not in choices
        }
        statistics: dict[nn.Module, Tensor] = {}

        def observe(layer: nn.Module, tokens: Tensor) -> None:
            statistics[layer] = methods[layer]._observe(statistics.get(layer), tokens)

        routed = {places[layer].holder: Routed() for layer in methods if layer in places}
        self._model.watchers = {
            x: functools.partial(observe, x) for x in methods if x not in places
        }
        self._model.watchers |= {module: inputs.add for module, inputs in routed.items()}
        outputs = []
        for index in self._indices if methods or final else []:
            output = self._blocks.run(block, index, stores[index], final=final)
            outputs.append(output if final else None)
        self._model.watchers = {}
        for layer in list(statistics):
            with torch.autocast(statistics[layer].device.type, enabled=False):
                choices[layer] = self._solve(layer, methods[layer], statistics.pop(layer))
        for layer, method in methods.items():
            if layer in places and (inputs := routed[places[layer].holder]):
                with torch.autocast(inputs.device.type, enabled=False):
                    choices[layer] = self._solve_experts(layer, method, inputs)
        return choices, outputs

    def _solve(self, layer: nn.Module, method: Calibrated, statistic: Tensor) -> Choice:
        who = self._model.names[layer]
        return Choice.of(who, *self._solved(who, method, *weight_and_kept(who, layer), statistic))

    def _solve_experts(self, layer: nn.Module, method: Calibrated, inputs: Routed) -> Choice:
        model, hidden = self._model, None
        who, place = model.names[layer], model.places[layer]
        if place.key != (key := expert_keys(place.holder)[0]):
            first = expert_layer(place.holder, key)
            weight = weight_and_kept(who, first)[0]
            weight = model.choices[first].expand(weight) if first in model.choices else weight
            hidden = Hidden(ExpertMatrix(place.holder, key), weight)
        solve = functools.partial(self._solved, who, method)
        return choose_experts(who, layer, place, method, inputs, hidden, solve)

    @staticmethod
    def _solved(
        who: str, method: Calibrated, weight: Tensor, kept: Tensor | None, statistic: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The mask, and the new weight if it changes."""
        if weight.numel() == 0:
            return weight.bool(), None
        if not weight.isfinite().all():
            raise ValueError(f"{who}: its weight holds Inf or NaN; exclude it")
        if not statistic.isfinite().all():
            raise ValueError(
                f"{who}: its inputs hold Inf or NaN, or their squares overflow; "
                "check the calibration data, or use a wider dtype"
            )
        if isinstance(method, SecondOrder) and kept is None and weight.any() and not weight.all():
            # Zeros may be all that is left of an earlier pruning, which corrections would undo.
            kept = weight != 0
        try:
            mask, adjusted = method._solve(weight, kept, statistic.to(weight.device))
        except ValueError as error:
            raise ValueError(f"{who}: {error}") from None
        if adjusted is not None and not adjusted.isfinite().all():
            raise ValueError(f"{who}: its adjusted weights overflow {weight.dtype}; use float32")
        return mask if kept is None else mask & kept, adjusted

    def _train(
        self, block: nn.Module, layers: list[nn.Module], stores: list[Store], targets: list[Any]
    ) -> None:
        model, before = self._model, self._model.weights
        masters = {layer: widened(before[layer]).clone() for layer in layers}
        # Experts train their values, which are half as many as their weights, and all kept.
        masks = [
            master.new_ones((), dtype=torch.bool).expand(master.shape)
            if layer in model.places
            else model.choices[layer].pattern.mask()
            for layer, master in masters.items()
        ]

        def outputs(index: int, grad: bool) -> list[tuple[Tensor, Tensor]]:
            ours = self._blocks.run(block, index, stores[index], grad=grad)
            with torch.set_grad_enabled(grad):
                rows = functools.partial(model.padding.tokens, model.module_of(layers[0]))
                pairs = [(rows(a), rows(b)) for a, b in paired(ours, targets[index])]
            return [pair for pair in pairs if len(pair[0])]

        model.weights = before | masters
        passes = max(_passes(self._rules[layer]) for layer in layers)
        better = fit(list(masters.values()), masks, outputs, len(self._indices), passes)
        after = {layer: master.to(before[layer].dtype) for layer, master in masters.items()}
        model.weights = before
        if better and all(weight.isfinite().all() for weight in after.values()):
            model.weights |= after
            for layer, weight in after.items():
                choice = model.choices[layer]
                model.choices[layer] = (
                    replace(choice, values=weight.cpu())
                    if layer in model.places
                    else choice.with_values_of(weight)
                )
