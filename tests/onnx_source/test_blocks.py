"""Weights in blocks: MatMulNBits, GatherBlockQuantized and blocked DequantizeLinear."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

import bridge
from bridge.relay_ops.ir.graph import Graph
from tests.onnx_source.graphs import (
    MICROSOFT,
    Fed,
    assert_agrees,
    float_products,
    imported,
    model_of,
    node,
    one_op,
    ops_of,
    ours,
    theirs,
)

UNITS = 19


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def real(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


def product_inputs(mod):
    return [each.inputs[0].dtype for each in Graph(mod).nodes if each.op in ("qnn.block_dense", "qnn.dense")]


def nbits(rng, x, bits=4, size=32, zeros=None, groups=None, bias=None, **attrs):
    depth = x.shape[-1]
    blocks = -(-depth // size)
    codes = rng.integers(0, 256, (UNITS, blocks, size * bits // 8), "uint8")
    zero = {
        None: None,
        "packed": rng.integers(0, 256, (UNITS, -(-blocks * bits // 8)), "uint8"),
        "float": rng.uniform(0, 2**bits, (UNITS, blocks)).astype("float32"),
    }[zeros]
    attrs = {"K": depth, "N": UNITS, "bits": bits, "block_size": size} | attrs
    return one_op(
        f"{MICROSOFT}.MatMulNBits", Fed(x), codes, real(rng, UNITS, blocks), zero, groups, bias, **attrs
    )


@pytest.mark.parametrize(
    ("shape", "bits", "size", "zeros", "level", "operand"),
    [
        ((2, 3, 75), 4, 16, "packed", 0, "float32"),
        ((75,), 2, 32, "packed", 1, "float32"),
        ((3, 300), 8, 256, None, 3, "float32"),
        ((3, 70), 4, 32, "float", 4, "float32"),
        ((2, 3, 75), 4, 32, "packed", 4, "int8"),
        ((128,), 4, 64, None, 4, "int8"),
        ((3, 600), 8, 512, "packed", 4, "int8"),
        ((3, 20), 4, 128, "packed", 4, "int8"),
    ],
)
def test_matmul_nbits(rng, shape, bits, size, zeros, level, operand):
    case = nbits(rng, real(rng, *shape), bits, size, zeros, bias=real(rng, UNITS), accuracy_level=level)
    assert product_inputs(assert_agrees(*case)) == [operand]


def test_activations_break_ties_as_in_onnx_runtime(rng):
    """Half of a block's largest value is 63.5 steps. One block is all zeros."""
    x = np.abs(real(rng, 40, 2, 1)) * rng.choice([0.5, -0.5, 1], (40, 2, 32)).astype("float32")
    x[0, 0] = 0
    assert_agrees(*nbits(rng, x.reshape(40, 64), accuracy_level=4))


def test_reordered_groups(rng):
    """With g_idx, ONNX Runtime passes over packed zero points, so it is given the same ones as floats."""
    groups = rng.permutation(np.arange(75) // 32).astype("int32")
    model, feed = nbits(rng, real(rng, 3, 75), zeros="packed", groups=groups, accuracy_level=4)
    mod, stored = imported(model), model.graph.initializer[2]
    packed = numpy_helper.to_array(stored)
    zeros = np.stack([packed[:, 0] % 16, packed[:, 0] // 16, packed[:, 1] % 16], 1)
    stored.CopyFrom(numpy_helper.from_array(zeros.astype("float32"), stored.name))
    np.testing.assert_allclose(ours(mod, feed)[0], theirs(model, feed)[0], rtol=0, atol=1e-3)
    assert product_inputs(mod) == ["float32"]


def test_an_omitted_projection_gives_its_bias(rng):
    empty = np.empty((0, 1, 16), "uint8"), np.empty(0, "float32"), None, None
    case = one_op(
        f"{MICROSOFT}.MatMulNBits", Fed(real(rng, 3, 32)), *empty, real(rng, 5), K=32, N=5, block_size=32
    )
    np.testing.assert_array_equal(ours(imported(case[0]), case[1])[0], theirs(*case)[0], strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.zeros(64, "int32")}, "g_idx does not give each group 32"),
        ({"bits": 3}, "3-bit codes"),
        ({"weight_prepacked": 1}, "weight_prepacked"),
        ({"N": UNITS + 1}, "its weights have the shape"),
        ({"K": 63}, "its input has 64 channels"),
    ],
)
def test_what_matmul_nbits_cannot_take_is_named(rng, options, message):
    with pytest.raises(bridge.UnsupportedModelError, match=f"layer .*{message}"):
        imported(nbits(rng, real(rng, 2, 64), **options)[0])


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "gather_axis", "quantize_axis"),
    [
        ("uint8", 2, (90, 72), 0, 1),
        ("uint8", 8, (90, 37), 0, -1),
        ("uint8", 4, (90, 3, 40), 0, 2),
        ("int4", 4, (90, 37), 0, 0),
        ("uint4", 4, (35, 90, 3), 1, 0),
    ],
)
def test_gather_block_quantized(rng, dtype, bits, shape, gather_axis, quantize_axis):
    blocks = list(shape)
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)

    def codes(*shape):
        if dtype == "uint8":
            return rng.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), "uint8")
        return (rng.integers(0, 16, shape) - 8 * (dtype == "int4")).astype(dtype)

    operands = codes(*shape), Fed(np.int32([[0, 89, -1], [-90, 90, -91]])), real(rng, *blocks), codes(*blocks)
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    mod = assert_agrees(
        *one_op(f"{MICROSOFT}.GatherBlockQuantized", *operands, bits=bits, block_size=16, opset=21, **axes)
    )
    held = sum(each.data.nbytes for each in Graph(mod).users if each.is_constant)
    assert held < np.prod(shape) * max(bits, 4) / 8 + 8 * np.prod(blocks) + 1500


def test_float8_tables_are_refused_by_name(rng):
    operands = real(rng, 4, 16).astype(ml_dtypes.float8_e4m3fn), Fed([1]), real(rng, 4, 1)
    with pytest.raises(bridge.UnsupportedModelError, match="float8_e4m3fn codes"):
        imported(one_op(f"{MICROSOFT}.GatherBlockQuantized", *operands, block_size=16, opset=21)[0])


def test_activations_in_blocks(rng):
    feed = {"x": real(rng, 3, 21, 5), "scale": rng.uniform(0.2, 0.4, (3, 3, 5)).astype("float32")}
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], axis=-2, block_size=8),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"], axis=1, block_size=8),
    ]
    model = model_of(nodes, feed, {"zero": rng.integers(-2, 2, (3, 3, 5)).astype(ml_dtypes.int4)}, opset=21)
    assert_agrees(model, feed)
    assert bridge.compare(model, feed).ok


def test_scales_that_miss_their_blocks_are_refused(rng):
    case = one_op(
        "DequantizeLinear", np.ones((33, 2), "int8"), real(rng, 2, 2), axis=0, block_size=16, opset=21
    )
    with pytest.raises(bridge.UnsupportedModelError, match="do not fit blocks of 16"):
        imported(case[0])


def quantized_network(rng, dtype, **options):
    """An embedding and two layers, whose weights ONNX Runtime's own tool quantizes."""
    weights = {"table": real(rng, 51, 75), "up": real(rng, 75, 131) / 9, "down": real(rng, 131, 10) / 11}
    nodes = [
        node("Gather", ["table", "ids"], ["rows"], name="embedding"),
        node("MatMul", ["rows", "up"], ["hidden"], name="up"),
        node("Relu", ["hidden"], ["active"]),
        node("MatMul", ["active", "down"], ["y"], name="down"),
    ]
    constants = {name: values.astype(dtype) for name, values in weights.items()}
    model = model_of(
        nodes, {"ids": np.zeros((1, 1), "int64")}, constants, opset=21, shapes={"ids": ["n", "t"]}
    )
    ops = ("MatMul",) if options.get("quant_format") == QuantFormat.QDQ else ("MatMul", "Gather")
    config = DefaultWeightOnlyQuantConfig(block_size=32, op_types_to_quantize=ops, **options)
    quantizer = MatMulNBitsQuantizer(model, algo_config=config)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize(
    ("dtype", "options", "operand"),
    [
        ("float32", {"is_symmetric": True}, "float32"),
        ("float32", {"is_symmetric": False, "accuracy_level": 4}, "int8"),
        ("float32", {"is_symmetric": True, "quant_format": QuantFormat.QDQ}, "float32"),
        ("float16", {"is_symmetric": False, "quant_format": QuantFormat.QDQ}, "float32"),
        ("float16", {"is_symmetric": False}, "float32"),
    ],
)
def test_files_from_onnx_runtimes_quantizer(rng, dtype, options, operand):
    model = quantized_network(rng, dtype, **options)
    mod = bridge.from_onnx_quantized(model)
    assert product_inputs(mod) == [operand] * 2 and not float_products(mod)
    assert ("right_shift" in ops_of(mod)) == ("quant_format" not in options)
    compiled = bridge.compile(mod)
    for shape in [(1, 1), (3, 7)]:
        feed = {"ids": rng.integers(0, 51, shape)}
        (expected,) = theirs(model, feed)
        tolerance = (1e-5 if dtype == "float32" else 2e-3) * np.abs(expected).max()
        np.testing.assert_allclose(compiled(**feed), expected, rtol=0, atol=tolerance, strict=True)
    if not options["is_symmetric"]:
        report = bridge.compare(model, feed)
        assert report.ok and len(report.layers) == 2 and report.outputs[0].relative_error < 2e-3
