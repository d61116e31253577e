"""thinly prune, eval, inspect and densify."""

import gzip
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import thinly
from thinly.cli.pruning import parse_sparsity
from thinly.language import tokens

hf = pytest.importorskip("transformers")

from tiny_models import BUILDERS, letter_tokenizer  # noqa: E402

TEXT = "the naïve café owes 5€.\n\nthe quick brown fox jumps over a lazy dog!\n" * 3


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    t5 = BUILDERS["t5"]().config
    t5.update({"is_encoder_decoder": True, "decoder_start_token_id": 0})
    models = {name: BUILDERS[name]() for name in ("gpt2", "llama", "bert", "vit")}
    for name, model in {**models, "t5": hf.T5ForConditionalGeneration(t5)}.items():
        model.save_pretrained(folder / name)
        if name != "vit":
            template = {"llama": "<s> $A", "bert": "<s> $A <s>"}.get(name, "$A")
            letter_tokenizer(template).save_pretrained(folder / name)
    (folder / "vit" / "preprocessor_config.json").write_text("{}")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


@pytest.fixture
def run(command, saved, tmp_path, monkeypatch):
    """Runs a command line beside copies of the models, with no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    return lambda line: command(*line.split())


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def perplexity(result):
    return float(re.match(r"Perplexity ([\d.]+) ", result.output)[1])


@pytest.mark.parametrize(("name", "opening"), [("gpt2", []), ("llama", [49])])
def test_eval_scores_each_token_once(run, device, name, opening):
    model, ids = hf.AutoModelForCausalLM.from_pretrained(name), letter_tokenizer().encode(TEXT)
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) / 2
    model.save_pretrained(name)
    losses, room = [], 16 - len(opening)
    for start in range(0, 100, room):
        window = opening + ids[:100][start : start + room]
        scores = model.double()(torch.tensor([window])).logits[0].log_softmax(1)
        losses += [-scores[place, token].item() for place, token in enumerate(window[1:])]
    result = run(f"eval {name} --data text.txt --tokens 100 --context 16 --device {device.type}")
    assert perplexity(result) == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert f"on {len(losses)} tokens" in result.output


def test_from_a_dense_folder_to_a_packed_one_and_back(run, device):
    data = f"--data text.txt --context 32 --device {device.type}"
    # On a GPU, attention's gradients need not repeat to the bit, so neither need Refit.
    method, rule = (
        ("", thinly.Refit) if device.type == "cpu" else ("--method sparsegpt", thinly.SparseGPT)
    )
    assert (
        run(f"prune llama --sparsity 2:4 {data} {method} --samples 3 --out new/packed").error == 0
    )
    expected, ids = (
        hf.AutoModelForCausalLM.from_pretrained("llama"),
        letter_tokenizer().encode(TEXT),
    )
    # The end is held out. Of the six windows before it, the first, the third and the fifth.
    samples = [torch.tensor([[49, *ids[start : start + 31]]]) for start in (0, 62, 124)]
    thinly.prune(expected.to(device), rule("2:4"), exclude="lm_head", calibration=samples)
    thinly.densify(expected.cpu())

    listing = run("inspect new/packed").output
    assert re.search(r"mlp\.down_proj +2:4 +32 x 80 +float32 +50\.0% +5\.5 kB", listing)
    assert "lm_head" not in listing
    assert re.search(r"Sparse layers: 7, .* 53\.\d% of their dense 47\.1 kB", listing)

    assert run("densify new/packed --out plain").error == 0
    plain = hf.AutoModelForCausalLM.from_pretrained("plain")
    assert len({path.stat().st_mode for path in Path("plain").iterdir()}) == 1
    assert_close(plain.state_dict(), expected.state_dict())
    assert re.search(r"down_proj +dense +32 x 80 +float32 +50\.0%", run("inspect plain").output)
    scores = [perplexity(run(f"eval {folder} {data}")) for folder in ("new/packed", "plain")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("gpt2 --method wanda --data text.txt --dtype bf16", 4),
        ("bert --data text.txt", 6),
        ("t5 --data text.txt --method sparsegpt", 16),
        ("vit --method magnitude", 6),
        ("llama --method magnitude --include lm_head --include *.mlp.* --exclude *.up_proj", 3),
    ],
)
def test_heads_and_embeddings_stay_dense_unless_named(run, line, count):
    assert run(f"prune {line} --sparsity 75% --out out").error == 0
    layers = thinly.checkpoint.describe("out").layers
    assert [layer.sparsity for layer in layers] == [0.75] * count
    assert layers[0].dtype == (torch.bfloat16 if "bf16" in line else torch.float32)
    companion = "preprocessor_config.json" if "vit" in line else "tokenizer.json"
    assert Path("out", companion).is_file()
    assert run("densify out --out plain").error == 0
    assert re.search(r"dense .* 75\.0%", run("inspect plain").output)


def test_a_packed_model_is_found_by_name_and_pruned_further(run):
    repository, revision = Path("hub/models--someone--packed"), "0" * 40
    run(f"prune gpt2 --method magnitude --sparsity .5 --out {repository}/snapshots/{revision}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    assert (
        run("prune someone/packed --method magnitude --sparsity 0.75 --dtype fp16 --out out").error
        == 0
    )
    assert re.search(r"c_fc +unstructured +128 x 32 +float16 +75\.0%", run("inspect out").output)


def test_a_pruned_model_that_transformers_saved_is_read_as_such(run):
    model = hf.AutoModelForCausalLM.from_pretrained("gpt2")
    thinly.prune(model, thinly.Magnitude(0.5))
    model.save_pretrained("gpt2")
    assert re.search(r"c_fc +unstructured", run("inspect gpt2").output)
    assert run("densify gpt2 --out out").error == 0
    thinly.densify(model)
    assert_close(hf.AutoModelForCausalLM.from_pretrained("out").state_dict(), model.state_dict())


def test_a_folder_with_two_models_is_refused(run):
    run("prune gpt2 --method magnitude --sparsity 0.5 --out out")
    shutil.copy("gpt2/model.safetensors", "out")
    assert "holds two models" in run("eval out --data text.txt").error


def test_inspect_reads_a_single_file(run):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64))
    thinly.prune(model, thinly.Blocks(0.25, 16))
    thinly.save(model, "one.safetensors")
    assert re.search(r"0 +block +64 x 32 +float32 +25\.0%", run("inspect one.safetensors").output)


def test_overwrite_replaces_the_model_and_nothing_else(run):
    Path("gpt2/notes.txt").write_text("mine")
    assert run("prune vit --method magnitude --sparsity 0.5 --out gpt2 --overwrite").error == 0
    names = {re.sub(r"-.*", "", path.name) for path in Path("gpt2").iterdir()}
    assert names == {
        "config.json",
        "model.safetensors.index.json",
        "notes.txt",
        "preprocessor_config.json",
        "thinly",
        "thinly.json",
    }
    assert type(thinly.from_pretrained("gpt2")) is hf.ViTModel


def test_overwrite_leaves_no_packed_weights_to_pass_for_the_new_ones(run):
    run("prune gpt2 --method magnitude --sparsity 0.5 --out packed")
    thinly.save(BUILDERS["gpt2"](), "out")
    assert run("densify packed --out out --overwrite").error == 0
    assert not list(Path("out").glob("thinly*"))


@pytest.mark.parametrize("out", ["bert --overwrite", "new/folder"])
@pytest.mark.parametrize("fault", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_all_as_it_was(run, monkeypatch, out, fault):
    def save(model, folder):
        (folder / "config.json").write_text("{")
        raise fault

    monkeypatch.setattr(thinly, "save_pretrained", save)
    before = files(".")
    assert run(f"prune gpt2 --method magnitude --sparsity 0.5 --out {out}").error in (
        130,
        f"thinly: {fault}",
    )
    assert files(".") == before


def test_an_output_that_appears_meanwhile_is_kept_and_so_is_the_result(run, monkeypatch):
    def save(model, folder):
        thinly.checkpoint.save_pretrained(model, folder)
        Path("out/config.json").write_text("theirs")

    monkeypatch.setattr(thinly, "save_pretrained", save)
    error = run("prune gpt2 --method magnitude --sparsity 0.5 --out out").error
    assert Path("out/config.json").read_text() == "theirs"
    assert thinly.checkpoint.is_checkpoint(error.partition("the result is in ")[2])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("prune gpt2 --sparsity 50 --out out", "did you mean 50%?"),
        ("prune gpt2 --sparsity 100% --out out", "is every weight"),
        ("prune gpt2 --sparsity -0.5 --out out", "such as 0.5 or 50%"),
        ("prune gpt2 --sparsity 8:4 --out out", "n:m such as 2:4"),
        ("prune gpt2 --sparsity 0.5 --out out", "or give --method magnitude"),
        ("prune gpt2 --sparsity 0.5 --out out --method magnitude --keep-dense 5%", "needs --data"),
        ("prune gpt2 --sparsity 0.5 --out out --data text.txt --quantize fp8", "--sparsity 2:4"),
        ("prune gpt2 --sparsity 0.5 --out out --data letter.txt", "too little data"),
        (
            "prune gpt2 --sparsity 0.5 --out out --data text.txt --samples 1 --context 4",
            "take only",
        ),
        ("prune gpt2 --sparsity 0.5 --out out --data text.txt --distil-tokens 999", "least 999"),
        ("eval gpt2 --data text.txt --against llama", "that it was pruned from"),
        ("prune gpt2 --out out", "Missing option '--sparsity'"),
        ("prune gpt2 --sparsity 0.5 --method best --out out", "'best' is not one of"),
        ("prune gpt2 --sparsity 0.5 --method wanda --out out", "needs --data"),
        ("prune gpt2 --method magnitude --sparsity 0.5 --out bert", "pass --overwrite"),
        (
            "prune gpt2 --method magnitude --sparsity 0.5 --out gpt2/../gpt2 --overwrite",
            "own folder",
        ),
        ("prune gpt2 --method magnitude --sparsity 0.5 --out text.txt --overwrite", "is a file"),
        (
            "prune gpt2 --method magnitude --sparsity 0.5 --out text.txt/out",
            "cannot write to text.txt/out",
        ),
        (
            "prune gpt2 --method magnitude --sparsity 0.5 --out out --include c_fc",
            "did you mean '*.c_fc'",
        ),
        ("prune gpt2 --method magnitude --sparsity 0.5 --out out --include lm_head", "is tied"),
        ("prune vit --sparsity 0.5 --out out --data text.txt", "reads no text"),
        ("prune gpt2 --sparsity 0.5 --out out --data blank.txt", "has no text in it"),
        ("eval gpt2 --data missing.txt", "cannot read missing.txt"),
        ("eval gpt2 --data text.bin", "text.bin is not a text file"),
        ("eval gpt2 --data letter.txt", "at least two tokens"),
        ("eval gpt2 --data text.txt --context 5000", "at most 1024"),
        ("eval bert --data text.txt", "needs a causal language model"),
        ("eval t5 --data text.txt", "needs a causal language model"),
        ("eval bare --data text.txt", "has no tokenizer"),
        ("eval ./missing --data text.txt", "there is no folder './missing'"),
        ("eval missing --data text.txt", "is no folder, and cannot be fetched"),
        ("eval . --data text.txt", "has no config.json"),
        ("inspect bare", "cannot load bare"),
        ("inspect text.txt", "text.txt"),
        ("densify gpt2 --out out", "already a plain"),
        ("shrink gpt2", "No such command"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(run, line, words):
    Path("blank.txt").write_text("\ufeff \r\n\r\n")
    Path("letter.txt").write_text("a")
    Path("text.bin").write_bytes(gzip.compress(TEXT.encode()))
    Path("bare").mkdir()
    shutil.copy("gpt2/config.json", "bare")
    Path("bare/model.safetensors").write_bytes(Path("gpt2/model.safetensors").read_bytes()[:-9])
    before = files(".")
    result = run(line)
    assert result.error
    message = result.notes + (result.error if isinstance(result.error, str) else "")
    assert words in message
    assert len(message.splitlines()) == 1
    assert files(".") == before


@pytest.mark.parametrize(("text", "share"), [("50%", 0.5), ("0.5", 0.5), (" 57 %", 0.57), ("0", 0)])
def test_a_share_may_be_a_percentage(text, share):
    assert parse_sparsity(text) == share


def test_a_legacy_encoding_gets_a_warning(run):
    Path("windows.txt").write_bytes(TEXT.encode("cp1252"))
    legacy, unicode = (run(f"eval gpt2 --data {name}.txt") for name in ("windows", "text"))
    assert legacy.output == unicode.output
    assert legacy.notes == "thinly: windows.txt is not Unicode, so it is read as Windows-1252\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_settings_may_be_saved_in_any_encoding(run, encoding):
    run("prune llama --method magnitude --sparsity 0.5 --out packed")
    for folder in ("llama", "packed"):
        expected = run(f"eval {folder} --data text.txt")
        for file in Path(folder).glob("*.json"):
            text = file.read_text("utf-8")
            if file.name == "config.json":
                text = text.replace("{", '{"note": "café",', 1)
            file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        result = run(f"eval {folder} --data text.txt")
        assert (result.error, result.output) == (0, expected.output)
    assert thinly.from_pretrained("packed").config.note == "café"


@pytest.mark.parametrize("name", ["my  modèle 模型", "[bold] :smile: $x^$", "~draft", "caf\udce9"])
def test_paths_may_hold_any_letters(run, command, name):
    shutil.copytree("llama", f"{name} 1")
    shutil.copy("text.txt", data := f"{name}.txt")
    run("prune llama --sparsity 0.5 --data text.txt --out usual")
    result = command("prune", f"{name} 1", "--sparsity", "0.5", "--data", data, "--out", name)
    assert f"The model is in {name}.".replace("\udce9", "\\udce9") in result.output
    assert command("eval", name, "--data", data).output == run("eval usual --data text.txt").output
    assert command("inspect", name).output == run("inspect usual").output
    assert command("densify", name, "--out", f"{name} 1", "--overwrite").error == 0
    assert "50.0%" in command("inspect", f"{name} 1").output


def test_a_tilde_that_the_shell_left_is_the_home_folder(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("prune ~/gpt2 --sparsity 0.5 --data=~/text.txt --out=~/out").error == 0
    assert run("eval out --data=~/text.txt").error == 0
    assert not Path("~").exists()


def test_an_ascii_locale(run):
    Path("modèle").symlink_to("gpt2")
    arguments = ["prune", "modèle", "--sparsity", "0.5", "--data", "text.txt", "--out", "élagué"]
    # Without the last two, Python would take C to mean UTF-8.
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    path = {"PYTHONPATH": str(Path(thinly.__file__).parents[1])}
    line = [sys.executable, "-m", "thinly", *arguments, "--device", "cpu"]
    result = subprocess.run(line, env=os.environ | locale | path, capture_output=True)
    assert (result.returncode, b"The model is in" in result.stdout) == (0, True), result.stderr
    run("prune gpt2 --sparsity 0.5 --data text.txt --out usual --device cpu")
    ours, usual = (thinly.from_pretrained(name).state_dict() for name in ("élagué", "usual"))
    assert_close(ours, usual)


@pytest.mark.parametrize("characters", [7, 30])
def test_a_long_text_is_tokenized_in_parts(monkeypatch, characters):
    monkeypatch.setattr(tokens, "_CHARACTERS_AT_ONCE", characters)
    tokenizer = letter_tokenizer("<s> $A <s>")
    ids = tokens.tokenize(tokenizer, TEXT)
    assert ids.tolist() == letter_tokenizer().encode(TEXT)
    closed = tokens.windows(tokenizer, ids[:3], 4, closed=True)
    assert [window.tolist() for window in closed] == [[49, 19, 7, 49], [49, 4, 49]]
