"""The operator form, one op at a time, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

from tests.onnx_source.graphs import (
    MICROSOFT,
    Fed,
    assert_agrees,
    float_products,
    model_of,
    node,
    one_op,
    ops_of,
    theirs,
)

rng = np.random.default_rng(0)


def codes(*shape, dtype="uint8"):
    return rng.integers(0, 256, shape, "uint8").view(dtype)


def scales(*shape, near=0.02):
    return np.asarray(near * rng.uniform(0.7, 1.3, shape), "float32")


def fed(*shape, dtype="uint8"):
    return Fed(codes(*shape, dtype=dtype)), *stage(0.02, dtype)


def stage(near, dtype="uint8"):
    return scales(near=near), np.array(120 if dtype == "uint8" else -7, dtype)


def real(*shape):
    return rng.standard_normal(shape).astype("float32")


def bias(count):
    return rng.integers(-5000, 5000, count, "int32")


def contrib(op_type, *operands, **attrs):
    return one_op(f"{MICROSOFT}.{op_type}", *operands, **attrs)


ZEROS = np.zeros(6, "int8")
CONV = (codes(6, 2, 3, 3, dtype="int8"), scales(6), ZEROS)
CASES = {
    "conv": one_op(
        "QLinearConv", *fed(2, 4, 9, 8), *CONV, *stage(0.2), bias(6), group=2, auto_pad="SAME_UPPER"
    ),
    "conv of int8": one_op(
        "QLinearConv", *fed(1, 2, 9, 8, dtype="int8"), *CONV, *stage(0.2, "int8"), strides=[2, 1]
    ),
    "conv1d": one_op(
        "QLinearConv", *fed(1, 3, 20), codes(4, 3, 3), scales(1), np.uint8([99]), *stage(0.2), pads=[2, 0]
    ),
    "conv channels last": contrib("QLinearConv", *fed(1, 9, 8, 2), *CONV, *stage(0.2), channels_last=1),
    "matmul by column": one_op(
        "QLinearMatMul", *fed(2, 9, 16), codes(16, 6), scales(6), codes(6), *stage(0.4)
    ),
    "matmul of activations": one_op("QLinearMatMul", *fed(3, 9, 16), *fed(1, 16, 7), *stage(0.2)),
    "gemm": contrib(
        "QGemm",
        *fed(16, 9),
        codes(6, 16, dtype="int8"),
        scales(6),
        ZEROS,
        bias(6),
        *stage(0.1),
        transA=1,
        transB=1,
        alpha=0.5,
    ),
    "gemm to float": contrib("QGemm", *fed(9, 16), codes(16, 6, dtype="int8"), scales(6), ZEROS, bias(6)),
    "add": contrib("QLinearAdd", *fed(3, 40), *fed(40), *stage(0.04)),
    "mul": contrib("QLinearMul", *fed(3, 40, dtype="int8"), *fed(3, 1, dtype="int8"), *stage(0.05, "int8")),
    "concat": contrib("QLinearConcat", *stage(0.025), *fed(3, 20), *fed(3, 30), axis=-1),
    "sigmoid": contrib("QLinearSigmoid", *fed(200), np.float32(1 / 256), None),
    "leaky relu": contrib("QLinearLeakyRelu", *fed(200), *stage(0.02), alpha=0.2),
    "softmax": contrib("QLinearSoftmax", *fed(9, 4, 3), np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    "average pool": contrib(
        "QLinearAveragePool", *fed(1, 3, 9, 9), *stage(0.01), kernel_shape=[3, 3], pads=[1] * 4
    ),
    "global pool": contrib("QLinearGlobalAveragePool", *fed(2, 3, 3, 30), *stage(0.01), channels_last=1),
    "where": contrib("QLinearWhere", Fed(codes(5, 30) > 127), *fed(5, 30), *fed(30), *stage(0.025)),
    "max pool of codes": one_op(
        "MaxPool", Fed(codes(1, 2, 7, 7, dtype="int8")), kernel_shape=[2, 2], pads=[1] * 4
    ),
}
CASES["softmax"][0].graph.node[0].attribute.append(node("Any", [], [], opset=13).attribute[0])

EXACT = {
    "matmul by column": one_op("MatMulInteger", Fed(codes(2, 5, 9)), codes(9, 6), Fed(np.uint8(7)), codes(6)),
    "matmul with all fed": one_op(
        "MatMulInteger",
        Fed(codes(2, 5, 9)),
        Fed(codes(9, 6, dtype="int8")),
        Fed(np.uint8(7)),
        Fed(np.int8(-3)),
    ),
    "matmul of a vector": one_op("MatMulInteger", Fed(codes(9)), codes(9, 6), np.uint8(7)),
    "matmul with constant first": one_op(
        "MatMulInteger", codes(5, 9), Fed(codes(9, 6)), np.uint8(7), Fed(np.uint8(9))
    ),
    "conv with padding": one_op(
        "ConvInteger",
        Fed(codes(2, 4, 6, 5)),
        codes(6, 2, 3, 3),
        Fed(np.uint8(99)),
        np.uint8(130),
        pads=[1, 0, 2, 1],
        strides=[2, 1],
        group=2,
    ),
    "conv1d": one_op("ConvInteger", Fed(codes(1, 2, 9)), codes(3, 2, 3), Fed(np.uint8(99))),
    "conv3d": one_op(
        "ConvInteger", Fed(codes(1, 2, 4, 4, 4)), Fed(codes(3, 2, 2, 2, 2)), Fed(np.uint8(9)), pads=[1] * 6
    ),
    "dynamic matmul": contrib(
        "DynamicQuantizeMatMul", Fed(real(2, 5, 9)), codes(9, 6), scales(6), codes(6), real(6)
    ),
    "matmul to float": contrib(
        "MatMulIntegerToFloat",
        Fed(codes(5, 9)),
        codes(9, 6, dtype="int8"),
        Fed(scales()),
        scales(6),
        Fed(np.uint8(3)),
        ZEROS,
        real(6),
    ),
    "attention": contrib(
        "QAttention",
        Fed(codes(2, 5, 8)),
        codes(8, 24, dtype="int8"),
        real(24),
        Fed(scales()),
        scales(24, near=0.003),
        Fed(np.int32([3, 5])),
        Fed(np.uint8(128)),
        np.zeros(24, "int8"),
        num_heads=2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_is_within_one_step(name):
    assert not float_products(assert_agrees(*CASES[name], steps=1))


@pytest.mark.parametrize("name", EXACT)
def test_integer_totals_are_exact(name):
    assert {"qnn.dense", "qnn.batch_matmul", "qnn.conv2d", "qnn.conv3d"} & set(
        ops_of(assert_agrees(*EXACT[name]))
    )


@pytest.mark.parametrize("zero_point", [None, np.int8(-3)])
@pytest.mark.parametrize("data", [np.uint8(255), np.int8(127)])
def test_the_reference_does_not_saturate(data, zero_point):
    weights = np.full((64, 16), 127, "int8")
    [accumulators] = theirs(*one_op("MatMulInteger", Fed(np.full((8, 64), data)), weights, None, zero_point))
    assert (accumulators == 64 * int(data) * (127 - int(zero_point or 0))).all()


def test_quantized_embedding_and_layer_norm():
    tables = [codes(9, 8), codes(4, 8), codes(2, 8), codes(8), codes(8)]
    ids = Fed(np.int32([[3, 0, 8]])), Fed(np.int32([[0, 1, 1]]))
    parameters = [*(scales() for _ in tables), *(codes(1).reshape(()) for _ in tables)]
    assert_agrees(
        *contrib("QEmbedLayerNormalization", *ids, *tables, None, *parameters, outputs=("y", "lengths"))
    )


def test_scales_may_be_inputs():
    feed = {"x": real(4, 3, 5), "scale": scales(3), "zero": codes(3)}
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    assert_agrees(model_of(nodes, feed, outputs=("q", "y")), feed)


def test_four_bit_codes_run_in_the_integer_kernels():
    feed = {"x": real(5, 16)}
    constants = {
        "w": rng.integers(-8, 8, (16, 6)).astype(ml_dtypes.int4),
        "w_scale": scales(6),
        "scale": np.float32(0.2),
        "zero": np.array(7, ml_dtypes.uint4),
    }
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["a"]),
        node("DequantizeLinear", ["w", "w_scale"], ["b"]),
        node("MatMul", ["a", "b"], ["y"]),
    ]
    assert "qnn.dense" in ops_of(assert_agrees(model_of(nodes, feed, constants, opset=21), feed))
