"""An installation that cannot work says why, and what to do."""

import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

import _thinly_command
import thinly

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
        with pytest.raises(SystemExit, match=f"^thinly: .*{message}"):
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
