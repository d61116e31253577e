"""Showing names and paths as they are, whatever a terminal or rich would make of them."""

import re
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

# Control codes, the marks that reorder a line, and the stand-ins for bytes that are no letters.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """Its text on one line, with each character that would act and not show spelled out."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], str(value))


class PlainConsole(Console):
    """Reads no markup, emoji code or escape code in a string, even in a table's cell."""

    def __init__(self, stderr: bool = False) -> None:
        # A log has no width of its own, and tables read best unfolded.
        width = None if (sys.stderr if stderr else sys.stdout).isatty() else 160
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str("\n".join(map(printable, text.split("\n"))), **options)
