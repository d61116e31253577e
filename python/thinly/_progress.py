"""Progress through a long job, on standard error."""

import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 15.0


def progress(items: Collection[Item], doing: str) -> Iterator[Item]:
    """A bar on a terminal or in a notebook. A log gets a line now and then instead."""
    console = Console(stderr=True, markup=False, highlight=False)
    if console.is_terminal or console.is_jupyter:
        yield from track(items, doing, console=console, transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            console.print(f"{doing}: {done} of {len(items)}")
            last = time.monotonic()
