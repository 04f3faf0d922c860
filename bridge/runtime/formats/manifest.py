"""What an artifact says about its library. docs/formats.md describes each field."""

import dataclasses
import itertools
import json
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import ArtifactError
from bridge.runtime.formats.structure import assembler
from bridge.targets.launch import Launch

FORMAT = "tvm-qnn-bridge"
FORMAT_VERSION = 2
"""The one that is written. Every earlier one is read too."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    """For an open axis, it has the size of the example."""
    dtype: str
    axes: tuple[str, ...] = ()
    """If any axis is open: for each that is, its name or its formula, and "" for the others."""

    @property
    def extents(self) -> list[int | str]:
        """The shape, with the open axes by name."""
        return [name or size for size, name in itertools.zip_longest(self.shape, self.axes)]

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{self.extents}"


@dataclass(frozen=True)
class TargetBuild:
    """The model as it was compiled for one target."""

    target: str
    cpu_features: tuple[str, ...]
    launches: tuple[Launch, ...]
    architecture: str = ""
    """If a manifest leaves it out, `builds` gives it the manifest's own."""


@dataclass(frozen=True)
class Manifest:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    structure: Any
    """How the flat outputs nest, in the notation of `bridge.runtime.formats.structure`."""
    target: str
    architecture: str
    cpu_features: tuple[str, ...]
    cuda_arch: int
    """90 for sm_90, the oldest if there are several. 0 if the model runs on the CPU."""
    tvm_version: str
    launches: tuple[Launch, ...]
    arguments: Any = None
    """How the source took the flat inputs, in the notation of `bridge.runtime.signature`, if in another way."""
    format_version: int = 1
    alternatives: tuple[TargetBuild, ...] = ()
    """The artifact's other targets, the best first. Those of one architecture are together."""
    conditions: tuple[str, ...] = ()
    """What the sizes of the open axes must meet, for people to read."""
    phases: int = 0
    """How many functions a model with state has. It is 0 for one with none."""
    state: tuple[TensorSpec, ...] = ()
    """What its later calls leave for the next, for people to read."""
    cuda_code: str = ""
    """It is "machine" or "source", if the library drives a card by itself."""

    @property
    def has_open_axes(self) -> bool:
        return any(spec.axes for spec in self.inputs)

    @property
    def builds(self) -> tuple[TargetBuild, ...]:
        own = TargetBuild(self.target, self.cpu_features, self.launches, self.architecture)
        others = (
            dataclasses.replace(each, architecture=each.architecture or self.architecture)
            for each in self.alternatives
        )
        return own, *others

    @property
    def architectures(self) -> list[str]:
        return list(dict.fromkeys(each.architecture for each in self.builds))

    def only(self, architecture: str) -> "Manifest":
        """With just the builds of one of the `architectures`, numbered as in their library."""
        leader, *others = (each for each in self.builds if each.architecture == architecture)
        return dataclasses.replace(self, alternatives=tuple(others), **vars(leader))

    def led_by(self, number: int) -> "Manifest":
        """With one of the `builds` as its own target."""
        others = list(self.builds)
        leader = others.pop(number)
        return dataclasses.replace(self, alternatives=tuple(others), **vars(leader))

    def to_json(self) -> bytes:
        fields = {"format": FORMAT, "format_version": self.format_version, **dataclasses.asdict(self)}
        return json.dumps(fields, indent=1).encode()


def read_fields(text: bytes) -> dict[str, Any]:
    """A manifest's JSON, if it is of the format and version that we read."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise ArtifactError("its manifest is not valid JSON, so the file is damaged") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ArtifactError(f"its manifest was not written by {FORMAT}")
    version = fields.get("format_version")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ArtifactError(
            f"it has format version {version!r}, and this release reads 1 to {FORMAT_VERSION}. "
            f"Upgrade {FORMAT}, or compile the model again"
        )
    return fields


def parse_manifest(fields: dict[str, Any]) -> Manifest:
    manifest: Manifest = _decode(Manifest, fields, "manifest")
    for spec in (*manifest.inputs, *manifest.outputs):
        if spec.dtype not in DTYPES:
            raise ArtifactError(f"its manifest gives {spec.name!r} the unknown type {spec.dtype!r}")
        if len(spec.axes) not in (0, len(spec.shape)):
            raise ArtifactError(f"its manifest names the wrong number of axes of {spec.name!r}")
    if len({spec.name for spec in manifest.inputs}) < len(manifest.inputs):
        raise ArtifactError("its manifest gives two inputs the same name")
    try:
        assembler(manifest.structure, len(manifest.outputs))
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"its manifest has a malformed output structure ({error})") from None
    try:
        if manifest.arguments is not None:
            found = sorted(inputs_in({"object": manifest.arguments}))
            if found != list(range(len(manifest.inputs))):
                raise ValueError(f"they hold the inputs {found}")
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"its manifest has malformed arguments ({error})") from None
    return manifest


def inputs_in(entry: Any) -> Iterator[int]:
    """The flat inputs in an entry of `arguments`. Raises ValueError if it is malformed."""
    if type(entry) is int:
        yield entry
        return
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError(f"unexpected {entry!r:.60}")
    [(kind, content)] = entry.items()
    if kind == "overwritten":
        yield from inputs_in(content)
    elif (kind, type(content)) in (("list", list), ("dict", dict), ("object", dict)):
        for value in content if kind == "list" else content.values():
            yield from inputs_in(value)
    elif kind not in ("constant", "state") or type(content) is not str:
        raise ValueError(f"unexpected {entry!r:.60}")


def _decode(kind: Any, value: Any, where: str) -> Any:
    """JSON as the annotated type. Unknown fields are left out, so that later releases may add some."""
    if kind is Any:
        return value
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        for field in dataclasses.fields(kind):
            if field.name not in value and field.default is dataclasses.MISSING:
                raise ArtifactError(f"{where}.{field.name} is missing")
        hints = typing.get_type_hints(kind)
        return kind(
            **{key: _decode(hints[key], value[key], f"{where}.{key}") for key in hints if key in value}
        )
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_decode(typing.get_args(kind)[0], item, f"{where}[]") for item in value)
    if type(value) is not kind or (kind is int and value < 0):
        raise ArtifactError(f"{where} cannot be {value!r:.60}")
    return value
