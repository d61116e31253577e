"""Pruning that looks at the inputs which each layer gets."""

from thinly.calibration.blocks import stacks_of
from thinly.calibration.choice import Choice, each_expert, stacked_pattern, weight_and_kept
from thinly.calibration.experts import BY_MAGNITUDE
from thinly.calibration.method import Calibrated, n_of_m
from thinly.calibration.refit import Refit
from thinly.calibration.sparsegpt import SparseGPT
from thinly.calibration.walk import calibrate
from thinly.calibration.wanda import Wanda

__all__ = [
    "BY_MAGNITUDE",
    "Calibrated",
    "Choice",
    "Refit",
    "SparseGPT",
    "Wanda",
    "calibrate",
    "each_expert",
    "n_of_m",
    "stacked_pattern",
    "stacks_of",
    "weight_and_kept",
]
