"""transformers renames modules between releases, and lists how. Checkpoints follow its lists."""

import copy
from typing import Any

import msgspec
from torch import Tensor

from thinly.checkpoint import _slots
from thinly.checkpoint._reading import Checkpoint
from thinly.convert import UNMASKED
from thinly.layers import expert_keys, is_linear


class Renaming:
    """From the names in a checkpoint to those of a transformers model."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._checkpoint, self._model = checkpoint, model
        modules = dict(_slots.named_modules(model))
        weights = [_slots.joined(name, "weight") for name, m in modules.items() if is_linear(m)]
        weights += [_slots.joined(n, key) for n, m in modules.items() for key in expert_keys(m)]
        self._known = dict.fromkeys([*_slots.slots_of(modules), *weights], True)
        layers = checkpoint.manifest.layers
        names = {key for key in checkpoint.tensors if key.rpartition(".")[0] not in layers}
        names |= {record.weight_key(name) for name, record in layers.items()}
        self._fits = self._known.keys() >= names - {*checkpoint.manifest.transient}
        self._rename = core_model_loading.rename_source_key
        rules = [] if self._fits else conversion_mapping.get_model_conversion_mapping(model)
        self._converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]
        self._renamings = [r for r in rules if isinstance(r, core_model_loading.WeightRenaming)]
        self._layers = {name: self._of_layer(name) for name in layers}

    def _of_tensor(self, key: str) -> tuple[str, str | None]:
        """Its new name, and the pattern of the rule that splits or joins it, if one does."""
        prefix = self._model.base_model_prefix
        for rules in ((self._renamings, self._converters), ([], [])):
            renamed, pattern = self._rename(key, *rules, prefix, self._known)
            if renamed in self._known:
                return renamed, pattern
        return key, None

    def _of_layer(self, name: str) -> str:
        record = self._checkpoint.manifest.layers[name]
        key, pattern = self._of_tensor(record.weight_key(name))
        if pattern is not None:
            version = self._checkpoint.manifest.transformers
            raise ValueError(
                f"{self._checkpoint.who}: transformers has since split or joined the layer "
                f"{name!r}; densify the model under the release that saved it"
                f"{f', {version}' if version else ''}, and convert it again"
            )
        return key if record.experts else key.rpartition(".")[0]

    def of_key(self, key: str) -> str:
        if (matrix := key.removesuffix(f"_{UNMASKED}")) in self._layers:
            return self._layers[matrix] + key[len(matrix) :]
        module, _, last = key.rpartition(".")
        if module in self._layers:
            return _slots.joined(self._layers[module], last)
        return key if self._fits else self._of_tensor(key)[0]

    def apply(self, layers_only: bool = False) -> None:
        """Changes the checkpoint. With `layers_only`, no tensor is split or joined."""
        checkpoint, manifest = self._checkpoint, self._checkpoint.manifest
        if self._fits:
            return
        layers = self._layers
        tensors: dict[str, Tensor] = {}
        jobs: dict[str, Any] = {}
        # Experts are stacked in the order in which they are added.
        for key in sorted(checkpoint.tensors, key=lambda key: (len(key), key)):
            module, _, last = key.rpartition(".")
            new, pattern = (
                (_slots.joined(layers[module], last), None)
                if module in layers
                else self._of_tensor(key)
            )
            if pattern is not None and layers_only:
                continue
            if pattern is None:
                # Of two with one new name, the second is reported as one that the model lacks.
                tensors[key if new in tensors else new] = checkpoint.tensors[key]
                continue
            if new not in jobs:
                rule = next(r for r in self._converters if pattern in r.source_patterns)
                jobs[new] = copy.deepcopy(rule)
            jobs[new].add_tensor(new, key, pattern, checkpoint.tensors[key])
        for name, job in jobs.items():
            try:
                results = job.convert(name, model=self._model, config=self._model.config)
            except Exception as error:
                raise ValueError(f"{checkpoint.who}: cannot make {name!r}: {error}") from error
            tensors |= {key: x[0] if isinstance(x, list) else x for key, x in results.items()}
        checkpoint.tensors = tensors
        checkpoint.manifest = msgspec.structs.replace(
            manifest,
            layers={layers[name]: record for name, record in manifest.layers.items()},
            unsaved={self._of_tensor(key)[0]: dtype for key, dtype in manifest.unsaved.items()},
        )
