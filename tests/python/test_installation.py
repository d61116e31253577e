"""An installation that cannot work says why, and what to do."""

import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

import _thinly_command
import thinly
from thinly.cli import options

ENTRIES = [
    "from thinly import SparseLinear",
    "from thinly import tune",
    "import thinly.ops",
    "import thinly.extend",
    "import thinly.compat.sten",
]


@pytest.fixture
def fresh(monkeypatch):
    """Makes the next import of thinly its first."""
    for name in [name for name in sys.modules if name.split(".")[0] == "thinly"]:
        monkeypatch.delitem(sys.modules, name)


def check_every_entry(monkeypatch, message):
    for entry in ENTRIES:
        with pytest.raises(ImportError, match=message):
            exec(entry, {})
    for command in ("demo", "bench"):
        monkeypatch.setattr(sys, "argv", ["thinly", command])
        with pytest.raises(SystemExit, match=f"^thinly.*{message}"):
            _thinly_command.main()


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1+cu128", "2.9.0a0+git1234"])
def test_a_torch_that_is_too_old(fresh, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    check_every_entry(monkeypatch, r"torch 2\.10 or later.*pip install --upgrade torch")


@pytest.fixture
def unbuilt(fresh, monkeypatch, tmp_path):
    """A copy of the package's sources, which imports find first."""
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(thinly.__file__).parent, tmp_path / "thinly", ignore=ignore)
    monkeypatch.syspath_prepend(tmp_path)
    # Ahead of the finder of an editable install.
    monkeypatch.setattr(sys, "meta_path", [PathFinder, *sys.meta_path])
    return tmp_path / "thinly"


def test_a_missing_library(unbuilt, monkeypatch):
    check_every_entry(monkeypatch, r"library is missing from .*pip install \.")


def test_a_library_that_cannot_be_loaded(unbuilt, monkeypatch):
    (unbuilt / "libthinly_torch.so").write_bytes(b"Not a library. " * 10)
    check_every_entry(monkeypatch, r"cannot be loaded .*invalid ELF header.*--force-reinstall")


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    """Stands in for a CPU-only build beside a GPU. scripts/check_cpu_only.py tries a real one."""

    def refuse(*_):
        raise ValueError("this build has no CUDA kernels")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(options, "plans", refuse)


def test_a_command_takes_the_cpu_and_says_why(gpu_without_kernels):
    with pytest.warns(UserWarning, match="on the CPU, because this build has no CUDA kernels"):
        assert options.chosen_device(None).type == "cpu"


@pytest.mark.parametrize("line", ["demo", "bench --shape 8,8,8"])
def test_a_command_asked_for_the_gpu_refuses(gpu_without_kernels, command, line):
    end = command(*line.split(), "--device", "cuda")
    assert end.error == "thinly: this build has no CUDA kernels"
