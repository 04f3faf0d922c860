"""Every op that has a converter. Any other standard op is expanded by its definition, if it has one."""

from bridge.frontend.onnx.converters import (  # noqa: F401
    attention,
    blocked,
    corrections,
    fused,
    grouped_attention,
    indexing,
    integer,
    quantized,
    recurrent,
    reductions,
    resize,
    rotary,
    shapes,
    windows,
)
from bridge.frontend.onnx.converters.registry import CONVERTERS, MICROSOFT

__all__ = ["CONVERTERS", "FROM_TVM"]

_AGREE_WITH_ONNX = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Ceil Cos Cosh DepthToSpace Elu Equal Erf Exp Floor Gelu GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Hardmax InstanceNormalization IsInf
    IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Mish Mul Neg Not Or PRelu Reciprocal Relu Round
    Selu Sigmoid Sin Sinh Softplus Softsign SpaceToDepth Sqrt Sub Tan Tanh Transpose Trilu Where Xor
"""
FROM_TVM = {*_AGREE_WITH_ONNX.split(), *(f"{MICROSOFT}.{op}" for op in ("BiasGelu", "FastGelu"))}
"""TVM's converters that we use as they are. The tests check each against ONNX's own cases."""
