"""The `qnn.*` ops. Importing this package registers them with Relax."""

from bridge.relay_ops.qnn.bag import EmbeddingBag
from bridge.relay_ops.qnn.base import OPS, QnnOp, Type, constant, register
from bridge.relay_ops.qnn.batch_matmul import BatchMatmul
from bridge.relay_ops.qnn.binary import Add, Mul
from bridge.relay_ops.qnn.blocks import BlockDense, BlockDequantize, dequantize_op
from bridge.relay_ops.qnn.conv import Conv, Conv2d, Conv3d
from bridge.relay_ops.qnn.dense import Dense
from bridge.relay_ops.qnn.dynamic import (
    ChooseParams,
    DynamicDequantize,
    DynamicQuantize,
    scale_and_zero_point,
)
from bridge.relay_ops.qnn.half import Narrow, Widen
from bridge.relay_ops.qnn.lookup import Lookup, all_codes
from bridge.relay_ops.qnn.pointwise import PointwiseOp
from bridge.relay_ops.qnn.quantize import Dequantize, Quantize
from bridge.relay_ops.qnn.recurrence import Recurrence
from bridge.relay_ops.qnn.requantize import Requantize
from bridge.relay_ops.qnn.updates import Append, Put, PutInPlace

__all__ = [
    "OPS",
    "Add",
    "Append",
    "BatchMatmul",
    "BlockDense",
    "BlockDequantize",
    "ChooseParams",
    "Conv",
    "Conv2d",
    "Conv3d",
    "Dense",
    "Dequantize",
    "DynamicDequantize",
    "DynamicQuantize",
    "EmbeddingBag",
    "Lookup",
    "Mul",
    "Narrow",
    "PointwiseOp",
    "Put",
    "PutInPlace",
    "QnnOp",
    "Quantize",
    "Recurrence",
    "Requantize",
    "Type",
    "Widen",
    "all_codes",
    "constant",
    "dequantize_op",
    "register",
    "scale_and_zero_point",
]
