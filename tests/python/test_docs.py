"""The manual's code runs, its links and its reference are whole, and its figures are current."""

import itertools
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer

import thinly
from thinly import cli
from thinly.bench import results
from thinly.bench.cases import Amount, Case
from thinly.bench.suites import SUITES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FIGURE = re.compile(r"<!-- figure: .*?<!-- end -->", re.DOTALL)
RESULTS = "benchmarks/results.json"
RELEASED = ROOT / "tests/python/data/0.1.0/manual.md"
# What makes each guide tiny, and what it must then print.
GUIDES = {
    ROOT / "docs/train-sooner.md": (
        {
            "demo --steps 200": "demo --steps 1 --data long.txt",
            "4096, 4, 200, 2048": "64, 1, 4, 16",
        },
        [r"held-out loss", r"mlp.down_proj +2:4 .* fused"]
        + [rf"{side} \d\.\d+ s a step, loss \d\.\d+" for side in ("dense", "2:4")],
    ),
    ROOT / "docs/prune-recover-serve.md": (
        {"--distil-tokens 100000": "--distil-tokens 64", "128\n": "2\n"},
        [r"Perplexity on .* before", r"Agreement \d", r"served \d+ tokens a second", r"2:4 +50%"],
    ),
}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(text_of(page)) if kind == language]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if blocks(page, "python") and page not in GUIDES])
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in blocks(page, "python"):
        if "from transformers" in example:
            pytest.importorskip("transformers")
        exec(compile(example, str(page), "exec"), names)
    assert "thinly" in names or "ops" in names


def stand_in_for(name):
    """A tiny model, in a folder that has its name on the Hub."""
    pytest.importorskip("transformers")
    from tiny_models import letter_tokenizer, tiny

    tiny("gpt2" if "gpt2" in name else "llama")[0].save_pretrained(name)
    letter_tokenizer().save_pretrained(name)


@pytest.fixture
def shell(command, monkeypatch, capsys):
    """Runs the commands on models and gives their output. Others, which take long, are parsed."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    for name, lines in {"book.txt": 8, "other.txt": 8, "long.txt": 64}.items():
        Path(name).write_text("the quick brown fox jumps over a lazy dog.\n" * lines)

    def run(line):
        match shlex.split(line, comments=True):
            case ["thinly", "bench", *arguments]:
                bench = typer.main.get_command(cli.app).commands["bench"]
                suites = bench.make_context("bench", arguments).params["suites"]
                assert set(suites or ()) <= {"all", *SUITES}, line
            case ["thinly", *arguments]:
                for model in arguments:
                    if "/" in model and not Path(model).exists():
                        stand_in_for(model)
                result = command(*arguments)
                assert result.error == 0, line
                return result.output
            case ["python", script, *arguments] | ["torchrun", _, _, script, *arguments]:
                assert (ROOT / script).exists(), line
                if flags := {word for word in arguments if word.startswith("--")}:
                    monkeypatch.setattr(sys, "argv", [script, "--help"])
                    with pytest.raises(SystemExit):
                        runpy.run_path(str(ROOT / script), run_name="__main__")
                    usage = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
                    assert flags <= set(re.findall(r"--[\w-]+", usage)), line
            case ["make", target]:
                assert f"\n{target}:" in text_of("Makefile"), line
            case ["pip", "install", requirement]:
                for extra in requirement.removeprefix(".[").removesuffix("]").split(","):
                    assert f"\n{extra} = [" in text_of("pyproject.toml"), line
            case ["cmake", *_] | []:
                pass
            case _:
                pytest.fail(f"teach this test to check `{line}`")
        return ""

    return lambda script: "".join(map(run, script.replace("\\\n", "").splitlines()))


@pytest.mark.parametrize(
    "script",
    dict.fromkeys(
        s for page in [*PAGES, RELEASED] if page not in GUIDES for s in blocks(page, "sh")
    ),
    ids=lambda script: " ".join(script.split()[:3]),
)
def test_shell_blocks_run_or_name_what_exists(script, shell):
    shell(script)


@each(GUIDES)
def test_a_guide_runs_from_top_to_bottom_at_a_tiny_size(page, shell, device, capsys):
    pytest.importorskip("transformers")
    (sizes, results), names, printed = GUIDES[page], {"__name__": "example"}, ""
    text = text_of(page).replace('"cuda"', f'"{device}"')
    for full, small in sizes.items():
        assert full in text
        text = text.replace(full, small)
    text = re.sub(r"(?m)^thinly \w+", rf"\g<0> --device={device}", text)
    with torch.compiler.set_stance("force_eager"):
        for language, code in BLOCK.findall(text):
            if language == "sh":
                printed += shell(code)
            else:
                exec(compile(code, str(page), "exec"), names)
                printed += capsys.readouterr().out
    assert [result for result in results if not re.search(result, printed)] == [], printed


@pytest.mark.parametrize("index", [0, 1])
def test_the_cpp_programs_build_and_print_what_they_say(tmp_path, index):
    prefix = ROOT / "build/prefix"
    if not prefix.exists():
        pytest.skip("needs the installed core: run `make cpp-example`")
    program, (project,) = blocks("docs/cpp.md", "cpp")[index], blocks("docs/cpp.md", "cmake")
    if "checkpoint.h" in program:
        project = project.replace("thinly::thinly", "thinly::checkpoint")
        (tmp_path / "model.safetensors").symlink_to(
            ROOT / "tests/python/data/version-2.safetensors"
        )
    (tmp_path / "main.cpp").write_text(program)
    (tmp_path / "CMakeLists.txt").write_text(project)
    for arguments in (
        ["-B", "out", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", "out"],
    ):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "out/app", cwd=tmp_path, text=True)
    assert f";  // {printed}" in program


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)", BLOCK.sub("", text_of(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in text_of("README.md")] == []


def test_the_sources_name_only_pages_that_exist():
    folders = [ROOT / name for name in ("include", "src", "python", "examples")]
    for source in itertools.chain(*(folder.rglob("*") for folder in folders)):
        if source.suffix in (".py", ".h", ".cpp", ".cu", ".cuh", ".txt"):
            for page in re.findall(r"docs/[\w-]+\.md", text_of(source)):
                assert (ROOT / page).exists(), f"{source} names {page}"


def test_the_reference_has_every_public_name_with_its_signature():
    reference = (text_of("docs/python.md") + text_of("docs/ops.md")).replace('"', "'")
    porting = text_of("docs/porting.md")
    # The builder's setters share their arguments.
    unsigned = r"set_[wi].*"
    listing = text_of("tests/python/public_api.txt")
    entries = re.findall(r"^(thinly[\w.]*)\.(\w+)(\(.*\))?", listing, re.MULTILINE)
    entries += re.findall(r"^class (thinly[\w.]*)\.(\w+)()", listing, re.MULTILINE)
    assert len(entries) > 200
    missing = []
    for owner, name, signature in entries:
        if name.startswith("_"):
            continue
        if owner.startswith("thinly.compat"):
            found = re.search(rf"[`.]{name}\b", porting + reference)
        elif signature and not re.fullmatch(unsigned, name):
            found = f"`{name}{signature}`" in reference
        else:
            found = re.search(rf"`[^`\n]*\b{name}\b", reference)
        if not found:
            missing.append(f"{owner}.{name}{signature}")
    assert missing == []


@each(PAGES)
def test_no_measured_figure_stands_outside_a_generated_region(page):
    prose = BLOCK.sub("", FIGURE.sub("", text_of(page)))
    assert re.findall(r"\b\d[\d.,]*(?:x| ?[µm]s| ?GHz| ?[GT]FLOP)\b", prose) == []


@pytest.fixture
def remake(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/figures")
    return runpy.run_path(str(ROOT / "scripts/figures/__main__.py"))["remake"]


def test_the_figures_are_those_of_the_results_file(remake):
    assert remake(ROOT, write=False) == [], "run `python scripts/figures`"


def test_a_run_on_another_card_leaves_nothing_of_the_last(remake, tmp_path):
    for folder in ("docs", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    old = [entry for entry in results.read(ROOT / RESULTS) if not entry.machine.threads]
    card = results.Machine("Another card", "sm_90")

    def slowed(case):
        return replace(
            case, microseconds=case.microseconds | {"thinly": 2 * case.microseconds[case.baseline]}
        )

    new = [replace(entry, machine=card, cases=[*map(slowed, entry.cases)]) for entry in old]
    results.record(tmp_path / RESULTS, new)
    assert tmp_path / "README.md" in remake(tmp_path, write=True)
    assert remake(tmp_path, write=False) == []
    figures = "".join(FIGURE.findall("".join(map(text_of, tmp_path.glob("**/*.md")))))
    assert re.findall(r"NVIDIA|H[12]00", figures) == []
    assert "**0.50x (floor 0.90x)**" in text_of(tmp_path / "README.md")


def test_a_run_of_another_version_does_not_pass_for_current(remake, tmp_path):
    page, card = tmp_path / "README.md", results.Machine("A card", "sm_90")
    page.write_text("".join(f"<!-- figure: {n} -->\n<!-- end -->" for n in ("decode", "floors")))
    cases = [Case("Llama-8B, a case", {"dense": 2, "thinly": 1}, floor=1)]
    versions = {"decode": "0.0.1", "serving": thinly.__version__}
    (tmp_path / "benchmarks").mkdir()
    results.record(
        tmp_path / RESULTS,
        [results.Entry(n, card, {"thinly": v}, n, 1, cases, []) for n, v in versions.items()],
    )
    remake(tmp_path, write=True)
    assert re.findall(r"\| (a case.*?) \|", text_of(page)) == ["a case", "a case (older code)"]
    assert "`serving` on A card. From `decode` on A card (older code)." in text_of(page)
    assert "On this version, 1 of 1 floors hold. On older code, 1 of 1 held" in text_of(page)


def test_the_speed_to_equal_loss_weighs_each_phase_by_its_time(remake, tmp_path):
    page, card = tmp_path / "README.md", results.Machine("A card", "sm_90")
    page.write_text("<!-- figure: time_to_loss -->\n<!-- end -->")
    steps = [
        Case(f"width 4096, {operand}", {"torchao float8": 100, "thinly": time}, "torchao float8")
        for operand, time in (("weights", 50), ("none", 100))
    ]
    needed = {"weights": 1.25, "weights:0.6,none:0.4": 1.1, "activations": 1.05}
    amounts = [Amount(f"{recipe}: steps needed", value, "x") for recipe, value in needed.items()]
    suites = {"llama": (steps, []), "time-to-loss, width 128 with swiglu": ([], amounts)}
    (tmp_path / "benchmarks").mkdir()
    results.record(
        tmp_path / RESULTS,
        [results.Entry(name, card, {"thinly": "0"}, name, 1, *of) for name, of in suites.items()],
    )
    remake(tmp_path, write=True)
    assert text_of(page).splitlines()[3:6] == [
        "| weights | 1.25x, one seed | 1.60x |",
        "| weights 60%, none 40% | 1.10x, one seed | 1.30x |",
        "| activations | 1.05x, one seed |  |",
    ]


def test_the_manual_stays_short():
    assert sum(len(text_of(page).split()) for page in PAGES) < 20_000
