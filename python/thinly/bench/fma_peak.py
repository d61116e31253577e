"""The most arithmetic that a CPU can do in fp32: a loop of independent multiply-adds."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch

from thinly._timer import Timer

_STEPS = 1_000_000

# Twelve sums hide the latency of two units, and fit in 16 registers.
_SOURCE = r"""
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile Vector seed;

long operations(long steps) {
  Vector sums[12], factor = seed + 0.5f, term = seed + 1.0f;
  for (int i = 0; i < 12; ++i) sums[i] = seed;
  for (long step = 0; step < steps; ++step)
    for (int i = 0; i < 12; ++i) sums[i] = sums[i] * factor + term;
  for (int i = 0; i < 12; ++i) seed = sums[i];
  return 2 * 12 * LANES * steps;
}
"""


def fma_peak(timer: Timer) -> float | None:
    """GFLOP/s: one core's, times the threads. None where there is no C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "peak.so"))
        flags = "-O3 -march=native -ffp-contract=fast -shared -fPIC -x c -"
        try:
            subprocess.run(
                ["cc", *flags.split(), "-o", library], input=_SOURCE.encode(), check=True
            )
            loop = ctypes.CDLL(library).operations
        except (OSError, subprocess.CalledProcessError):
            return None
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_long
    microseconds = timer.measure({"loop": lambda _: loop(_STEPS)})["loop"]
    return torch.get_num_threads() * loop(_STEPS) / microseconds / 1e3
