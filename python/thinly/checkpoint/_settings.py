"""From a config.json to a transformers model on the meta device, or to an error that says why."""

import contextlib
import copy
import json
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from thinly._printing import printable
from thinly.checkpoint._names import CONFIG
from thinly.convert import WEIGHTS_ALIAS

_ABOUT_THE_FILES = {
    *("quantization_config", "compression_config"),
    *("transformers_weights", "attribute_map", WEIGHTS_ALIAS),
}
# The settings for which transformers makes lists before it builds anything.
_COUNTS = re.compile(r"(n|num|encoder|decoder)_(\w+_)?(layers?|blocks)|num_labels|depths?")
_MOST_COUNT = 2**17
# What torch.distributed's wrappers put before the name of a model's class.
_WRAPPERS = re.compile(r"^(FSDP|DDP|Replicate)+")


def import_transformers(who: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError(f"{who} needs transformers: run `pip install transformers`") from None
    return transformers


def model_class_named(name: object) -> Any:
    """One of transformers' own, or else None."""
    transformers = import_transformers("from_pretrained")
    for spelling in (str(name), _WRAPPERS.sub("", str(name))):
        cls = getattr(transformers, spelling, None)
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
            return cls
    return None


def read_config(who: str, name: str, text: str) -> dict[str, Any]:
    def decoded(members: dict[str, Any]) -> Any:
        # This is how transformers spells an infinity.
        if members.keys() == {"__float__"}:
            return float(str(members["__float__"]))
        for key in filter(_COUNTS.fullmatch, members):
            counts = members[key] if isinstance(members[key], list) else [members[key]]
            if any(isinstance(count, int) and count > _MOST_COUNT for count in counts):
                raise ValueError(f"{key!r} is {members[key]}, more than the checkpoint can hold")
        return {
            key: value
            for key, value in members.items()
            # The first can name a kernel, which transformers would download and run.
            if "_implementation" not in key and key not in _ABOUT_THE_FILES
        }

    try:
        settings = json.loads(text, object_hook=decoded)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{who}: {name} is truncated or damaged: {printable(error)}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{who}: {name} must hold an object")
    return settings


def on_meta(who: str, cls: Any, settings: dict[str, Any], tensors: int = 2**13) -> Any:
    """The model that the settings describe, for a checkpoint of so many tensors."""

    def build(settings: dict[str, Any]) -> Any:
        config = cls.config_class.from_dict(copy.deepcopy(settings))
        # Layers may share their tensors, and many modules have none.
        with (
            _at_most(2048 + 16 * tensors, settings),
            torch.inference_mode(False),
            torch.device("meta"),
        ):
            return cls(config)

    with blamed_on(f"{who}: {CONFIG} does not describe a {cls.__name__}", settings, build):
        return build(settings)


@contextlib.contextmanager
def blamed_on(
    fault: str, settings: dict[str, Any], build: Callable[[dict[str, Any]], object]
) -> Iterator[None]:
    """Bad settings make transformers raise errors of any type, which often name no setting."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = printable(" ".join(str(error).split()))
        if not isinstance(error, ValueError):
            cause = f"{type(error).__name__}: {cause}"
        if set(re.findall(r"\w+", cause)).isdisjoint(settings):
            cause = _culprit(settings, build, cause) + cause
        raise ValueError(f"{fault}: {cause}") from error


def _culprit(
    settings: dict[str, Any], build: Callable[[dict[str, Any]], object], cause: str
) -> str:
    """Finds a setting without which the rest work."""
    for key in sorted(settings, key=lambda key: repr(settings[key]) not in cause):
        with contextlib.suppress(Exception):
            build({other: value for other, value in settings.items() if other != key})
            return printable(f"{key!r} cannot be {settings[key]!r}: ")
    return ""


@contextlib.contextmanager
def _at_most(modules: int, settings: dict[str, Any]) -> Iterator[None]:
    """Stops a wrong count before it fills the memory."""
    left, thread = iter(range(modules)), threading.get_ident()

    def count(*_: object) -> None:
        if threading.get_ident() == thread and next(left, None) is None:
            counts = ", ".join(key for key in settings if _COUNTS.match(key) or "expert" in key)
            raise ValueError(f"it has more parts than the checkpoint can hold; check {counts}")

    with register_module_module_registration_hook(count):
        yield
