"""SparTA's masked linear layer and its tuner, over thinly's."""

from thinly.compat.sparta import nn
from thinly.compat.sparta.nn import tune

__all__ = ["nn", "tune"]
