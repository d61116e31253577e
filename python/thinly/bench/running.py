"""Running one suite from a clean start."""

import gc
import os
import tempfile
import time
from unittest import mock

import torch

from thinly._timer import Timer
from thinly.bench.cases import Suite
from thinly.bench.results import Entry


def run(name: str, suite: Suite, timer: Timer, command: str) -> Entry:
    began = time.perf_counter()
    # Some suites count the card's memory, so what the last one left must go first.
    gc.collect()
    torch.manual_seed(0)
    # `tune` must neither use the user's timings nor add to them.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, THINLY_CACHE=cache):
        figures = list(suite.run(timer))
    return Entry.of(name, timer.device, command, time.perf_counter() - began, figures)
