"""Lists the public names and signatures. Run it to bring public_api.txt up to date.

Public is what the manual shows. A package also exports names for the other packages, and those may
change freely.

Annotations and whatever is inherited from outside thinly are left out, because their text changes
with the versions of Python and torch.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import typer

from thinly import cli, compat

LISTING = Path(__file__).with_suffix(".txt")
HEADING = "# The public API. After an addition, run `python tests/python/public_api.py`."
DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("python.md", "ops.md"))
SPANS = "\n".join(re.findall(r"`([^`\n]+)`", REFERENCE))
MODULES = [
    f"thinly{package}"
    for package in (
        "",
        ".ops",
        ".extend",
        ".checkpoint",
        ".language",
        ".hf",
        ".parallel",
        ".bench",
        ".demo",
    )
    if f"thinly{package}" in SPANS
]
SPECIAL = {"__call__", "__matmul__", "__rmatmul__"}
OF_EVERY_MODULE = {"forward", "extra_repr"}


class Text(str):
    __repr__ = str.__str__


def is_ours(thing):
    return thing.__module__.split(".")[0] == "thinly"


def is_shown(pattern):
    return re.search(pattern, SPANS, re.MULTILINE) is not None


def public_names(module):
    """All that `thinly` and the stand-ins export, which the manual must therefore show."""
    if module.__name__ == "thinly" or module.__name__.startswith("thinly.compat"):
        return sorted(module.__all__)
    return sorted(
        key
        for key in module.__all__
        if is_shown(rf"^({module.__name__}\.)?{key}" + (r"\b" if key[0].isupper() else r"\("))
    )


def text_of(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else repr(value)


def signature_of(function, bound=False):
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Text(text_of(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[bound:]))


def is_shown_member(owner, key):
    return owner.startswith("thinly.compat.sparta") or is_shown(rf"\b{key}\b")


def class_lines(name, cls):
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        members |= vars(base)
    foreign = next(base for base in cls.__mro__ if not is_ours(base))
    yield f"class {name}" + ("" if foreign is object else f"({foreign.__name__})")
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    constructor = members.get("__new__") or members.get("__init__")
    if constructor and (is_shown(rf"\b{cls.__name__}\(") or name.startswith("thinly.compat")):
        yield name + signature_of(constructor, bound=True)
    fields = (
        {each.name for each in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    )
    for key in sorted({*members, *fields}):
        is_public = key[0] != "_" and key not in OF_EVERY_MODULE
        if key not in SPECIAL and not (is_public and is_shown_member(name, key)):
            continue
        member = members.get(key)
        if key in fields:
            yield f"{name}.{key}: {'frozen ' * cls.__dataclass_params__.frozen}field"
        elif isinstance(member, classmethod | staticmethod):
            yield f"{name}.{key}{signature_of(getattr(cls, key))}: {type(member).__name__}"
        elif inspect.isfunction(member):
            yield f"{name}.{key}{signature_of(member, bound=True)}"
        else:
            is_property = isinstance(member, property | functools.cached_property)
            yield f"{name}.{key}: {'property' if is_property else 'attribute'}"


def module_lines(module, seen):
    for key in public_names(module):
        name, thing = f"{module.__name__}.{key}", getattr(module, key)
        if inspect.ismodule(thing):
            yield f"module {name}"
        elif not callable(thing):
            yield f"{name} = {text_of(thing)}"
        elif seen.setdefault(thing, name) != name:
            yield f"{name} is {seen[thing]}"
        elif inspect.isclass(thing):
            yield from class_lines(name, thing)
        else:
            yield name + signature_of(thing)


def choices_in(annotation):
    if isinstance(annotation, enum.EnumMeta):
        return [member.value for member in annotation]
    return [choice for part in typing.get_args(annotation) for choice in choices_in(part)]


def command_lines(name, command):
    annotations = typing.get_type_hints(inspect.unwrap(command.callback))
    yield f"$ thinly {name}"
    for each in command.params:
        line = f"$ thinly {name} "
        if each.param_type_name == "argument":
            line += each.name.upper() + "..." * (each.nargs == -1)
        else:
            line += "/".join(each.opts + each.secondary_opts) + " VALUE" * (not each.is_flag)
        if choices := choices_in(annotations[each.name]):
            line += f" ({'|'.join(choices)})"
        if each.required:
            line += ": required"
        elif each.default not in (None, False):
            line += f" = {getattr(each.default, 'value', each.default)}"
        yield line


def listing():
    stand_ins = [each.name for each in pkgutil.walk_packages(compat.__path__, "thinly.compat.")]
    lines, seen = [HEADING], {}
    for name in MODULES + sorted(name for name in stand_ins if "._" not in name):
        lines += ["", *module_lines(importlib.import_module(name), seen)]
    for name, command in sorted(typer.main.get_command(cli.app).commands.items()):
        lines += ["", *command_lines(name, command)]
    return lines


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n", encoding="utf-8")
