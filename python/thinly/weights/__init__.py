"""Fixed patterns: a class for each format, and what derives from a pattern."""

from thinly.weights.buffers import note_count, unwatched, watched
from thinly.weights.formats import (
    BitmaskPattern,
    BlockPattern,
    CsrPattern,
    TwoFourPattern,
    count_true,
    pattern_of,
    spread_blocks,
)
from thinly.weights.forms import derived
from thinly.weights.pattern import (
    BUFFER_DTYPES,
    MOST_EXTENT,
    Layout,
    Pattern,
    ceil_div,
    checked_shape,
)
from thinly.weights.quantized import FP8, rounded_rows, widened
from thinly.weights.reading import as_mask, check_values, from_buffers, from_indices, from_mask
from thinly.weights.reorder import Carry, carrier
from thinly.weights.users import Users

__all__ = [
    "BUFFER_DTYPES",
    "FP8",
    "MOST_EXTENT",
    "BitmaskPattern",
    "BlockPattern",
    "Carry",
    "CsrPattern",
    "Layout",
    "Pattern",
    "TwoFourPattern",
    "Users",
    "as_mask",
    "carrier",
    "ceil_div",
    "check_values",
    "checked_shape",
    "count_true",
    "derived",
    "from_buffers",
    "from_indices",
    "from_mask",
    "note_count",
    "pattern_of",
    "rounded_rows",
    "spread_blocks",
    "unwatched",
    "watched",
    "widened",
]
