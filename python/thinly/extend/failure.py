"""What happens when an operator has no implementation for its operands' formats."""

import warnings

from thinly._checks import check_choice


class DispatchError(RuntimeError):
    """A call needs an implementation that nobody has registered."""


_mode = "warn"
_reported: set[str] = set()


def set_dispatch_failure(mode: str) -> None:
    """Sets, for the whole process, what an operator with no implementation does.

    Args:
        mode: With "warn" it runs on the expanded tensors and warns once. With "raise" it raises
            a `DispatchError`.
    """
    global _mode
    check_choice("set_dispatch_failure", "mode", mode, ("warn", "raise"))
    _mode = mode


def missing(registration: str) -> None:
    """Returns if the caller may go on with expanded tensors."""
    if _mode == "raise":
        raise DispatchError(f"thinly: no implementation; add one with {registration}")
    if registration not in _reported:
        _reported.add(registration)
        warnings.warn(
            f"thinly: no implementation, so this runs on expanded tensors; add one with "
            f"{registration}",
            stacklevel=2,
        )
