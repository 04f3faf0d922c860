"""The integer product of a Linear layer."""

from dataclasses import dataclass

import numpy as np
from tvm import te

from bridge.relay_ops.qnn.accumulation import exact_matmul
from bridge.relay_ops.qnn.base import QnnOp, Type, broadcast_load, register
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.scalar import centered
from bridge.relay_ops.traits import Trait


@register
@dataclass(frozen=True, eq=False)
class Dense(QnnOp):
    """(rows, depth) codes times the transpose of (units, depth) codes, less their zero points, in int32."""

    name = "qnn.dense"
    traits = Trait.MATMUL
    input_zero_point: int
    kernel_zero_point: np.ndarray
    """int32, broadcast against the weights: a scalar, (units, 1) or (1, depth)."""

    def result_type(self, data: Type, weight: Type) -> Type:
        self.require(len(data.shape) == len(weight.shape) == 2, "matrices; reshape other ranks around it")
        self.require(data.shape[1] == weight.shape[1], "data and weights of one depth")
        self.require(data.dtype in (*BYTE_DTYPES, "int16") and weight.dtype in BYTE_DTYPES, "integer codes")
        return Type((data.shape[0], weight.shape[0]), "int32")

    def centered_weights(self, weight: np.ndarray) -> np.ndarray:
        return weight.astype("int16") - self.kernel_zero_point.astype("int16")

    def reference(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return exact_matmul(data.astype("int32") - self.input_zero_point, self.centered_weights(weight).T)

    def constants(self) -> list[np.ndarray]:
        return [np.array(self.input_zero_point, "int32"), self.kernel_zero_point.astype("int32")]

    def lower(self, data: te.Tensor, weight: te.Tensor, zero: te.Tensor, kernel_zero: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, data.shape[1]), "k")
        return te.compute(
            (data.shape[0], weight.shape[0]),
            lambda i, j: te.sum(
                centered(data[i, k], zero()) * centered(weight[j, k], broadcast_load(kernel_zero, (j, k))), k
            ),
            "dense",
        )
