"""What a piece of code calls and allocates."""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DENSE_PRODUCTS = {"mm", "addmm"}
_PRODUCTS = DENSE_PRODUCTS | {
    "pattern_linear_whole",
    "pattern_sampled_whole",
    "two_four_linear",
}


class Calls(TorchDispatchMode):
    """The names and results of the operators that run under it."""

    def __init__(self):
        super().__init__()
        self.names, self.arguments, self.results = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.results.append(func(*args, **(kwargs or {})))
        self.names.append(func.overloadpacket.__name__)
        self.arguments.append(args)
        return self.results[-1]

    def products_and_sums(self):
        """How many matrix products, and how many sums over tokens, a backward pass has made."""
        products = sum(name in _PRODUCTS for name in self.names)
        sums = sum(name == "sum" for name in self.names)
        for name, arguments, result in zip(self.names, self.arguments, self.results, strict=True):
            if name in ("sparse_backward", "plain_layer_backward"):
                products += (result[0] is not None) + (result[1] is not None)
                sums += result[2] is not None
            if name == "semi_sparse_backward":
                # An MLP also multiplies to reach its first layers, if they need anything.
                found = [part is not None for part in result]
                layers = sum(weight is not None for weight in arguments[2:5])
                reaches_firsts = layers > 1 and any(found[: 2 * layers])
                products += sum(found[:2]) + sum(found[2::2]) + reaches_firsts
                sums += sum(found[3::2])
        return products, sums


@contextlib.contextmanager
def peak_memory(device):
    """Its `bytes` is, once the block has ended, the most that torch held of what it made there."""
    peak = SimpleNamespace(bytes=None)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield peak
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak.bytes = max(itertools.accumulate(event.nbytes() for event in events))
