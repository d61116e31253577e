"""What counts on a pattern's staying as it is: backward passes to come, and CUDA graphs."""

import math
import sys
import threading

import torch
from torch import Tensor

_MODIFIED = (
    "a sparse layer's pattern was modified by an inplace operation between forward and backward; "
    "call update_mask or load_state_dict after backward"
)


class Users:
    # How many patterns have changed in this process. Forward notes it, and backward compares it.
    changes = 0

    def __init__(self) -> None:
        # The dense matrices to which `dense_grad` adds the weight gradient.
        self.watchers: list[Tensor] = []
        # Autograd's nodes with a lower number were made before the last change.
        self.first_node: float = 0
        self._changed_at = 0
        self._changer = (0, 0)
        # An address in the memory of each CUDA graph that has captured the pattern.
        self._captures: set[int] = set()

    def hand_over(self, heir: "Users") -> None:
        """Notes a change of pattern. `heir` is of the new pattern's memory, perhaps the old."""
        Users.changes = self._changed_at = Users.changes + 1
        heir.watchers, heir.first_node = self.watchers, math.inf
        heir._changer = threading.get_ident(), torch._C._autograd._get_sequence_nr()

    def check_backward(self, changes: int) -> None:
        """Autograd would miss this where it has saved a copy of the values, or other values."""
        if self._changed_at > changes:
            raise RuntimeError(_MODIFIED)

    def check_forward(self, recorded: bool) -> None:
        """A reentrant checkpoint saves nothing of a layer, and runs it again during backward."""
        node = torch._C._current_autograd_node()
        if "Checkpoint" in type(node).__name__ and node._sequence_nr() < self.first_node:
            raise RuntimeError(_MODIFIED)
        if self.first_node and (node is None or not recorded):
            # Each thread numbers its own nodes, so another's cannot be compared.
            thread, number = self._changer
            self.first_node = number if thread == threading.get_ident() else 0

    def note_capture(self, result: Tensor, through_twin: bool) -> None:
        """The compiler's own graphs are left out: it records again when a buffer moves."""
        if not (through_twin and "torch._inductor.cudagraph_trees" in sys.modules):
            self._captures.add(result.data_ptr())

    def was_captured(self) -> bool:
        """Unlike `in_a_graph` it costs nothing, and the graph may be gone."""
        return bool(self._captures)

    def in_a_graph(self) -> bool:
        """Whether a graph that has captured the pattern still has its memory."""
        if self._captures:
            torch.cuda.empty_cache()
            pools = [
                range(segment["address"], segment["address"] + segment["total_size"])
                for segment in torch.cuda.memory_snapshot()
                if any(segment["segment_pool_id"])
            ]
            self._captures = {at for at in self._captures if any(at in pool for pool in pools)}
        return bool(self._captures)
