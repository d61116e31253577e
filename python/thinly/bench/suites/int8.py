"""A pretrained encoder on the CPU: pruned by `Refit`, beside ONNX Runtime's int8 at equal quality.

Quality is the mean cosine of the tokens' outputs with the dense model's, on held-out text. The text
is Python's own documentation, so that only the model is downloaded.
"""

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import thinly
from thinly import language
from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Amount, BenchmarkError, Case
from thinly.bench.checks import check_beside_twin
from thinly.bench.workloads import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CALIBRATION_WINDOWS, BATCH, TOKENS, QUERY_TOKENS = 48, 16, 128, 16
# Tried in turn, until one is as good as int8.
SPARSITIES = (0.9, 0.8, 0.5, 0.4, 0.3, 0.2, 0.1)
INT8 = "ONNX Runtime int8"

Encode = Callable[[Tensor], Tensor]


class _Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids).last_hidden_state


def run(timer: Timer) -> Iterator[Case | Amount]:
    hf = transformers()
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokens = language.tokenize(tokenizer, "\n".join(dict.fromkeys(topics.values())))
    windows = language.windows(tokenizer, tokens, TOKENS, closed=True)[:-1]
    half = len(windows) // 2
    samples = [ids[None] for ids in language.spread(windows[:half], CALIBRATION_WINDOWS)]
    batch = torch.stack(language.spread(windows[half:], BATCH))
    inputs = {"one query": batch[:1, :QUERY_TOKENS], "a batch": batch}

    dense = _loaded()
    # Plain attention is what the exporter traces best.
    peer = _in_int8(_loaded(attn_implementation="eager"), batch)
    with torch.no_grad():
        exact = dense(batch)

    @torch.no_grad()
    def agreement(encode: Encode) -> float:
        return float(torch.cosine_similarity(encode(batch), exact, -1).mean())

    if not (aim := agreement(peer)) > 0.9:
        raise BenchmarkError(f"{INT8} is wrong: its agreement with dense is {aim:.2f}")
    yield Amount(f"{INT8}: agreement", aim)
    for sparsity in SPARSITIES:
        name, sparse = f"unstructured {sparsity:.0%}", copy.deepcopy(dense)
        thinly.prune(sparse, thinly.Refit(sparsity), calibration=samples)
        yield Amount(f"{name}: agreement", reached := agreement(sparse))
        for size, ids in inputs.items():
            times = _measure(timer, {"dense": dense, INT8: peer}, sparse, ids)
            yield Case(f"{name}, {size}", times, INT8)
        if reached >= aim:
            return


@torch.no_grad()
def _measure(
    timer: Timer, peers: dict[str, Encode], sparse: nn.Module, ids: Tensor
) -> dict[str, float]:
    if timer.burst_seconds:
        thinly.tune(sparse, ids)
    check_beside_twin(SUBJECT, sparse, lambda model: [model(ids)], 1e-4)
    sides = peers | {SUBJECT: sparse}
    turns = replace(timer, burst_seconds=timer.burst_seconds / 4, rounds=3 * timer.rounds)
    return turns.measure({name: lambda _, f=side: f(ids) for name, side in sides.items()})


def _loaded(**settings: str) -> _Encoder:
    model = transformers().AutoModel.from_pretrained(MODEL, add_pooling_layer=False, **settings)
    return _Encoder(model).eval()


def _in_int8(model: nn.Module, example: Tensor) -> Encode:
    try:
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic
    except ImportError:
        raise BenchmarkError("the baseline needs: pip install onnxruntime onnx") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise hold the cores during the other sides' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns of every check on a shape.
        wide, narrow = str(Path(folder, "fp32.onnx")), str(Path(folder, "int8.onnx"))
        axes = {"ids": {0: "batch", 1: "tokens"}}
        torch.onnx.export(
            model, (example,), wide, input_names=["ids"], dynamic_axes=axes, dynamo=False
        )
        # A scale for each row is as fast as one for the matrix, and keeps far more quality.
        quantize_dynamic(wide, narrow, per_channel=True)
        session: Any = onnxruntime.InferenceSession(narrow, options)
    return lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])
