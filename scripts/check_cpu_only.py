"""On a machine with a GPU, checks that a CPU-only build answers each way in with the remedy."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import thinly
from thinly import ops

REMEDY = "put nvcc 13 on PATH"


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))


def library_calls(dtype: torch.dtype) -> dict[str, Callable[[], object]]:
    x = torch.randn(128, 128, device="cuda", dtype=dtype)
    mask = torch.rand(128, 128) < 0.1

    def moved(convert: Callable[[nn.Module], object]) -> nn.Module:
        model = mlp()
        convert(model)
        return model.to(x)

    def csr() -> ops.Csr:
        offsets = torch.arange(129, device="cuda", dtype=torch.int32)
        return ops.Csr((128, 128), offsets, offsets[:-1], x[0])

    sparsify_fused = partial(thinly.sparsify, recipe=thinly.Recipe(weight_grad="mvue"), fuse=True)
    calls = {
        "SemiSparseLinear": lambda: thinly.SemiSparseLinear(128, 128).to(x)(x),
        "SemiSparseActivationLinear": lambda: thinly.SemiSparseActivationLinear(128, 128).to(x)(x),
        "a fused MLP": lambda: moved(sparsify_fused)(x),
        "sparsify": lambda: thinly.sparsify(mlp().to(x)),
        "prune": lambda: thinly.prune(mlp().to(x), thinly.Magnitude(0.9)),
        "prune by Wanda": lambda: thinly.prune(mlp().to(x), thinly.Wanda(0.5), calibration=[x]),
        "report": lambda: thinly.report(moved(thinly.sparsify)),
        "tune 2:4": lambda: thinly.tune(moved(thinly.sparsify), x),
        "tile": lambda: ops.tile(x),
        "apply_dense": lambda: ops.apply_dense(x, ops.tile(x.cpu()).bitmask.cuda()),
        "spmm": lambda: ops.spmm(csr(), x),
        "sddmm": lambda: ops.sddmm(csr(), x, x),
    }
    for sparsifier in (thinly.NM(2, 4), thinly.Blocks(0.5, 32), thinly.Magnitude(0.9)):
        prune = partial(thinly.prune, sparsifier=sparsifier)
        calls[f"SparseLinear, {sparsifier}"] = lambda prune=prune: moved(prune)(x)
        calls[f"tune, {sparsifier}"] = lambda prune=prune: thinly.tune(moved(prune), x)
    for layer in (thinly.SparseInputLinear, thinly.SparseOutputLinear):
        calls[layer.__name__] = lambda layer=layer: layer.from_dense(mlp()[0], mask).to(x)(x)
    return calls


def judge(name: str, passed: bool, outcome: str) -> bool:
    print(f"ok      {name}" if passed else f"FAILED  {name}: {outcome}", flush=True)
    return passed


def refuses(name: str, call: Callable[[], object]) -> bool:
    try:
        call()
    except Exception as error:
        return judge(name, isinstance(error, ValueError) and REMEDY in str(error), repr(error))
    return judge(name, False, "no error")


def command_ends_with(status: int, line: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "thinly", *line.split()]
        end = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    passed = end.returncode == status and REMEDY in end.stderr and "Traceback" not in end.stderr
    return judge(f"thinly {line}", passed, f"status {end.returncode}, {end.stderr[-1000:]}")


def main() -> int:
    results = [
        refuses(f"{name}, {dtype}", call)
        for dtype in (torch.bfloat16, torch.float32)
        for name, call in library_calls(dtype).items()
    ]
    # A command that was not asked for the GPU runs on the CPU, and says why.
    for line in ("demo --steps 2", "bench --shape 64,64,64"):
        results += [command_ends_with(1, f"{line} --device cuda"), command_ends_with(0, line)]
    print(f"{sum(results)} of {len(results)} passed, with {thinly.__file__}")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
