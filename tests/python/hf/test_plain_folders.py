"""Converted models through transformers' own loading and saving."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import thinly

hf = pytest.importorskip("transformers")

from transformers.quantizers import auto  # noqa: E402

import thinly.hf  # noqa: E402
from tiny_models import Allocations, letter_tokenizer, tiny  # noqa: E402

CONVERSIONS = {
    "pruned": lambda model: thinly.prune(model, thinly.Magnitude(0.7)),
    "quantised": lambda model: (
        thinly.prune(model, thinly.NM(2, 4)),
        thinly.quantize(model, "fp8"),
    ),
    "sparsified": lambda model: thinly.sparsify(model, thinly.Recipe("signed"), fuse=True),
    "activations": lambda model: thinly.sparsify(model, thinly.Recipe(operand="activations")),
    "head": lambda model: thinly.sparsify(model, include=["*.c_fc", "lm_head"]),
}
SAVES = {
    "thinly": lambda model, folder: thinly.save_pretrained(model, folder, shard_bytes=20_000),
    "transformers": lambda model, folder: model.save_pretrained(folder),
}


@pytest.fixture
def without_the_import(monkeypatch):
    for registry in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.delitem(registry, "thinly")


def converted(name, conversion="pruned", device="cpu"):
    model, x = tiny(name, device)
    CONVERSIONS[conversion](model)
    return model, x


def assert_same(loaded, model, x):
    assert thinly.report(loaded) == thinly.report(model)
    assert_close(dict(loaded.named_parameters()), dict(model.named_parameters()), rtol=0, atol=0)
    assert torch.equal(loaded(x)[0], model(x)[0])


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("name", "conversion"),
    [
        *(("gpt2", conversion) for conversion in CONVERSIONS),
        *((name, "pruned") for name in ("vit", "t5", "bert")),
        ("llama", "quantised"),
        ("vit", "sparsified"),
    ],
)
def test_either_library_opens_what_either_saved(tmp_path, device, save, name, conversion):
    model, x = converted(name, conversion, device)
    SAVES[save](model, tmp_path)
    loaded, notes = type(model).from_pretrained(
        tmp_path, device_map=device.type, output_loading_info=True
    )
    assert not any(notes.values())
    assert_same(loaded, model, x)
    assert_same(thinly.from_pretrained(tmp_path, device=device), model, x)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_without_the_import_a_model_is_right_or_refused(
    tmp_path, without_the_import, save, conversion
):
    model, x = converted("gpt2", conversion)
    SAVES[save](model, tmp_path)
    if save == "transformers" and conversion in ("sparsified", "head"):
        plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert_close(plain(x).logits, model(x).logits)
    else:
        with pytest.raises(ValueError, match=r"import thinly\.hf"):
            hf.AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("conversion", ["pruned", "quantised"])
def test_another_dtype_and_no_dense_weight(tmp_path, monkeypatch, conversion):
    model, x = converted("llama", conversion)
    thinly.save_pretrained(model, tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with Allocations() as shapes:
        loaded = hf.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.layers[0].mlp.up_proj.values.shape in shapes
    assert shapes.isdisjoint({(80, 32), (32, 80), (32, 32)})
    assert_close(loaded.state_dict(), model.bfloat16().model.state_dict(), rtol=0, atol=0)
    assert loaded(x)[0].dtype == torch.bfloat16
    assert loaded.float()(x)[0].dtype == torch.float32


@pytest.mark.parametrize("conversion", ["pruned", "quantised", "sparsified"])
def test_blocks_may_be_offloaded(tmp_path, conversion):
    pytest.importorskip("accelerate")
    model, x = converted("llama", conversion)
    thinly.save_pretrained(model, tmp_path / "model")
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    loaded = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path
    )
    assert all(parameter.is_meta for parameter in loaded.model.layers.parameters())
    assert_close(loaded(x).logits, model(x).logits)
    thinly.save_pretrained(loaded, tmp_path / "again")
    assert_same(thinly.from_pretrained(tmp_path / "again"), model, x)


def test_a_pipeline_generates_from_a_packed_folder(tmp_path):
    model, _ = converted("llama")
    thinly.save_pretrained(model, tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    pipeline = hf.pipeline("text-generation", str(tmp_path), device="cpu")
    result = pipeline("abc", max_new_tokens=5, do_sample=False, return_tensors=True)
    expected = model.generate(torch.tensor([[0, 1, 2]]), max_new_tokens=5)
    assert result[0]["generated_token_ids"] == expected[0].tolist()


def test_damage_is_refused(tmp_path):
    model, _ = converted("llama", "quantised")
    thinly.save_pretrained(model, tmp_path / "own")
    (shard,) = (tmp_path / "own").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    with pytest.raises(ValueError, match="does not match its checksum"):
        hf.AutoModel.from_pretrained(tmp_path / "own")

    model.save_pretrained(tmp_path)
    file, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for key in ("values", "scales", "bitmask", "pattern_shape"):
        save_file({k: t for k, t in tensors.items() if k != f"{name}.{key}"}, file)
        with pytest.raises(ValueError, match=f"lacks '.*up_proj.{key}'|lacks '.*row_offsets'"):
            hf.AutoModel.from_pretrained(tmp_path)


def test_a_part_that_was_pruned_alone_is_not_lost(tmp_path):
    model, x = tiny("llama")
    thinly.prune(model.model.layers[0], thinly.NM(2, 4))
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(thinly.from_pretrained(tmp_path)(x).logits, model(x).logits)


def test_models_that_share_a_configuration_save_as_they_are(tmp_path):
    first, x = tiny("llama")
    models = [first, *(type(first)(first.config).eval() for _ in range(2))]
    thinly.sparsify(models[0], thinly.Recipe("signed"))
    thinly.sparsify(models[1], thinly.Recipe("causal"))
    for model in models:
        model.save_pretrained(tmp_path)
        assert_same(type(model).from_pretrained(tmp_path), model, x)


def test_a_dense_model_with_a_pruned_ones_configuration_opens(tmp_path):
    pruned, x = converted("llama")
    dense = type(pruned)(pruned.config).eval()
    dense.save_pretrained(tmp_path)
    loaded = type(dense).from_pretrained(tmp_path)
    assert_same(loaded, dense, x)
    assert "thinly" not in loaded.config.to_json_string()


def test_copies_save_too_and_densify_leaves_no_trace(tmp_path):
    model, x = converted("vit")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.save_pretrained(tmp_path)
        assert_same(type(model).from_pretrained(tmp_path), model, x)
        thinly.densify(other)
        assert b"thinly" not in pickle.dumps(other)


def train(model, folder, resume=None):
    arguments = hf.TrainingArguments(
        folder, max_steps=4, save_steps=2, report_to="none", use_cpu=True, disable_tqdm=True
    )
    rows = (torch.arange(64).view(8, 8) ** 2 % 50).unbind()
    data = [{"input_ids": row, "labels": row} for row in rows]
    hf.Trainer(model, arguments, train_dataset=data).train(resume)
    return model.eval()


@pytest.mark.parametrize("conversion", ["pruned", "sparsified"])
def test_trainer_resumes_exactly_or_refuses(tmp_path, conversion):
    pytest.importorskip("accelerate")
    model, x = converted("llama", conversion)
    train(model, tmp_path / "first")
    middle = str(tmp_path / "first" / "checkpoint-2")
    resumed = train(hf.AutoModelForCausalLM.from_pretrained(middle), tmp_path / "second", middle)
    assert_same(resumed, model, x)
    other = tiny("llama")[0] if conversion == "pruned" else converted("llama")[0]
    with pytest.raises(RuntimeError, match=r"size mismatch|is pruned here"):
        train(other, tmp_path / "third", middle)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("conversion", ["pruned", "sparsified"])
def test_a_save_under_fsdp2_as_trainer_makes_it(tmp_path, one_rank, conversion):
    model, x = converted("llama", conversion)
    thinly.save_pretrained(model, tmp_path / "first")
    sharded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=one_rank)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    sharded.save_pretrained(tmp_path, state_dict=get_model_state_dict(sharded, options=options))
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path), model, x)
    assert_same(thinly.from_pretrained(tmp_path), model, x)
