"""How well a causal language model predicts a text."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinly._progress import progress


@torch.no_grad()
def perplexity(model: Any, windows: list[Tensor]) -> float:
    """Over all tokens but the first of each window, each predicted from those before it there."""
    windows = [window for window in windows if len(window) > 1]
    if not windows:
        raise ValueError("the text is too short: a perplexity needs at least two tokens")
    model.eval()
    total = torch.zeros((), dtype=torch.float64)
    for window in progress(windows, "Scoring windows"):
        ids = window.to(model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total += F.cross_entropy(logits.float(), ids[1:], reduction="sum").cpu()
    return float((total / sum(len(window) - 1 for window in windows)).exp())
