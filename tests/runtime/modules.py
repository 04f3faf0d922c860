"""Small modules, built with no frontend, and the answers that they must give."""

import functools
import json

import numpy as np
from tvm import relax

import bridge
from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization

WEIGHTS = (np.arange(24 * 64).reshape(24, 64) * 37 % 255 - 127).astype("int8")
X = ((np.arange(5 * 64).reshape(5, 64) * 11 % 256 - 128) / 16).astype("float32")


def module(inputs, body, structure=None):
    """`inputs` maps names to (shape, dtype). `body` takes their variables and gives a value or a tuple."""
    parameters = [relax.Var(name, relax.TensorType(*kind)) for name, kind in inputs.items()]
    attributes = {} if structure is None else {"bridge.outputs": json.dumps(structure)}
    builder = relax.BlockBuilder()
    with builder.function("main", parameters, attributes):
        with builder.dataflow():
            result = body(*parameters)
            output = builder.emit_output(relax.Tuple(result) if isinstance(result, tuple) else result)
        builder.emit_func_output(output)
    return builder.get()


def dense_module(name="x"):
    def body(x):
        codes = Quantization.of(1 / 16, 128)
        weights = qnn.Dequantize(Quantization.of(1 / 64, 0, "int8"))(qnn.constant(WEIGHTS))
        return relax.op.matmul(qnn.Dequantize(codes)(qnn.Quantize(codes)(x)), relax.op.permute_dims(weights))

    return to_qnn(module({name: (X.shape, "float32")}, body))


def dense_answer(x):
    """Exact in float32, as the scales are powers of two."""
    return (np.clip(np.rint(np.asarray(x, "float64") * 16), -128, 127) @ WEIGHTS.T / 1024).astype("float32")


@functools.cache
def dense():
    return bridge.compile(dense_module())


@functools.cache
def pair():
    """Takes "a b" and "self"; returns a dict that holds their difference and their product."""
    inputs = {"a b": ((3,), "float32"), "self": ((3,), "float32")}
    structure = {"dict": {"less": 0, "more": {"list": [None, {"namedtuple": {"product": 1}}]}}}
    return bridge.compile(module(inputs, lambda a, b: (a - b, a * b), structure))


LARGE = (np.arange(256 * 512).reshape(256, 512) ** 2 % 251 - 125).astype("int8")
ROWS = ((np.arange(96 * 512).reshape(96, 512) * 7 % 64 - 32) / 16).astype("float32")


def large_layer(x, scale=1 / 64):
    """It has enough work for threads, and weights that are most of an artifact."""
    codes = Quantization.of(1 / 16, 64)
    weights = qnn.Dequantize(Quantization.of(scale, 0, "int8"))(qnn.constant(LARGE))
    return relax.op.matmul(qnn.Dequantize(codes)(qnn.Quantize(codes)(x)), relax.op.permute_dims(weights))


def large_module():
    return to_qnn(module({"x": (ROWS.shape, "float32")}, large_layer))


def large_answer(x):
    return (np.asarray(x, "float64") @ LARGE.T / 64).astype("float32")


@functools.cache
def large():
    return bridge.compile(large_module())
