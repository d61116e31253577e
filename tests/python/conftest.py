import fcntl
import gc
import os
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from backends import forced, marks_of
from thinly import cli, tuning
from thinly._library import BACKENDS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="how many random cases to draw for each device")
    parser.addoption("--replay", help="one case of test_properties.py, as a failure prints it")


def pytest_collection_finish():
    """Spares each garbage collection the objects of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    """Adds up the property tests' cases, which workers send with their reports."""
    cases, hits = Counter(), defaultdict(Counter)
    for report in terminalreporter.stats.get("", []):
        for key, value in report.user_properties if report.when == "teardown" else ():
            if key == "cases":
                cases[value[0]] += value[1]
                hits[value[0]].update(value[2])
    for label in sorted(cases) if config.getoption("cases") else ():
        kernels = ", ".join(f"{name}: {count}" for name, count in sorted(hits[label].items()))
        terminalreporter.write_line(f"{label}, {cases[label]} cases. {kernels}")
    if cases:
        terminalreporter.write_line(f"{cases.total()} distinct cases matched fp64")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_tuned(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("THINLY_CACHE", str(tmp_path_factory.getbasetemp() / "tuning"))
    tuning.forget()


@pytest.fixture
def much_memory(tmp_path_factory):
    """Makes the workers take turns at tests that fill a good part of a GPU."""
    with open(tmp_path_factory.getbasetemp().parent / "thinly-gpu.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty folder. `error` is its exit status or message."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["thinly", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            cli.main()
        output, notes = capsys.readouterr()
        return SimpleNamespace(output=output, notes=notes, error=end.value.code)

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[pytest.param(name, marks=marks_of(name)) for name in BACKENDS])
def backend(request):
    """Forces each back end in turn, and gives its device."""
    with forced(request.param) as device:
        yield device


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"])
def dtype(request):
    return request.param
