"""Each whole-model call's CPU time and peak memory, at ten times the layers and the weights.

Usage: growth.py [CALL...]. Each measurement has a process of its own, on one thread.
"""

import ctypes
import gc
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

import thinly
from thinly import language
from thinly.checkpoint import describe

# Layers, and the outputs of each. Many layers are small, so that the cost of a layer shows.
SIZES = {"layers": [(20, 64), (200, 64)], "weights": [(2, 2048), (2, 20480)]}


def dense(layers: int, width: int) -> nn.Module:
    """A stack of MLPs."""
    blocks = (
        nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64), nn.LayerNorm(64))
        for _ in range(layers // 2)
    )
    return nn.Sequential(*blocks)


def pruned(size: tuple[int, int]) -> Any:
    thinly.prune(model := dense(*size), lambda weight: torch.rand_like(weight) < 0.5)
    return model


def sparse_layers(size: tuple[int, int]) -> list[Any]:
    return [layer for layer in pruned(size).modules() if isinstance(layer, thinly.SparseLinear)]


def saved(size: tuple[int, int]) -> str:
    thinly.save(pruned(size), "model")
    return "model"


def for_each(function: Callable[..., Any], arguments: list[Any]) -> Callable[[], Any]:
    return lambda: [function(*each) for each in arguments]


def as_csr(size: tuple[int, int], descending: bool) -> list[Any]:
    matrices = []
    for layer in sparse_layers(size):
        mask = layer.mask()
        offsets, columns = nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)), mask.nonzero()[:, 1]
        columns = layer.in_features - 1 - columns if descending else columns
        matrices.append((mask.shape, offsets, columns, torch.ones(len(columns))))
    return matrices


def tokenizing(size: tuple[int, int]) -> Callable[[], Any]:
    """The text grows as the model would."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "word": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    Path("text").write_text("a word or another\n" * (size[0] * size[1] * 16))

    def run() -> Any:
        tokens = language.tokenize(tokenizer, language.read_text(Path("text")))
        return language.windows(tokenizer, tokens, 1024)

    return run


def pruning(sparsifier: Any, **options: Any) -> Callable[[tuple[int, int]], Callable[[], Any]]:
    return lambda size: partial(thinly.prune, dense(*size), sparsifier, **options)


DATA = [torch.randn(64, 64)]
CALLS = {
    "Magnitude": pruning(thinly.Magnitude(0.5)),
    "Random": pruning(thinly.Random(0.5)),
    "Threshold": pruning(thinly.Threshold(0.002)),
    "NM": pruning(thinly.NM(2, 4)),
    "Transposable": pruning(thinly.Transposable()),
    "Blocks": pruning(thinly.Blocks(0.5, 16)),
    "Wanda": pruning(thinly.Wanda(0.5), calibration=DATA),
    # It is cubic in a layer's inputs, so only the layers with few of them are taken.
    "SparseGPT": pruning(thinly.SparseGPT(0.5), calibration=DATA, include="*.0"),
    "sparsify": lambda size: partial(thinly.sparsify, dense(*size), fuse=True),
    "save": lambda size: partial(thinly.save, pruned(size), "model"),
    "load": lambda size: partial(thinly.load, dense(*size), saved(size)),
    "inspect": lambda size: partial(describe, saved(size)),
    "report": lambda size: partial(lambda model: str(thinly.report(model)), pruned(size)),
    "from_csr": lambda size: for_each(thinly.SparseLinear.from_csr, as_csr(size, True)),
    "validation": lambda size: for_each(thinly.ops.Csr, as_csr(size, False)),
    "update_mask": lambda size: for_each(
        thinly.SparseLinear.update_mask, [(x, x.mask().roll(1)) for x in sparse_layers(size)]
    ),
    "tokenize": tokenizing,
}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(name: str, size: tuple[int, int]) -> tuple[float, float]:
    """CPU seconds, and the most megabytes held beyond those at the start."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            CALLS[name]((4, 64))()
            run = CALLS[name](size)
            # Freed memory must go back, or the call would use it unseen.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            held, start = megabytes("VmRSS"), time.process_time()
            run()
            os.write(writer, f"{time.process_time() - start} {megabytes('VmHWM') - held}".encode())
        except Exception as error:
            print(repr(error), file=sys.stderr)
        os._exit(0)
    os.close(writer)
    os.wait()
    with os.fdopen(reader) as pipe:
        seconds, memory = map(float, pipe.read().split())
    return seconds, memory


def main() -> None:
    torch.set_num_threads(1)
    # A collection that walks the libraries' objects would be charged to some call.
    gc.freeze()
    for name in sys.argv[1:] or CALLS:
        cells = []
        for what, sizes in SIZES.items():
            (short, small), (long, large) = (measure(name, size) for size in sizes)
            cells.append(
                f"{what}: {1e3 * short:6.1f} to {1e3 * long:6.0f} ms ({long / short:4.1f}x), "
                f"{small:5.1f} to {large:5.1f} MB"
            )
        print(f"{name:12}", "   ".join(cells), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
