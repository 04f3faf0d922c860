"""Weights in blocks, scales by row, packed tables and 16-bit floats give in TVM 0.19 what they give here."""

import numpy as np
from tvm.relax import op

import bridge
from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.qnn import constant
from bridge.relay_ops.quantization import Quantization
from tests import harness
from tests.halves import assert_same_bits, each_half, every_value, hard_floats, narrowed, table_module

DEPTH, UNITS = 41, 9


def test_products_and_lookups(old_tvm):
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((2, 3, DEPTH)).astype("float32"), np.array([[8, 0, 3]])
    codes = rng.integers(-8, 8, (UNITS, DEPTH), "int8")

    def weights(zero_points):
        scales = rng.normal(0, 0.1, (UNITS, 3))
        return qnn.dequantize_op(Quantization.of(scales, zero_points, "int8", 1, -8, 7, 16))(constant(codes))

    def on_call(x, zero_point):
        scale = op.divide(op.max(op.abs(x), [-1], keepdims=True), constant(np.float32(100)))
        zero = constant(np.float32(zero_point))
        return qnn.DynamicDequantize()(qnn.DynamicQuantize("int8", -128, 127)(x, scale, zero), scale, zero)

    def network(x, ids):
        whole, fractional = weights(rng.integers(-8, 8, (UNITS, 3))), weights(rng.normal(0, 2, (UNITS, 3)))
        by_channel = qnn.Dequantize(Quantization.of(rng.uniform(0.1, 0.2, UNITS), 0, "int8", 0))
        blocks = on_call(op.reshape(op.nn.pad(x, [0, 0, 0, 0, 0, 48 - DEPTH]), (2, 3, 3, 16)), 0)
        by_block = op.strided_slice(op.reshape(blocks, (2, 3, 48)), [2], [0], [DEPTH])
        pairs = [(x, fractional), (by_block, whole), (on_call(x, 5), whole)]
        pairs += [(left, by_channel(constant(codes))) for left in (x, on_call(x, 5))]
        return *(op.matmul(left, op.permute_dims(right)) for left, right in pairs), op.take(whole, ids, 0)

    mod = to_qnn(harness.module(network, x, ids))
    ops = harness.ops(mod)
    assert [ops.count(name) for name in ("qnn.block_dense", "qnn.dense", "right_shift")] == [4, 1, 1]
    found = old_tvm.run(bridge.to_relay(mod), x, ids, has_floats=True)
    for theirs, ours in zip(found, harness.run_plainly(mod, x, ids), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-5 * np.abs(ours).max(), strict=True)


@each_half
def test_16_bit_floats(old_tvm, dtype):
    """That TVM's arrays of bfloat16 are uint16 in NumPy."""
    _, table, ids = table_module(dtype)
    halves, reals = (values[~np.isnan(values)] for values in (every_value(dtype), hard_floats(dtype)))

    def network(half, real, ids):
        rows, fixed = op.take(constant(table), ids, 0), op.astype(constant(reals[-5:]), dtype)
        return op.astype(half, "float32"), op.astype(real, dtype), rows, fixed

    held = "uint16" if dtype == "bfloat16" else dtype
    text = bridge.to_relay(to_qnn(harness.module(network, halves, reals, ids)))
    assert len(text) < table.nbytes
    rounded = narrowed(reals, dtype).view(held)
    found = old_tvm.run(text, halves.view(held), reals, ids, has_floats=True)
    assert_same_bits(found, [halves.astype("float32"), rounded, table[ids], rounded[-5:]])
