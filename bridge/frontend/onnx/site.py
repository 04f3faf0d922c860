"""What a converter sees of one ONNX node, and the table of our converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError

if TYPE_CHECKING:
    from bridge.frontend.onnx.importer import Importer

Value = Any
"""A Relax variable, a NumPy array for what is known at import, or None for an input left out."""
MICROSOFT = "com.microsoft"


class Attributes(dict[str, Any]):
    """Remembers which attributes a converter looked at, so that none is ignored in silence."""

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


@dataclass(frozen=True)
class Site:
    importer: Importer
    op_type: str
    """With its domain in front, unless that is the standard one."""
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

    def shape(self, index: int) -> tuple[int, ...]:
        return type_of(self[index]).shape

    def dtype(self, index: int) -> str:
        return type_of(self[index]).dtype

    def known(self, index: int) -> np.ndarray | None:
        """An input's value, if it is known at import. Quantizers wrap even options in DequantizeLinear."""
        return self.importer.known(self[index])

    def constant(self, index: int, what: str) -> np.ndarray:
        value = self.known(index)
        if value is None:
            raise UnsupportedModelError(f"an input's values decide its {what}, which must be constant")
        return value

    def scalar(self, number: float, like: int = 0) -> relax.Expr:
        return self.emit(np.array(number, self.dtype(like)))

    def as_op(self, op_type: str, *inputs: Value, opset: int | None = None) -> Value:
        """Another op's result, with this node's attributes."""
        site = replace(self, op_type=op_type, inputs=inputs, opset=opset or self.opset)
        return self.importer.convert(site)[0]

    def by_tvm(self, *inputs: Value, **attrs: Any) -> Value:
        """What TVM's own converter makes of this node, given these inputs and changed attributes."""
        self.attrs.update(attrs)
        return self.importer.convert_by_tvm(replace(self, inputs=inputs or self.inputs))


def type_of(value: Value) -> qnn.Type:
    return qnn.Type(value.shape, str(value.dtype)) if isinstance(value, np.ndarray) else qnn.Type.of(value)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedModelError(otherwise)


Converter = Callable[[Site], Value]
"""Gives one value, or a list with one for each output."""
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
