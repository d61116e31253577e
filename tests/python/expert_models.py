"""Tiny mixtures of experts, their masked dense twins, and a plain module of experts in fp64."""

import copy

import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

from thinly.layers import Layer, named_layers
from zoo import numbers

COUNT, WIDTH, INNER = 4, 32, 40
_COMMON = {
    "vocab_size": 50,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "eos_token_id": 1,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "Mixtral": {"num_local_experts": COUNT},
    "Qwen3Moe": {"num_experts": COUNT, "moe_intermediate_size": INNER},
    "Olmoe": {"num_experts": COUNT},
    "DeepseekV3": {
        "n_routed_experts": COUNT,
        "moe_intermediate_size": INNER,
        "v_head_dim": 8,
        **_LATENT,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 2,
    },
    # The limit is one that the activations reach.
    "GptOss": {"num_local_experts": COUNT, "head_dim": 16, "swiglu_limit": 1.5},
}
EXPERTS = "model.layers.0.mlp.experts"
KEYS = ("gate_up_proj", "down_proj")


def moe(family, device="cpu", **settings):
    config = getattr(hf, f"{family}Config")(**_COMMON | FAMILIES[family] | settings)
    model = getattr(hf, f"{family}ForCausalLM")(config)
    for name, parameter in model.named_parameters():
        # Some routers and all biases start at zero.
        if name.endswith(("_bias", "gate.weight", "router.weight")):
            nn.init.normal_(parameter, std=0.5)
    return model.to(device).eval()


def ids(device="cpu", shape=(2, 9)):
    return torch.randint(50, shape).to(device)


def experts(family, device="cpu", **settings):
    """A bare module of experts."""
    return moe(family, device, **settings).get_submodule(EXPERTS)


def routed(tokens=13, device="cpu", dtype=torch.float32, count=COUNT):
    indices = torch.rand(tokens, count).argsort(1)[:, :2]
    x, shares = torch.randn(tokens, WIDTH).to(dtype), torch.rand(tokens, 2).to(dtype)
    return x.to(device), indices.to(device), shares.to(device)


def masks_of(model):
    """By the dense Parameter's name, as (out, in) or stacked."""
    layers = {name: layer for name, layer in named_layers(model) if isinstance(layer, Layer)}
    return {
        name if hasattr(layer, "experts") else f"{name}.weight": layer.mask().cpu()
        for name, layer in layers.items()
    }


def laid_out_as(stacked, model, name):
    """From (experts * out, in) to the shape of the dense model's Parameter."""
    parameter = model.get_parameter(name)
    if parameter.dim() == 2:
        return stacked
    matrices = stacked.unflatten(0, (len(parameter), -1))
    return matrices.mT if model.get_submodule(name.rpartition(".")[0]).is_transposed else matrices


def twin_of(dense, masks):
    """In fp64 on the CPU, with transformers' own loop over the experts."""
    twin = copy.deepcopy(dense).to("cpu", torch.float64)
    twin.config._experts_implementation = "eager"
    for name, mask in masks.items():
        twin.get_parameter(name).detach().mul_(laid_out_as(mask, twin, name))
    return twin


def close(actual, expected, tolerance=1e-4):
    """Within a share of the largest element. One wrong weight moves a result by about 0.05."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def stored_experts():
    """The model of the fixtures, with values that no release of torch changes."""
    # An expert's rows end inside a tile.
    sizes = {"num_local_experts": 3, "hidden_size": 10, "intermediate_size": 12}
    model = nn.ModuleDict({name: experts("GptOss", **sizes) for name in ("pruned", "semi")})
    for salt, parameter in enumerate(model.parameters()):
        parameter.data = numbers(parameter.shape, salt)
    return model
