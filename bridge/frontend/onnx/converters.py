"""Every op that has a converter. Any other standard op is expanded by its definition, if it has one."""

from bridge.frontend.onnx import corrections, fused, indexing, integer, quantized, recurrent, resize, windows  # noqa: F401
from bridge.frontend.onnx.site import CONVERTERS, MICROSOFT

__all__ = ["CONVERTERS", "FROM_TVM"]

_AGREE_WITH_ONNX = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Ceil Concat Cos Cosh CumSum DepthToSpace Div Elu Equal Erf Exp Flatten Floor
    Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample
    HardSigmoid HardSwish Hardmax InstanceNormalization IsInf IsNaN LRN LeakyRelu Less LessOrEqual Log
    LogSoftmax MatMul Mish Mod Mul Neg Not Or PRelu Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare Relu Round
    Selu Sigmoid Sign Sin Sinh Softplus Softsign SpaceToDepth Split Sqrt
    Squeeze Sub Tan Tanh ThresholdedRelu TopK Transpose Trilu Unsqueeze Where Xor
"""
FROM_TVM = {*_AGREE_WITH_ONNX.split(), *(f"{MICROSOFT}.{op}" for op in ("BiasGelu", "FastGelu"))}
"""TVM's converters that we use as they are. The tests hold each to ONNX's own cases."""
