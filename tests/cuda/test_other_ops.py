"""Ops that have no kernel of ours get TVM's loops, which must still run on a card."""

import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from tests.cuda.harness import run
from tests.harness import module, run_plainly

op, nn = relax.op, relax.op.nn
_RNG = np.random.default_rng(0)
GAIN, FILTERS = (qnn.constant(_RNG.standard_normal(shape, "float32")) for shape in [6, (6, 4, 3, 3)])
KEYS = qnn.constant(_RNG.permuted(np.tile(np.arange(9), (2, 6, 5, 1)), axis=3)[..., :4])

CASES = {
    "pad": lambda x: nn.pad(x, [0, 0, 0, 0, 1, 2, 2, 1], "reflect"),
    "resize": lambda x: op.image.resize2d(x, (11, 13)),
    "group norm": lambda x: nn.group_norm(x, GAIN, GAIN, 2, 1, [2, 3]),
    "rms norm": lambda x: nn.rms_norm(op.permute_dims(x, [0, 2, 3, 1]), GAIN, [-1]),
    "transposed convolution": lambda x: nn.conv2d_transpose(x, FILTERS, (2, 2)),
    "scattered sum": lambda x: op.sum(x, [0, 2]),
    "variance": lambda x: op.variance(x, [3]),
    "argmax": lambda x: op.argmax(x, 1),
    "argmax of all": lambda x: op.argmax(x),
    "vector product": lambda x: op.matmul(op.reshape(x, [90, 6]), GAIN),
    "sort": lambda x: op.sort(x, 3),
    "top k": lambda x: op.topk(x, 2, 3, "values"),
    "gather": lambda x: op.gather_elements(x, KEYS, 3),
    "scatter": lambda x: op.scatter_elements(x, KEYS, op.strided_slice(x, [3], [0], [4]), 3),
    "triangle": lambda x: op.tril(x),
    "tile": lambda x: op.tile(x, [1, 2, 1, 1]),
}
BY_NUMPY = {"sort": np.sort, "top k": lambda x: -np.sort(-x)[..., :2]}


@pytest.mark.parametrize("name", CASES)
def test_as_on_the_cpu(card, name):
    data = np.random.default_rng(1).standard_normal((2, 6, 5, 9), "float32")
    expected = BY_NUMPY[name](data) if name in BY_NUMPY else run_plainly(module(CASES[name], data), data)
    np.testing.assert_allclose(run(card, CASES[name], data, ours=False)[0], expected, rtol=1e-4, atol=1e-5)


ODD = {
    "weights that are an input": lambda x, c: qnn.Dense(3, np.array(1))(c, c),
    "the input itself": lambda x, c: x,
    "a scalar": lambda x, c: op.exp(op.mean(x)),
    "nothing": lambda x, c: op.exp(op.strided_slice(x, [0], [0], [0])),
    "an empty part": lambda x, c: op.concat([op.strided_slice(x, [0], [0], [0]), x]),
    "transposed truth": lambda x, c: op.permute_dims(op.greater(x, relax.const(0.0))),
    "wide types": lambda x, c: op.concat([op.astype(c, "int64")] * 2, 1),
    "double precision": lambda x, c: op.sqrt(op.abs(op.astype(x, "float64"))),
    "integer sum": lambda x, c: op.sum(op.astype(c, "int32"), [0]),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_shapes_and_types(card, name):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((6, 8), "float32"), rng.integers(0, 256, (5, 12), "uint8")
    expected = run_plainly(module(ODD[name], *inputs), *inputs)
    np.testing.assert_allclose(run(card, ODD[name], *inputs, ours=False)[0], expected, rtol=1e-6, strict=True)
