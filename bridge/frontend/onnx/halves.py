"""A model in float16 or bfloat16 is computed in float32, and rounded only where it casts or returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relax

from bridge.frontend.onnx.context import GraphImporter, Value, type_of
from bridge.frontend.onnx.inputs import dtype_name
from bridge.relay_ops.dtypes import HALF_DTYPES, is_float


class Halves:
    """Each tensor keeps its ONNX type, as a cast of the float32 that converters read. Unread casts drop out."""

    def __init__(self, importer: GraphImporter) -> None:
        self._emit = importer.emit
        self.wide: dict[relax.Var, relax.Expr] = {}
        """The float32 value of each 16-bit variable."""

    def operands(self, op_type: str, inputs: Sequence[Value]) -> list[Value]:
        if op_type == "CastLike":  # It reads only the type of its second input.
            return [self.widened(inputs[0]), *inputs[1:]]
        return list(map(self.widened, inputs))

    def results(
        self, op_type: str, attrs: Mapping[str, Any], inputs: Sequence[Value], results: list[Value]
    ) -> list[Value]:
        """Float results have the type of the first float input, unless the node states one."""
        deciding = {"Cast": [], "CastLike": [], "OneHot": inputs[2:]}.get(op_type, inputs)
        floats = (dtype for dtype in map(_dtype, deciding) if is_float(dtype))
        dtype = dtype_name(attrs["output_dtype"]) if attrs.get("output_dtype") else next(floats, "")
        if dtype not in HALF_DTYPES:
            return results
        return [self.narrowed(value, dtype) if _dtype(value) == "float32" else value for value in results]

    def widened(self, value: Value) -> Value:
        if _dtype(value) not in HALF_DTYPES:
            return value
        if isinstance(value, np.ndarray):
            return value.astype("float32")
        if value not in self.wide:
            self.wide[value] = self._emit(relax.op.astype(value, "float32"))
        return self.wide[value]

    def narrowed(self, value: Value, dtype: str) -> Value:
        if isinstance(value, np.ndarray):
            with np.errstate(over="ignore"):
                return value.astype(dtype)
        wide = self._emit(value)
        narrow = self._emit(relax.op.astype(wide, dtype))
        self.wide[narrow] = wide
        return narrow


def half_among(inputs: Sequence[Value]) -> str:
    """The type of the first float, if that has 16 bits."""
    dtype = next((dtype for dtype in map(_dtype, inputs) if is_float(dtype)), "")
    return dtype if dtype in HALF_DTYPES else ""


def _dtype(value: Value) -> str:
    return "" if value is None else type_of(value).dtype
