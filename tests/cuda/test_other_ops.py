"""The rarer ops. Those that have no kernel of ours get TVM's loops, which must still run on a card."""

import numpy as np
import pytest
from tvm import relax

from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from tests.cuda.harness import artifact, kernels_of, run
from tests.harness import module, random_codes, run_plainly
from tests.kernels.test_sorting import order

op, nn = relax.op, relax.op.nn
_RNG = np.random.default_rng(0)
GAIN, FILTERS = (qnn.constant(_RNG.standard_normal(shape, "float32")) for shape in [6, (6, 4, 3, 3)])
KEYS = qnn.constant(_RNG.permuted(np.tile(np.arange(9), (2, 6, 5, 1)), axis=3)[..., :4])

CASES = {
    "pad": lambda x: nn.pad(x, [0, 0, 0, 0, 1, 2, 2, 1], "reflect"),
    "constant pad": lambda x: nn.pad(x, [0, 0, 0, 0, 1, 2, 2, 1], "constant", 1.5),
    "resize": lambda x: op.image.resize2d(x, (11, 13)),
    "cubic resize": lambda x: op.image.resize2d(x, (3, 13), method="cubic", cubic_alpha=-0.75),
    "nearest resize": lambda x: op.image.resize2d(x, (10, 13), method="nearest_neighbor"),
    "cumulative product": lambda x: op.cumprod(x, 2),
    "group norm": lambda x: nn.group_norm(x, GAIN, GAIN, 2, 1, [2, 3]),
    "rms norm": lambda x: nn.rms_norm(op.permute_dims(x, [0, 2, 3, 1]), GAIN, [-1]),
    "transposed convolution": lambda x: nn.conv2d_transpose(x, FILTERS, (2, 2)),
    "scattered sum": lambda x: op.sum(x, [0, 2]),
    "variance": lambda x: op.variance(x, [3]),
    "argmax": lambda x: op.argmax(x, 1),
    "argmax of all": lambda x: op.argmax(x),
    "vector product": lambda x: op.matmul(op.reshape(x, [90, 6]), GAIN),
    "gather": lambda x: op.gather_elements(x, KEYS, 3),
    "scatter": lambda x: op.scatter_elements(x, KEYS, op.strided_slice(x, [3], [0], [4]), 3),
    "triangle": lambda x: op.tril(x),
    "tile": lambda x: op.tile(x, [1, 2, 1, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_as_on_the_cpu(card, name):
    data = np.random.default_rng(1).standard_normal((2, 6, 5, 9), "float32")
    expected = run_plainly(module(CASES[name], data), data)
    np.testing.assert_allclose(run(card, CASES[name], data, ours=False)[0], expected, rtol=1e-4, atol=1e-5)


ODD = {
    "weights that are an input": lambda x, c: qnn.Dense(3, np.array(1))(c, c),
    "the input itself": lambda x, c: x,
    "a scalar": lambda x, c: op.exp(op.mean(x)),
    "nothing": lambda x, c: op.exp(op.strided_slice(x, [0], [0], [0])),
    "an empty scan": lambda x, c: op.cumsum(op.strided_slice(x, [0], [0], [0]), 1),
    "an empty part": lambda x, c: op.concat([op.strided_slice(x, [0], [0], [0]), x]),
    "transposed truth": lambda x, c: op.permute_dims(op.greater(x, relax.const(0.0))),
    "wide types": lambda x, c: op.concat([op.astype(c, "int64")] * 2, 1),
    "double precision": lambda x, c: op.sqrt(op.abs(op.astype(x, "float64"))),
    "scattered maximum of codes": lambda x, c: op.max(op.reshape(c, (5, 2, 6)), [0, 2]),
    "integer sum": lambda x, c: op.sum(op.astype(c, "int32"), [0]),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_shapes_and_types(card, name):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((6, 8), "float32"), rng.integers(0, 256, (5, 12), "uint8")
    expected = run_plainly(module(ODD[name], *inputs), *inputs)
    np.testing.assert_allclose(run(card, ODD[name], *inputs, ours=False)[0], expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "descending"),
    [((3, 33, 2), 1, "float32", True), ((2, 700), 1, "float16", False), ((64, 5), 0, "uint8", False)],
)
def test_sorting_is_stable_and_puts_nan_last(card, shape, axis, dtype, descending):
    extremes = [np.nan, np.inf, -np.inf, -2, -0.0] if "float" in dtype else [255]
    x = np.random.default_rng(0).choice(np.array([*range(9), *extremes], dtype), shape)

    def sorts(data):
        return op.argsort(data, axis, descending), op.topk(data, 7, axis, "values", descending)

    (indices, values), expected = run(card, sorts, x), order(x, axis, descending)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, axis).take(range(7), axis))


@pytest.mark.parametrize("shape", [(5, 1000), (300, 7)])
def test_argmax_of_codes_takes_the_first_of_equals_without_a_race(card, shape):
    x = random_codes(np.random.default_rng(0), shape, "int8")
    packed = artifact(to_qnn(module(lambda x: (op.argmax(x, 1), op.argmin(x, 0)), x)))
    assert not any("TVM" in kernel for kernel in kernels_of(packed))
    found = card.run(packed, [x]).outputs
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate([x.argmax(1), x.argmin(0)]))


def test_more_rows_than_a_grids_second_axis_holds(card):
    x = np.random.default_rng(0).integers(-9, 9, (70000, 2), "int32")
    sums, places = run(card, lambda x: (op.cumsum(x, 1), op.tile(x, [1, 2])), x, ours=False)
    np.testing.assert_array_equal(np.hstack([sums, places]), np.hstack([x.cumsum(1), x, x]))
