import os
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from thinly import cli
from thinly._library import BACKENDS, forced_backend
from thinly.ops import _planned
from thinly.ops._two_four_native import plans
from thinly.tuning import semi_sparse

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# cuBLAS may otherwise add up split sums in 16 bits, in the dense products that thinly calls.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_tuned(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("THINLY_CACHE", str(tmp_path_factory.getbasetemp() / "tuning"))
    monkeypatch.setattr(_planned, "choices", {})
    semi_sparse.forget()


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


@pytest.fixture(
    params=[*BACKENDS[:3], *(pytest.param(name, marks=pytest.mark.gpu) for name in BACKENDS[3:])]
)
def backend(request):
    """Forces each back end in turn, and gives its device."""
    name = request.param
    device = torch.device("cpu" if name in BACKENDS[:3] else "cuda")
    with forced_backend(name):
        if plans(device, torch.bfloat16).kernel != name:
            pytest.skip(f"this machine cannot run {name}")
        yield device


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"])
def dtype(request):
    return request.param
