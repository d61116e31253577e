"""Which of a vLLM model's layers a folder's manifest gives to thinly."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from thinly.convert import FORMAT_VERSION
from thinly.vllm.linear import DENSE, PACKED, QUANTIZED, ThinlyLinearMethod

NAME = "thinly"


class ThinlyConfig(QuantizationConfig):  # type: ignore[misc]
    """`kinds` has the type of each packed layer, by its name in the folder."""

    def __init__(self, kinds: dict[str, str]) -> None:
        super().__init__()
        self.kinds = kinds

    def get_name(self) -> Any:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ThinlyConfig":
        if config.get("version", 0) > FORMAT_VERSION:
            raise ValueError(
                f"thinly: the folder has version {config['version']} of the format; upgrade thinly"
            )
        layers = config.get("layers", {})
        for name, record in layers.items():
            kind, format = record.get("type"), record.get("format")
            if record.get("experts"):
                raise ValueError(
                    f"thinly: {name!r} holds sparse experts, which vLLM does not run; prune with "
                    "--exclude '*.experts', or serve the result of `thinly densify`"
                )
            if kind not in (PACKED, QUANTIZED) or format != "2:4":
                raise ValueError(
                    f"thinly: {name!r} is a {kind} in the format {format!r}, but vLLM runs only "
                    "fixed 2:4 linear layers; prune it to 2:4, or serve the result of "
                    "`thinly densify`"
                )
        return cls({name: record["type"] for name, record in layers.items()})

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # Its rules are written for the names of tensors.
        renamed = hf_to_vllm_mapper.apply_dict({f"{n}.weight": k for n, k in self.kinds.items()})
        self.kinds = {name.removesuffix(".weight"): kind for name, kind in renamed.items()}

    def get_linear_format(self, prefix: str) -> str:
        return self.kinds.get(prefix, DENSE)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        kinds = self._kinds_in(prefix)
        if set(kinds) == {DENSE}:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if not isinstance(layer, LinearBase):
            raise ValueError(
                f"thinly: {prefix!r} is packed, but vLLM runs it as a {type(layer).__name__}; "
                "exclude it when you prune"
            )
        return ThinlyLinearMethod(prefix, kinds)

    def _kinds_in(self, prefix: str) -> list[str]:
        """Of the folder's layers that vLLM merges into this one, in order."""
        if prefix in self.kinds:
            return [self.kinds[prefix]]
        parent, dot, own = prefix.rpartition(".")
        members = self.packed_modules_mapping.get(own, [own])
        return [self.kinds.get(parent + dot + member, DENSE) for member in members]
