"""Each op's Relay form gives in TVM 0.19 what the op gives here. Many ops share one program, to save time."""

import base64
import json
import re

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import bridge
from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.qnn import constant
from bridge.relay_ops.quantization import Quantization
from tests import harness

rng = np.random.default_rng(0)
U8, S8 = Quantization.of(0.05, 120), Quantization.of(0.03, -9, "int8")
RELU = Quantization.of(0.07, 30, low=30, high=200)


def codes(*shape, dtype="uint8"):
    return harness.random_codes(rng, shape, dtype)


def real(*shape):
    return rng.standard_normal(shape).astype("float32")


def zeros(*shape):
    return rng.integers(-20, 20, shape, "int32")


def integer_products(rows, wide, image, signed, stack):
    def conv(data, outputs, groups, zero_point, dilation=(1, 1)):
        weight = constant(codes(outputs, 4 // groups, 3, 2, dtype="int8"))
        return qnn.Conv2d(7, zero_point, (2, 1), (1, 0, 2, 1), dilation, groups)(data, weight)

    weight = constant(codes(5, 12, dtype="int8"))
    volume = op.reshape(image, (1, 2, 4, 6, 6))
    return (
        qnn.Dense(100, zeros())(rows, weight),
        qnn.Dense(100, zeros(5, 1) + 128)(rows, constant(codes(5, 12))),
        qnn.Dense(0, zeros(1, 12))(wide, weight),
        conv(image, 6, 1, zeros(6)),
        conv(signed, 4, 4, zeros(4)),
        conv(image, 8, 4, zeros(8)),
        conv(image, 6, 2, zeros(), (2, 2)),
        qnn.Conv3d(9, zeros(3), (1, 2, 1), (1, 0, 1, 0, 1, 1), (1, 1, 1))(
            volume, constant(codes(3, 2, 2, 2, 2))
        ),
        qnn.BatchMatmul(3, 250)(image, stack),
        qnn.BatchMatmul(-3, 0)(signed, op.permute_dims(image, [0, 1, 3, 2])),
        qnn.Lookup(codes(256))(signed),
        qnn.Lookup(real(256))(rows),
    )


def rounding(x, rows, signed):
    accumulators = qnn.Dense(128, zeros())(rows, constant(codes(4, 12, dtype="int8")))
    scales, bias = np.float32([1e-4, -2e-4, 3e-4, -1e-4]), real(4)
    other = op.strided_slice(rows, [0], [3], [4])
    scale, zero = qnn.scale_and_zero_point(qnn.ChooseParams(0, 255)(x))
    return (
        qnn.Quantize(RELU)(x),
        qnn.Quantize(Quantization.of(np.linspace(0.01, 0.1, 12), zeros(12), "int8", 1))(x),
        qnn.Quantize(Quantization.of(1e-4, 0, "int16"))(x),
        qnn.Requantize(scales, bias, 1, RELU)(accumulators),
        qnn.Requantize(np.array(2e-4, "float32"), bias, 1, S8)(accumulators),
        # A dead channel, whose bias does not fit int32.
        qnn.Requantize(scales * np.float32([1, 1, 1e-9, 1]), bias, 1, U8)(accumulators),
        qnn.Add(U8, RELU, Quantization.of(0.11, 70))(other, rows),
        qnn.Add(U8, S8, RELU)(rows, signed),
        qnn.Mul(U8, U8, Quantization.of(0.3, 128))(other, rows),
        qnn.DynamicQuantize("uint8", 0, 255)(x, scale, zero),
    )


def floats(x, image, indices):
    scale, zero = qnn.scale_and_zero_point(qnn.ChooseParams(-128, 127)(x))
    halves = op.multiply(op.astype(indices, "float32"), constant(np.float32(0.5)))
    pool = {"pool_size": 3, "strides": 3, "padding": 1, "ceil_mode": True}
    return (
        *(
            function(x)
            for function in (
                op.nn.gelu,
                op.nn.gelu_tanh,
                op.nn.silu,
                op.nn.leakyrelu,
                op.nn.relu,
                op.sign,
                op.sin,
            )
        ),
        op.round(halves),
        op.clip(x, -0.3, 1e-7),
        op.clip(x, 0.25, np.inf),
        op.where(op.logical_or(op.less(x, op.abs(x)), constant(real(8) > 0)), x, op.power(op.abs(x), x)),
        qnn.DynamicDequantize()(op.astype(indices, "int8"), scale, zero),
        qnn.Dequantize(Quantization.of([0.1, 0.2], [1, 2], "int8", 0))(op.astype(indices, "int8")),
        op.matmul(x, constant(real(8, 3))),
        op.matmul(image, op.permute_dims(x, [0, 2, 1])),
        op.nn.conv2d(image, constant(real(4, 1, 3, 3)), (2, 1), (1, 0, 0, 2), groups=2),
        op.nn.conv3d(op.expand_dims(image, 0), constant(real(2, 1, 2, 2, 2))),
        op.nn.max_pool2d(image, **pool),
        op.nn.avg_pool2d(image, **pool, count_include_pad=True),
        op.nn.avg_pool2d(image, **pool),
        op.nn.max_pool1d(x, 2, dilation=2),
        op.nn.avg_pool3d(op.expand_dims(image, 0), 2, 2),
        op.nn.adaptive_avg_pool2d(image, (3, 2)),
        op.image.resize2d(image, (9, 13), coordinate_transformation_mode="align_corners"),
        op.image.resize2d(
            image,
            (11, 16),
            method="nearest_neighbor",
            coordinate_transformation_mode="asymmetric",
            rounding_method="floor",
        ),
        op.nn.pad(x, [0, 0, 1, 0, 2, 3], pad_value=-1.5),
        op.nn.pad(x, [0, 0, 1, 0, 2, 3], "reflect"),
        *(function(x, [0, -1]) for function in (op.sum, op.mean, op.max, op.min, op.prod, op.variance)),
        op.argmax(x, 1, keepdims=True),
        op.argmin(x),
        op.cumsum(x, 1),
        op.topk(x, 3)[1],
        op.nn.softmax(x, 1),
        op.nn.log_softmax(x),
        op.nn.layer_norm(x, constant(real(8)), constant(real(8)), [-1], 1e-12),
        op.nn.layer_norm(x, constant(real(5, 8)), constant(real(5, 8)), [1, 2]),
        op.concat([x, op.flip(x, 1)], -1),
        op.strided_slice(x, [1, 2], [4, 1], [-9, 7], [-2, 3]),
        op.tile(x, [2, 1, 2]),
        op.broadcast_to(x, (3, 2, 5, 8)),
        op.take(x, indices, 2),
        op.gather_elements(constant(real(2, 9)), indices, 1),
    )


PRODUCT_INPUTS = (
    codes(6, 12),
    codes(6, 12, dtype="int16"),
    codes(2, 4, 6, 6),
    codes(2, 4, 6, 6, dtype="int8"),
    codes(4, 6, 3),
)
CASES = {
    "products": (integer_products, PRODUCT_INPUTS, 0),
    "rounding": (rounding, (real(30, 12), codes(30, 12), codes(30, 12, dtype="int8")), 1),
    "floats": (floats, (real(2, 5, 8), real(1, 2, 7, 8), np.array([[0, 1, 3], [5, 7, 2]])), 0),
}


@pytest.mark.parametrize("name", ["products", "rounding", pytest.param("floats", marks=pytest.mark.slow)])
def test_agrees_with_our_own_result(name, old_tvm):
    function, inputs, steps = CASES[name]
    mod = to_qnn(harness.module(function, *inputs))
    pairs = zip(
        old_tvm.run(bridge.to_relay(mod), *inputs, has_floats=True),
        harness.run_plainly(mod, *inputs),
        strict=True,
    )
    for index, (found, expected) in enumerate(pairs):
        assert found.dtype == expected.dtype, index
        slack = 1e-5 if found.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            found.astype("float64"),
            expected.astype("float64"),
            slack,
            steps + slack,
            err_msg=f"output {index}",
            strict=True,
        )


def test_names_stay_text_and_scales_keep_their_bits(old_tvm):
    scale = np.nextafter(np.float32(0.1), np.float32(1))
    names = ["input.1", "input_1", "7 é", "let"]
    parameters = [relax.Var(name, relax.TensorType((3,), "uint8")) for name in names]
    results = [relax.Var("a\n}/* #[metadata] \\", relax.TensorType((3,), "float32")) for _ in names]
    builder = relax.BlockBuilder()
    calls = [builder.normalize(qnn.Dequantize(Quantization.of(scale))(parameter)) for parameter in parameters]
    block = relax.BindingBlock(list(map(relax.VarBinding, results, calls)))
    body = builder.normalize(relax.SeqExpr([block], relax.Tuple(results)))
    with pytest.warns(UserWarning, match="is named") as warned:
        text = bridge.to_relay(tvm.IRModule({"main": relax.Function(parameters, body)}))
    assert len(warned) == 3 and '"input_1_:[3] input_1:[3] _7__:[3] let_:[3]"' in text
    inputs = codes(4, 3)
    np.testing.assert_array_equal(old_tvm.run(text, *inputs), inputs * scale)


def test_weights_are_int8_biases_int32_and_scales_are_split_between_the_operands():
    def layer(x):
        accumulators = qnn.Dense(120, np.array(128, "int32"))(qnn.Quantize(U8)(x), constant(codes(5, 12)))
        return qnn.Requantize(np.linspace(1e-4, 5e-4, 5, dtype="float32"), real(5), 1, U8)(accumulators)

    program, _, metadata = bridge.to_relay(harness.module(layer, real(3, 12))).partition("#[metadata]")
    tensors = [base64.b64decode(array) for array in json.loads(metadata)["b64ndarrays"]]

    def operands(op_name):
        line = next(line for line in program.splitlines() if f"= {op_name}(" in line)
        return [tensors[int(index)] for index in re.findall(r"Constant\]\[(\d+)", line)]

    weight, _, _, input_scale, kernel_scale = operands("qnn.dense")
    assert (tuple(weight[28:30]), tuple(operands("nn.bias_add")[0][28:30])) == ((0, 8), (0, 32))
    assert input_scale.endswith(U8.scale.tobytes())
    np.testing.assert_allclose(np.frombuffer(kernel_scale[-20:], "float32"), np.linspace(2e-3, 1e-2, 5), 1e-6)


def test_ops_with_no_relay_form_are_refused_at_once():
    mod = harness.module(lambda x: (op.einsum([x, x], "ij,kj->ik"), op.sort(x)), real(3, 3))
    with pytest.raises(bridge.UnsupportedModelError, match=r"(?s)2 operations.*einsum.*sort"):
        bridge.to_relay(mod)
    with pytest.raises(bridge.InputError, match="not this str"):
        bridge.to_relay("model.onnx")
