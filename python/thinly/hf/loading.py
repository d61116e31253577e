"""The plug-in through which transformers opens a folder whose configuration names thinly."""

from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from thinly.checkpoint import SharedLoad
from thinly.convert import QUANT_METHOD, allow_plain_loading


@register_quantization_config(QUANT_METHOD)
class _Manifest(QuantizationConfigMixin):
    def __init__(self, **members: Any) -> None:
        vars(self).update(members)


@register_quantizer(QUANT_METHOD)
class _Loader(HfQuantizer):
    # It opens what is converted already.
    requires_calibration = True
    is_trainable = True

    def is_serializable(self, *_: object) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The last sight of the configuration before transformers looks for the weights."""
        allow_plain_loading(config)
        return config

    # Earlier releases call this one there.
    update_tp_plan = update_attn_implementation

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        files = map(Path, options.get("checkpoint_files") or ())
        with torch.device("cpu"):
            self._load = SharedLoad(
                model,
                [file for file in files if file.suffix == ".safetensors"],
                {"quantization_config": self.quantization_config.to_dict()},
            )
        # Releases that lack this method would not convert the dtype of a tensor that they rename.
        self.pre_quantized = hasattr(HfQuantizer, "get_new_dtype")
        return model

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # From here on it is as a model that was converted in place. With a quantiser on it,
        # transformers would refuse `half()`, and ignore the weights that Trainer gathers from FSDP.
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        for module in model.modules():
            settings = getattr(vars(module).get("config"), "__dict__", {})
            for name in ("quantization_config", "_is_quantized"):
                settings.pop(name, None)
        self._load.finish()
        return model
