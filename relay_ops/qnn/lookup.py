"""Any function of one 8-bit tensor, as a table."""

from dataclasses import dataclass

import numpy as np

from bridge.relay_ops.formula import Step, lookup
from bridge.relay_ops.qnn.base import Type, register
from bridge.relay_ops.qnn.pointwise import PointwiseOp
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

    def formula(self, codes: Step) -> Step:
        return lookup(self.table, codes)

    def check(self, data: Type) -> None:
        self.require(data.dtype in BYTE_DTYPES and self.table.shape == (256,), "8-bit codes and 256 entries")
        self.require(self.table.dtype.name in (*BYTE_DTYPES, "float32"), "a table of 8-bit codes or float32")

    @property
    def uniform(self) -> bool:
        return True
