"""Small ONNX models, and running one both here and in ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization as oq

import bridge
from bridge.comparison.exact_onnxruntime import run_exactly
from bridge.frontend.onnx.importer import import_model
from bridge.frontend.onnx.reading import read_model
from bridge.pipeline import to_qnn
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.traits import Trait

MICROSOFT = "com.microsoft"
node = helper.make_node


def model_of(nodes, feed, constants=None, outputs=("y",), opset=19, shapes=None):
    """`shapes` overrides the declared shapes of some inputs."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), (shapes or {}).get(name, value.shape)
        )
        for name, value in feed.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(nodes, "test", inputs, results, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Fed:
    """An operand that is an input of the graph. All others are constants."""

    def __init__(self, value):
        self.value = np.asarray(value)


def one_op(op_type, *operands, opset=19, outputs=("y",), **attrs):
    names = ["" if operand is None else f"in{index}" for index, operand in enumerate(operands)]
    given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    feed = {name: operand.value for name, operand in given.items() if isinstance(operand, Fed)}
    constants = {name: operand for name, operand in given.items() if name not in feed}
    domain, _, op_type = op_type.rpartition(".")
    only = node(op_type, names, outputs, name="layer", domain=domain, **attrs)
    return model_of([only], feed, constants, [name for name in outputs if name], opset), feed


def theirs(model, feed):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return run_exactly(model, feed, [output.name for output in model.graph.output])


def imported(model):
    """Also for models with nothing quantized."""
    return to_qnn(import_model(read_model(model), None).mod)


def ours(mod, feed):
    result = bridge.compile(mod)(**feed)
    return list(result) if isinstance(result, tuple) else [result]


def ops_of(mod):
    return [node.op for node in Graph(mod).nodes]


def float_products(mod):
    return [node.layer for node in Graph(mod).nodes if node.has(Trait.PRODUCT) and not node.qnn]


def assert_agrees(model, feed, steps=0):
    """Codes may be `steps` apart, in one place in a hundred."""
    mod = imported(model)
    for found, expected in zip(ours(mod, feed), theirs(model, feed), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if found.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
        else:
            assert len(np.unique(expected)) > min(3, expected.size - 1)
            assert np.abs(found.astype("int64") - expected).max() <= steps
            assert (found != expected).sum() <= max(1, 0.01 * found.size)
    return mod


def quantize_static(plain, quantized, feed, **options):
    batches = iter([feed])

    class Reader(oq.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    oq.quantize_static(plain, quantized, Reader(), **options)


def assert_meets_the_bound(mod, plain, quantized, feed):
    """No further from the float model than 1.2 times ONNX Runtime's own int8 run."""
    exact, source, found = theirs(plain, feed)[0], theirs(quantized, feed)[0], ours(mod, feed)[0]
    assert np.linalg.norm(source - exact) < np.linalg.norm(exact)
    assert np.linalg.norm(found - exact) <= 1.2 * np.linalg.norm(source - exact)
