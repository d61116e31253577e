"""What the schema of one of torch's operators says about a call."""

import functools
from collections.abc import Sequence
from typing import Any


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that the call changes in place."""
    written: list[Any] = []
    for position, name in _written_arguments(func):
        value = args[position] if position < len(args) else kwargs.get(name)
        written += value if isinstance(value, list | tuple) else [value]
    return written
