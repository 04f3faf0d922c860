"""Models in float16 and bfloat16."""

import numpy as np
from onnx import TensorProto, helper

from bridge.relay_ops.ir.graph import Graph
from tests.halves import assert_same_bits, each_half
from tests.onnx_source.graphs import imported, model_of, node, ops_of, ours


@each_half
def test_only_the_result_is_rounded(dtype):
    """Each sum is exact in float32, and would lose its small terms at 16 bits."""
    rng = np.random.default_rng(0)
    table, x = (rng.integers(-99, 99, shape).astype(dtype) for shape in [(200, 33), (5, 33)])
    weights, feed = rng.integers(-9, 9, (33, 7)).astype("int8"), {"ids": rng.integers(0, 200, 5), "x": x}
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Add", ["rows", "x"], ["sum"]),
        node("DequantizeLinear", ["w", "scale"], ["weights"]),
        node("MatMul", ["sum", "weights"], ["product"]),
        node("Cast", ["product"], ["wide"], to=TensorProto.FLOAT),
        node("Sub", ["product", "offset"], ["y"]),
    ]
    constants = {"table": table, "w": weights, "scale": np.array(0.25, dtype), "offset": np.array(3, dtype)}
    mod = imported(model_of(nodes, feed, constants, ("y", "wide")))
    exact = (table[feed["ids"]].astype("float32") + x.astype("float32")) @ weights / np.float32(4)
    assert_same_bits(ours(mod, feed), [(exact - 3).astype(dtype), exact])
    assert "qnn.block_dense" in ops_of(mod)
    assert max(each.data.nbytes for each in Graph(mod).users if each.is_constant) == table.nbytes


@each_half
def test_a_stated_cast_rounds(dtype):
    feed = {"x": np.float32([1.0001, -3.14159, 1e-3]), "n": np.array([2049, -7, 0])}
    nodes = [
        node("Cast", ["x"], ["half"], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        node("Cast", ["half"], ["y"], to=TensorProto.FLOAT),
        node("Neg", ["half"], ["negated"]),
        node("CastLike", ["n", "negated"], ["z"]),
    ]
    found = ours(imported(model_of(nodes, feed, outputs=("y", "z"))), feed)
    assert_same_bits(found, [feed["x"].astype(dtype).astype("float32"), feed["n"].astype(dtype)])
