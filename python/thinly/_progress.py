"""Progress through a long job, on standard error."""

import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.progress import Progress, TextColumn

from thinly._printing import PlainConsole, printable

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 15.0


def progress(items: Collection[Item], doing: str) -> Iterator[Item]:
    """A bar on a terminal or in a notebook. A log gets a line now and then instead."""
    console = PlainConsole(stderr=True)
    if console.is_terminal or console.is_jupyter:
        columns = [
            TextColumn("{task.description}", markup=False),
            *Progress.get_default_columns()[1:],
        ]
        with Progress(*columns, console=console, transient=True) as bar:
            yield from bar.track(items, description=printable(doing))
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            console.print(f"{doing}: {done} of {len(items)}")
            last = time.monotonic()
