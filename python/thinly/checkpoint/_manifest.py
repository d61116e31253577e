"""The JSON that says what a checkpoint's tensors mean."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from thinly._migrations import layers_of_version_1
from thinly._printing import printable
from thinly._text import MOST_JSON_BYTES, read_settings
from thinly.checkpoint._names import SHARD, STAGING
from thinly.checkpoint._slots import joined
from thinly.convert import FORMAT_VERSION, UNMASKED
from thinly.recipe import Recipe
from thinly.weights import MOST_EXTENT

METADATA_KEY = "thinly"

Parsed = TypeVar("Parsed")
Precision = Literal["float16", "bfloat16", "float32", "float64"]


class LayerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of thinly's layers."""

    type: Literal[
        "SemiSparseLinear",
        "SemiSparseActivationLinear",
        "SparseLinear",
        "QuantizedSparseLinear",
        "SparseInputLinear",
        "SparseOutputLinear",
        "SemiSparseExperts",
        "SparseExperts",
        "QuantizedSparseExperts",
    ]
    in_features: int
    out_features: int
    format: Literal["unstructured", "2:4", "block"]
    recipe: Recipe | None = None
    transposed: bool = False
    fuse: bool = False
    dtype: Precision | None = None
    # How many experts' rows `out_features` counts.
    experts: int = 0

    def __post_init__(self) -> None:
        rows, cols = self.out_features, self.in_features
        if not (0 <= rows <= MOST_EXTENT and 0 <= cols <= MOST_EXTENT):
            raise ValueError(f"it is {rows} x {cols}; each side must be 0 to {MOST_EXTENT}")
        trains, quantized = self.type.startswith("Semi"), self.type.startswith("Quantized")
        if self.type.endswith("Experts") != (self.experts != 0):
            raise ValueError("experts, and no other layers, have a count of experts")
        if self.experts and not (0 < self.experts <= rows and rows % self.experts == 0):
            raise ValueError(f"its {rows} rows are not those of {self.experts} experts")
        if (trains or quantized or self.experts) and self.format != "2:4":
            raise ValueError(f"a {self.type} cannot be {self.format}")
        if trains != (self.recipe is not None) or ((self.fuse or self.transposed) and not trains):
            raise ValueError("semi-sparse layers, and no others, have a recipe")
        if quantized != (self.dtype is not None):
            raise ValueError("quantised layers, and no others, have a dtype")

    @property
    def is_packed(self) -> bool:
        """Whether it has `values` in place of a dense weight."""
        return self.type.removeprefix("Quantized") in ("SparseLinear", "SparseExperts")

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """That of a dense weight, as it is stored."""
        sides = self.out_features // max(self.experts, 1), self.in_features
        return (self.experts,) * bool(self.experts) + (sides[::-1] if self.transposed else sides)

    def weight_key(self, name: str) -> str:
        """Where a dense model has the weight of the layer of this name."""
        return name if self.experts else joined(name, "weight")

    def unmasked_key(self, name: str) -> str:
        """Where the weight lies if that place holds a masked or an empty one."""
        return f"{name}_{UNMASKED}" if self.experts else joined(name, UNMASKED)

    @classmethod
    def parse(cls, who: str, data: Any) -> "LayerRecord":
        record = parsed(who, data, cls)
        # A default in place of a damaged member would change what the layer computes.
        for member in dataclasses.fields(Recipe) if record.recipe else ():
            if member.name not in data["recipe"]:
                raise ValueError(f"{who}: its recipe lacks {member.name!r}")
        return record


class _Versioned(msgspec.Struct, omit_defaults=True):
    """A later version may have changed everything but this."""

    version: Annotated[int, msgspec.Meta(ge=1)]


class Manifest(_Versioned):
    """All that a checkpoint holds beside its tensors. docs/file-format.md explains the members."""

    layers: dict[str, LayerRecord] = {}
    tied: dict[str, str] = {}
    unsaved: dict[str, Precision] = {}
    extra_state: dict[str, Any] = {}
    shards: list[str] = []
    transformers: str = ""
    # Of version 1 only
    transient: list[str] = []
    staging: str = ""

    def __post_init__(self) -> None:
        # No name may lead out of the folder.
        staging = [(self.staging, STAGING)] if self.staging else []
        for name, form in [*staging, *((shard, SHARD) for shard in self.shards)]:
            if not form.fullmatch(name):
                raise ValueError(f"{name!r} is not a name that thinly gives a file")

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def to_json(self) -> str:
        text = json.dumps(self.to_dict(), indent=2 if self.shards else None) + "\n"
        if len(text) > MOST_JSON_BYTES:
            raise ValueError(
                f"the manifest would have {len(text):,} bytes, but may have {MOST_JSON_BYTES:,}; "
                "return large extra state as a tensor"
            )
        return text

    @classmethod
    def parse(cls, who: str, data: Any) -> "Manifest":
        where = f"{who}: the manifest"
        version = parsed(where, data, _Versioned).version
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{who}: it has format version {version}, but this thinly reads up to "
                f"{FORMAT_VERSION}; upgrade thinly"
            )
        # One by one, so that an error names its layer.
        layers = parsed(f"{where}'s layers", data.get("layers", {}), dict[str, dict[str, Any]])
        manifest = parsed(where, data | {"layers": {}}, cls)
        for name, record in (layers_of_version_1(layers) if version == 1 else layers).items():
            manifest.layers[name] = LayerRecord.parse(f"{who}: layer {name!r}", record)
        return manifest


def decoded(who: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{who} is truncated or damaged: {error}") from None


def parsed(who: str, data: Any, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(f"{who}: {printable(error)}") from None


def object_in(who: str, file: Path) -> dict[str, Any]:
    where = f"{who}: {file.name}"
    return parsed(where, decoded(where, read_settings(file)), dict[str, Any])
