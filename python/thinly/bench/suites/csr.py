"""The CSR kernels alone, in true fp32, beside cuSPARSE."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from thinly import ops
from thinly._timer import Timer
from thinly.bench.attempts import each_and_mean
from thinly.bench.cases import SUBJECT, Case
from thinly.bench.checks import check_product
from thinly.bench.csr_peer import torch_csr
from thinly.bench.internals import never_expanding
from thinly.bench.passes import rotation

SIDE, DLMC_TOKENS = 4096, 2048
_SPARSITIES = (0.7, 0.9, 0.95, 0.99)
_PEER = "cuSPARSE"


def run(timer: Timer, dlmc: Sequence[tuple[str, ops.Csr]] = ()) -> Iterator[Case]:
    for name, measure in (("SpMM", _spmm), ("SDDMM", _sddmm)):
        mean = f"{name}, geometric mean"
        yield from each_and_mean(partial(measure, timer), _SPARSITIES, mean, floor=1.0, target=1.4)
    if patterns := dict(dlmc):
        short = replace(timer, burst_seconds=timer.burst_seconds / 5)
        mean = f"DLMC, {DLMC_TOKENS} tokens, geometric mean"
        yield from each_and_mean(lambda n: _real(short, n, patterns[n]), [*patterns], mean, 1.3, 2)


def _matrices(mask: Tensor) -> tuple[Tensor, Tensor, ops.Csr]:
    """Random values on the mask: dense, as torch's CSR, and as ours."""
    dense = torch.rand(mask.shape, device=mask.device).add_(0.5) * mask
    dense = torch.where(torch.rand_like(dense) < 0.5, -dense, dense)
    peer = torch_csr(dense)
    return dense, peer, ops.Csr(mask.shape, peer.crow_indices(), peer.col_indices(), peer.values())


def _spmm(timer: Timer, sparsity: float) -> Case:
    mask = torch.rand(SIDE, SIDE, device=timer.device) >= sparsity
    return _product(timer, f"SpMM, {sparsity:.0%}", mask, SIDE)


def _real(timer: Timer, name: str, pattern: ops.Csr) -> Case:
    return _product(timer, name, pattern.to_dense().to(timer.device) != 0, DLMC_TOKENS)


def _product(timer: Timer, name: str, mask: Tensor, tokens: int) -> Case:
    dense, peer, a = _matrices(mask)
    shape = (dense.shape[1], tokens)
    xs = [dense.new_empty(shape).normal_() for _ in range(rotation(4 * shape[0] * shape[1]))]
    variants = {_PEER: lambda i: peer @ xs[i], SUBJECT: lambda i: ops.spmm(a, xs[i])}
    with never_expanding(a, tokens, dense.dtype) as kernel:
        for side, variant in variants.items():
            check_product(side, variant(0), dense, xs[0].t())
        return Case(name, timer.measure(variants, calls=len(xs)), _PEER, note=kernel)


def _sddmm(timer: Timer, sparsity: float) -> Case:
    mask = torch.rand(SIDE, SIDE, device=timer.device) >= sparsity
    dense, peer, a = _matrices(mask)
    x, other = (torch.randn_like(dense) for _ in range(2))
    variants = {
        _PEER: lambda _: torch.sparse.sampled_addmm(peer, x, other.t(), beta=0).values(),
        SUBJECT: lambda _: ops.sddmm(a, x, other),
    }
    product = (x.double() @ other.double().t()).float()
    with never_expanding(a, SIDE, x.dtype, "weight gradient") as kernel:
        for side, variant in variants.items():
            check_product(side, product.masked_scatter(mask, variant(0)), x, other)
        # Eager, since torch does not promise that its product can be captured.
        times = timer.measure(variants, graph=False)
    return Case(f"SDDMM, {sparsity:.0%}", times, _PEER, note=kernel)
