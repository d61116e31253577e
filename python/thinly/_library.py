"""Loads the compiled library, and holds the numbers by which its operators name things."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

# In the order of the core's enums.
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
BACKENDS = ("baseline", "avx2", "avx512", "portable", "hopper")


def _load() -> None:
    if torch.__version__ < "2.10.0.dev0":
        raise ImportError(
            f"thinly needs torch 2.10 or later, but this is {torch.__version__}: "
            "run `pip install --upgrade torch`"
        )
    # An editable install keeps the library apart from the sources.
    folders = list(sys.modules["thinly"].__path__)
    libraries = [Path(folder, "libthinly_torch.so") for folder in folders]
    library = next(filter(Path.exists, libraries), None)
    if library is None:
        raise ImportError(
            f"thinly's compiled library is missing from {folders[0]}: "
            "run `pip install .` in its checkout, and import the installed copy"
        )
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        # torch's own message names only the file, and the loader's says what is wrong with it.
        raise ImportError(
            f"thinly's compiled library cannot be loaded ({error.__cause__ or error}): build it "
            "on this machine, with `pip install --force-reinstall --no-deps .` in its checkout"
        ) from error


_load()


_REGISTRATIONS = torch.library.Library("thinly", "IMPL")


def bare_operator(name: str) -> Callable[..., Any]:
    """An operator at the least cost to the host. Pass its errors through `restored`."""
    # None has a gradient, and torch's fallback for autograd only prepares a warning.
    _REGISTRATIONS.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.thinly, name).default._op


def operator(name: str, fake: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """One of the library's operators. `fake` gives compilers the shapes of its results."""
    bare_operator(name)
    overload = getattr(torch.ops.thinly, name).default
    if fake is not None:
        torch.library.register_fake(overload, fake)

    def call(*arguments: Any) -> Any:
        try:
            return overload(*arguments)
        except (RuntimeError, ValueError) as error:
            raise restored(error) from None

    return call


def restored(error: Exception, who: str = "") -> Exception:
    """The library's error as its own kind, which some torches lose. Any other is unchanged."""
    message, prefix = str(error), f"{who}: " if who else ""
    if message.startswith("thinly: "):
        return ValueError(prefix + message.removeprefix("thinly: "))
    if "out of memory. thinly" in message:
        return torch.OutOfMemoryError(message)
    return error


def device_index(device: torch.device) -> int:
    """How a planning operator names a device."""
    if device.type != "cuda":
        return -1
    return torch.cuda.current_device() if device.index is None else device.index


_limit_backends = operator("limit_backends")
# Other kernels apply after each, so what is kept of plans holds for one count.
backend_changes = 0


@contextlib.contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """Caps the back end for the whole process, and lifts every cap afterwards."""
    global backend_changes
    _limit_backends(name)
    backend_changes += 1
    try:
        yield
    finally:
        _limit_backends("")
        backend_changes += 1
