"""The CSR kernels alone, in true fp32, beside Sputnik's times and cuSPARSE."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from thinly import ops
from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Case, geometric_mean
from thinly.bench.checks import check_product
from thinly.bench.csr_peer import torch_csr
from thinly.bench.fixed_layers import never_expanding
from thinly.bench.passes import rotation
from thinly.ops import _planned

_SIDE = 4096
_DLMC_TOKENS = 2048

# By sparsity, microseconds on an H100 80GB HBM3: Sputnik's SpMM, its SDDMM, and cuSPARSE in bf16.
_H100 = {
    0.7: (4309, 5840, 8612),
    0.9: (1740, 2216, 2879),
    0.95: (1044, 1340, 1481),
    0.99: (316, 367, 359),
}


def run(timer: Timer, dlmc: Sequence[tuple[str, ops.Csr]] = ()) -> Iterator[Case]:
    pairs = [_random(timer, sparsity) for sparsity in _H100]
    for name, cases in zip(("SpMM", "SDDMM"), zip(*pairs, strict=True), strict=True):
        yield from cases
        yield geometric_mean(f"{name}, geometric mean", cases, floor=1.0, target=1.4)
    if dlmc:
        short = replace(timer, burst_seconds=timer.burst_seconds / 5)
        real = [_real(short, name, pattern) for name, pattern in dlmc]
        yield from real
        yield geometric_mean("DLMC, 2048 tokens, geometric mean", real, floor=1.3, target=2.0)


def _matrices(mask: Tensor) -> tuple[Tensor, Tensor, ops.Csr]:
    """Random values on the mask: dense, as torch's CSR, and as ours."""
    dense = torch.rand(mask.shape, device=mask.device).add_(0.5) * mask
    dense *= torch.randn_like(dense).sign_()
    peer = torch_csr(dense)
    return dense, peer, ops.Csr(mask.shape, peer.crow_indices(), peer.col_indices(), peer.values())


def _random(timer: Timer, sparsity: float) -> tuple[Case, Case]:
    mask = torch.rand(_SIDE, _SIDE, device=timer.device) >= sparsity
    dense, peer, a = _matrices(mask)
    x, other = (torch.randn_like(dense) for _ in range(2))
    narrow, narrow_x = peer.bfloat16(), x.bfloat16()
    with (
        never_expanding(a._pattern, _planned.LINEAR, x.dtype, _SIDE) as linear,
        never_expanding(a._pattern, _planned.SAMPLED, x.dtype, _SIDE) as sampled,
    ):
        check_product("SpMM", ops.spmm(a, x), dense, x.t())
        product = (x.double() @ other.double().t()).float()
        check_product("SDDMM", product.masked_scatter(mask, ops.sddmm(a, x, other)), x, other)
        times = timer.measure(
            {
                "SpMM": lambda _: ops.spmm(a, x),
                "SDDMM": lambda _: ops.sddmm(a, x, other),
                "cuSPARSE": lambda _: narrow @ narrow_x,
            }
        )
    spmm, sddmm, cusparse = _H100[sparsity]
    on_h100 = "H100 80GB HBM3" in torch.cuda.get_device_name(timer.device)
    scale = 1 if on_h100 else times["cuSPARSE"] / cusparse

    def case(name: str, sputnik: float, kernel: str) -> Case:
        pair = {"Sputnik": scale * sputnik, SUBJECT: times[name]}
        note = f"{kernel}; Sputnik's H100 time x {scale:.2f}"
        return Case(f"{name}, {sparsity:.0%}", pair, "Sputnik", note=note)

    return case("SpMM", spmm, linear), case("SDDMM", sddmm, sampled)


def _real(timer: Timer, name: str, pattern: ops.Csr) -> Case:
    dense, peer, a = _matrices(pattern.to_dense().to(timer.device) != 0)
    shape = (dense.shape[1], _DLMC_TOKENS)
    xs = [dense.new_empty(shape).normal_() for _ in range(rotation(4 * shape[0] * shape[1]))]
    with never_expanding(a._pattern, _planned.LINEAR, dense.dtype, _DLMC_TOKENS) as kernel:
        check_product(name, ops.spmm(a, xs[0]), dense, xs[0].t())
        variants = {"cuSPARSE": lambda i: peer @ xs[i], SUBJECT: lambda i: ops.spmm(a, xs[i])}
        return Case(name, timer.measure(variants, calls=len(xs)), "cuSPARSE", note=kernel)
