"""Tuning records: one JSON object a line. docs/tuning.md describes the fields."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bridge.relay_ops.errors import ArtifactError

FORMAT = "tvm-qnn-bridge-tuning"
FORMAT_VERSION = 2
MAX_BYTES = 256 << 20
_MAX_LINE = 1 << 16
_START = json.dumps({"format": FORMAT})[:-1].encode()

CHOSEN, PASSED_OVER, FAILED = "chosen", "passed over", "failed"


@dataclass(frozen=True)
class Record:
    target: str
    op: str
    shape: dict[str, Any]
    tiling: dict[str, Any] | None
    """None stands for whatever the default rules give."""
    outcome: str
    threads: int = 0
    ratio: float | None = None
    """Its time over the default's."""
    note: str = ""
    format_version: int = FORMAT_VERSION
    """In version 1, `shape` is the kernel's own view of the product, and `tiling` names no variant."""

    @property
    def key(self) -> str:
        return key(self.op, self.shape, self.format_version)

    def to_line(self) -> bytes:
        fields = {"format": FORMAT, "format_version": self.format_version, **dataclasses.asdict(self)}
        return json.dumps(fields).encode() + b"\n"


def key(op: str, shape: dict[str, Any], format_version: int = FORMAT_VERSION) -> str:
    return json.dumps([format_version, op, shape], sort_keys=True)


def standing(records: Iterable[Record]) -> dict[str, Record]:
    """By key, the choice that is in force: the last."""
    return {record.key: record for record in records if record.outcome == CHOSEN}


def parse_line(line: bytes) -> Record:
    """Unknown fields are left out, so that later releases may add some."""
    try:
        fields = json.loads(line) if len(line) <= _MAX_LINE else None
    except (ValueError, RecursionError):
        raise ArtifactError("is not valid JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ArtifactError("is not a tuning record of tvm-qnn-bridge")
    version = fields.get("format_version")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ArtifactError(
            f"has format version {version!r:.20}, and this release reads up to version {FORMAT_VERSION}"
        )
    for field in dataclasses.fields(Record):
        value = fields.setdefault(field.name, field.default)
        if value is dataclasses.MISSING:
            raise ArtifactError(f"has no {field.name}")
        if not _is_valid(field.name, value):
            raise ArtifactError(f"cannot have {value!r:.40} as its {field.name}")
    return Record(**{field.name: fields[field.name] for field in dataclasses.fields(Record)})


def _is_valid(name: str, value: Any) -> bool:
    match name:
        case "shape":
            return isinstance(value, dict) and _is_shallow(value)
        case "tiling":
            return value is None or (isinstance(value, dict) and _is_shallow(value))
        case "outcome":
            return value in (CHOSEN, PASSED_OVER, FAILED)
        case "threads" | "format_version":
            return type(value) is int and value >= 0
        case "ratio":
            return value is None or (type(value) in (int, float) and 0 < value < 1e9)
    return isinstance(value, str)


def _is_shallow(value: Any, levels: int = 8) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)


def parse(data: bytes, name: str) -> list[Record]:
    """The sound records, with a warning for the rest. A file of anything else is an error."""
    records, faults, lines = [], [], data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    if torn_length(lines[-1]):
        warnings.warn(
            f"the last line of {name} is cut short, as when tuning is killed; it is ignored", stacklevel=2
        )
        lines.pop()
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                records.append(parse_line(line))
            except ArtifactError as error:
                faults.append(f"line {number} {error}")
    if faults and not records:
        raise ArtifactError(
            f"Cannot read tuning records from {name}: {faults[0]}. `tvmc tune` of this release writes them; "
            "the logs of AutoTVM, AutoScheduler and MetaSchedule do not apply."
        )
    if faults:
        more = f" (and so are {len(faults) - 1} more)" if len(faults) > 1 else ""
        warnings.warn(f"in {name}, {faults[0]}; it is ignored{more}", stacklevel=2)
    return records


def torn_length(data: bytes) -> int:
    """How many bytes at the end are a record whose writing did not finish."""
    tail = data.rpartition(b"\n")[2]
    if not (tail.startswith(_START) or _START.startswith(tail)):
        return 0
    try:
        json.loads(tail)
    except (ValueError, RecursionError):
        return len(tail)
    return 0


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArtifactError(f"Cannot read tuning records from {path}: {error.strerror or error}.") from None
    if len(data) > MAX_BYTES:
        raise ArtifactError(f"Cannot read tuning records from {path}: the limit is {MAX_BYTES:,} bytes.")
    return data


def read(path: str | os.PathLike[str]) -> list[Record]:
    return parse(read_bytes(path), str(path))
