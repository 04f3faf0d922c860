"""The integer product of two activations."""

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from bridge.relay_ops.qnn.accumulation import exact_matmul
from bridge.relay_ops.qnn.base import QnnOp, Type, broadcast_load, extents, register
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.scalar import centered
from bridge.relay_ops.sizes import Shape, broadcast_shapes
from bridge.relay_ops.traits import Trait


def _result_shape(left: Shape, right: Shape) -> Shape:
    return (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


@register
@dataclass(frozen=True, eq=False)
class BatchMatmul(QnnOp):
    """(..., rows, depth) codes times (..., depth, columns) codes, less their zero points, in int32."""

    name = "qnn.batch_matmul"
    traits = Trait.MATMUL
    lhs_zero_point: int
    rhs_zero_point: int

    def result_type(self, lhs: Type, rhs: Type) -> Type:
        self.require(min(len(lhs.shape), len(rhs.shape)) >= 2, "operands of rank 2 or more")
        self.require(lhs.shape[-1] == rhs.shape[-2], "operands of one depth")
        self.require(lhs.dtype in BYTE_DTYPES and rhs.dtype in BYTE_DTYPES, "8-bit codes")
        return Type(_result_shape(lhs.shape, rhs.shape), "int32")

    def reference(self, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        return exact_matmul(
            lhs.astype("int32") - self.lhs_zero_point, rhs.astype("int32") - self.rhs_zero_point
        )

    def constants(self) -> list[np.ndarray]:
        return [np.array([self.lhs_zero_point, self.rhs_zero_point], "int32")]

    def lower(self, lhs: te.Tensor, rhs: te.Tensor, zeros: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, lhs.shape[-1]), "k")

        def accumulator(*index: tirx.Expr) -> tirx.Expr:
            *batch, i, j = index
            left, right = broadcast_load(lhs, (*batch, i, k)), broadcast_load(rhs, (*batch, k, j))
            return te.sum(centered(left, zeros[0]) * centered(right, zeros[1]), k)

        return te.compute(_result_shape(extents(lhs), extents(rhs)), accumulator, "batch_matmul")
