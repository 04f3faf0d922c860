"""Any function of one 8-bit tensor, as a table."""

from dataclasses import dataclass

import numpy as np
from tvm import te

from bridge.relay_ops.qnn.base import PointwiseOp, Type, register
from bridge.relay_ops.quantization import BYTE_DTYPES


def all_codes(dtype: str) -> np.ndarray:
    """Every code in table order, which is the order of their bit patterns."""
    return np.arange(256, dtype="uint8").view(dtype)


@register
@dataclass(frozen=True, eq=False)
class Lookup(PointwiseOp):
    """Each code's entry in a table of 256 codes or floats. A negative code counts from the end."""

    name = "qnn.lookup"
    table: np.ndarray

    def result_type(self, data: Type) -> Type:
        self.require(data.dtype in BYTE_DTYPES and self.table.shape == (256,), "8-bit codes and 256 entries")
        self.require(self.table.dtype.name in (*BYTE_DTYPES, "float32"), "a table of 8-bit codes or float32")
        return Type(data.shape, self.table.dtype.name)

    def reference(self, data: np.ndarray) -> np.ndarray:
        return np.asarray(self.table[data])

    def constants(self, rank: int) -> list[np.ndarray]:
        return [self.table]

    def lower(self, *tensors: te.Tensor) -> te.Tensor:
        data, table = tensors
        return te.compute(data.shape, lambda *index: table[data(*index).astype("int32") & 255], "lookup")
