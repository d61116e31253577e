"""Saving and loading whole models. docs/file-format.md gives the layout."""

from thinly.checkpoint._reading import is_checkpoint
from thinly.checkpoint.contents import Contents, StoredLayer, describe
from thinly.checkpoint.loading import load
from thinly.checkpoint.pretrained import from_pretrained, save_pretrained
from thinly.checkpoint.saving import save

__all__ = [
    "Contents",
    "StoredLayer",
    "describe",
    "from_pretrained",
    "is_checkpoint",
    "load",
    "save",
    "save_pretrained",
]
