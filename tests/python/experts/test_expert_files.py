"""Saving and loading sparse experts, by thinly, by transformers and on the command line."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import thinly

hf = pytest.importorskip("transformers")

import thinly.hf  # noqa: E402
from expert_models import (  # noqa: E402
    EXPERTS,
    INNER,
    KEYS,
    close,
    experts,
    ids,
    masks_of,
    moe,
    routed,
    stored_experts,
    twin_of,
)
from tiny_models import letter_tokenizer  # noqa: E402

FIXTURE = Path(__file__).parents[1] / "data" / "version-2-experts.safetensors"
STATES = ["dense", "training", "pruned", "quantised"]
CONVERTED = pytest.mark.parametrize("state", STATES[1:])


def converted(model, state):
    if state == "training":
        thinly.sparsify(model)
    elif state != "dense":
        thinly.prune(model, thinly.NM(2, 4))
    if state == "quantised":
        thinly.quantize(model, "fp8")
    return model


def assert_same(model, saved):
    assert thinly.report(model) == thinly.report(saved)
    ours, theirs = model.state_dict(), saved.state_dict()
    assert list(ours) == list(theirs)
    for key, tensor in theirs.items():
        assert ours[key].dtype is tensor.dtype
        assert torch.equal(ours[key].double(), tensor.double()), key


@pytest.mark.parametrize("saved", STATES)
def test_any_state_loads_into_any_other(saved, device, tmp_path):
    source, call = converted(experts("GptOss", device), saved), routed(device=device)
    thinly.save(source, tmp_path / "experts.safetensors")
    targets = [converted(experts("GptOss", device), state) for state in STATES]
    for module in (*targets, experts("GptOss", "meta")):
        thinly.load(module, tmp_path / "experts.safetensors", device=device)
        assert_same(module, source)
        assert type(module) is type(source)
        assert torch.equal(module(*call), source(*call))


def test_loading_keeps_the_parameters_that_an_optimizer_holds(tmp_path):
    source, module = (converted(experts("Mixtral"), "pruned") for _ in range(2))
    thinly.save(source, tmp_path)
    before = list(module.parameters())
    thinly.load(module, tmp_path)
    assert all(old is new for old, new in zip(before, module.parameters(), strict=True))


def test_other_experts_are_refused_and_nothing_changes(tmp_path):
    thinly.save(converted(experts("Mixtral"), "pruned"), tmp_path)
    module = experts("Mixtral", num_local_experts=2, intermediate_size=2 * INNER)
    before = copy.deepcopy(module)
    with pytest.raises(ValueError, match="4 experts of 80 x 32, but the model has 2 of 160 x 32"):
        thinly.load(module, tmp_path)
    assert_same(module, before)


@CONVERTED
def test_state_dicts(state):
    dense, source, other = (converted(experts("GptOss"), each) for each in ("dense", state, state))
    other.load_state_dict(source.state_dict())
    assert_same(other, source)
    if state == "training":
        other.load_state_dict(dense.state_dict())
        assert torch.equal(other.down_proj, dense.down_proj)
        dense.load_state_dict(source.state_dict(), strict=False)
        close(dense(*(call := routed())), source(*call))
        return
    with pytest.raises(RuntimeError, match="size mismatch for gate_up_proj"):
        dense.load_state_dict(source.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="is pruned here, but not in the checkpoint"):
        other.load_state_dict(dense.state_dict(), strict=False)


@CONVERTED
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe", "GptOss"])
def test_transformers_saves_and_loads_them(family, state, tmp_path):
    """It splits the first two families' experts when it saves, and merges them when it loads."""
    moe(family).save_pretrained(tmp_path / "dense")
    model = converted(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), state)
    model.save_pretrained(tmp_path / "theirs")
    thinly.save_pretrained(model, tmp_path / "ours")
    assert_same(thinly.from_pretrained(tmp_path / "theirs"), model)
    for name in ("theirs", "ours"):
        loaded, notes = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(notes.values())
        assert_same(loaded, model)
    assert torch.equal(loaded(x := ids()).logits, model(x).logits)
    assert_same(hf.AutoModel.from_pretrained(tmp_path / "theirs"), model.model)


def test_transformers_alone_refuses_pruned_experts(tmp_path):
    thinly.prune(model := moe("Mixtral"), thinly.NM(2, 4), include="*.experts")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"import thinly\.hf"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    assert_same(thinly.from_pretrained(tmp_path), model)


def test_offloaded_experts(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    dense, x = moe("GptOss"), ids(shape=(4, 32))
    thinly.prune(whole := copy.deepcopy(dense), thinly.Wanda("2:4"), calibration=[x])
    model = accelerate.cpu_offload(copy.deepcopy(dense), "cpu")
    thinly.prune(model, thinly.Wanda("2:4"), calibration=[x])
    thinly.save_pretrained(model, tmp_path / "packed")
    places = {"model.layers": "disk"} | dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    loaded = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "packed", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    for each in (model, loaded):
        assert each.get_submodule(EXPERTS).down_proj.values.is_meta
        close(each(x).logits, whole(x).logits)
        thinly.densify(each)
        assert each.get_submodule(EXPERTS).down_proj.is_meta
        close(each(x).logits, whole(x).logits)


def converted_fixture():
    model = stored_experts()
    thinly.prune(model, thinly.NM(2, 4), include="pruned")
    thinly.quantize(model, "fp8", include="pruned.down_proj")
    thinly.sparsify(model, include="semi")
    return model


def test_version_2_stays_readable():
    thinly.load(model := stored_experts().to("meta"), FIXTURE)
    assert_same(model, converted_fixture())
    tensors, dense = load_file(FIXTURE), stored_experts()
    assert torch.equal(tensors["semi.down_proj"], dense.semi.down_proj)
    assert tensors["pruned.gate_up_proj.pattern_shape"].tolist() == [3 * 24, 10, 1, 1]
    stacked = dense.pruned.gate_up_proj.mT.flatten(0, 1)
    kept = stacked[thinly.NM(2, 4)(stacked)]
    assert torch.equal(tensors["pruned.gate_up_proj.values"].flatten(), kept)


def test_the_command_line(command, tmp_path):
    (dense := moe("Mixtral")).save_pretrained("dense")
    letter_tokenizer().save_pretrained("dense")
    Path("text.txt").write_text("the quick brown fox jumps over a lazy dog!\n" * 20)
    data = "--data text.txt --context 64"
    assert re.search("down_proj +dense +4 x 32 x 40", command("inspect", "dense").output)
    pruned = command(*f"prune dense --sparsity 2:4 --method wanda {data} --out packed".split())
    assert not pruned.error
    assert "Sparse layers: 6," in pruned.output
    assert re.search("down_proj +2:4 +4 x 32 x 40", command("inspect", "packed").output)
    assert not command("densify", "packed", "--out", "plain").error
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight" in load_file(
        "plain/model.safetensors"
    )

    masks = masks_of(thinly.from_pretrained("packed"))
    assert {f"{EXPERTS}.{key}" for key in KEYS} < masks.keys()
    plain = hf.AutoModelForCausalLM.from_pretrained("plain")
    close(plain(x := ids()).logits, twin_of(dense, masks)(x).logits)
    scores = [command(*f"eval {name} {data}".split()).output for name in ("packed", "plain")]
    ours, theirs = (float(re.match(r"Perplexity ([\d.]+) ", text)[1]) for text in scores)
    assert ours == pytest.approx(theirs, rel=1e-3)
