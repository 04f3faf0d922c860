"""What a converter sees of one ONNX node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from tvm import relax

from bridge.frontend.onnx.open_values import OpenValue
from bridge.relay_ops import qnn
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.sizes import Extent, Shape, is_open

Value = Any
"""A Relax variable, a NumPy array for what is known at import, an `OpenValue`, or None for an input left out."""


class Attributes(dict[str, Any]):
    """Tracks which attributes a converter read, so that the importer can refuse one that was ignored."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.unread = set(values)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def text(self, name: str, default: str) -> str:
        return self[name].decode() if name in self else default


class GraphImporter(Protocol):
    """What converters need from the importer."""

    def emit(self, value: Value) -> relax.Expr:
        """Bind a call to a variable, or make a constant of an array."""

    def known(self, value: Value) -> np.ndarray | None:
        """The elements of a constant or of a dequantized constant; otherwise None."""

    def require(self, condition: Condition) -> None:
        """Have every call checked for this."""

    def convert(self, ctx: NodeContext) -> list[Value]:
        """Convert a node with our converter, or with TVM's if we have none."""

    def convert_by_tvm(self, ctx: NodeContext) -> Value:
        """Convert a node with TVM's converter."""


@dataclass(frozen=True)
class NodeContext:
    """The node that is being converted. `ctx[i]` is its input `i`, or None if that is left out."""

    importer: GraphImporter
    op_type: str
    """Prefixed with its domain, as in "com.microsoft.Gelu", unless it is a standard op."""
    inputs: Sequence[Value]
    attrs: Attributes
    opset: int
    outputs: Sequence[str]

    def __getitem__(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else None

    def tensor(self, index: int) -> relax.Expr:
        return self.emit(self[index])

    def emit(self, value: Value) -> relax.Expr:
        return self.importer.emit(value)

    def shape(self, index: int) -> Shape:
        return type_of(self[index]).shape

    def dtype(self, index: int) -> str:
        return type_of(self[index]).dtype

    def known(self, index: int) -> np.ndarray | None:
        """An input's value, if it is known at import. Quantizers wrap even options in DequantizeLinear."""
        return self.importer.known(self[index])

    def constant(self, index: int, what: str) -> np.ndarray:
        if isinstance(self[index], OpenValue):
            next(filter(is_open, self[index].extents.flat)).refuse()
        value = self.known(index)
        if value is None:
            raise UnsupportedModelError(f"an input's values decide its {what}, which must be constant")
        return value

    def extents(self, index: int) -> list[Extent]:
        """An input that holds sizes or positions, which may be open."""
        if isinstance(value := self[index], OpenValue) and value.denominator == 1:
            return list(value.extents.flat)
        numbers = self.constant(index, "shape")
        require((numbers == np.floor(numbers)).all(), "a size must be a whole number")
        return list(map(int, numbers.flat))

    def scalar(self, number: float, like: int = 0) -> relax.Expr:
        return self.emit(np.array(number, self.dtype(like)))

    def as_op(self, op_type: str, *inputs: Value, opset: int | None = None) -> Value:
        """Convert `op_type` on these inputs, with this node's attributes, and return its first output."""
        ctx = replace(self, op_type=op_type, inputs=inputs, opset=opset or self.opset)
        return self.importer.convert(ctx)[0]

    def by_tvm(self, *inputs: Value, **attrs: Any) -> Value:
        """Convert this node with TVM's converter, optionally with other inputs and attributes."""
        self.attrs.update(attrs)
        return self.importer.convert_by_tvm(replace(self, inputs=inputs or self.inputs))


def type_of(value: Value) -> qnn.Type:
    return (
        qnn.Type(value.shape, str(value.dtype))
        if isinstance(value, np.ndarray | OpenValue)
        else qnn.Type.of(value)
    )


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedModelError(otherwise)
