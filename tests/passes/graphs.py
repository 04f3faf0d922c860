"""Pieces of graphs as frontends write them, and the check that every pass test makes."""

import numpy as np
from tvm import relax

from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests.harness import module, ops, run, run_plainly

STEP = 0.05


def rounded(x, scale=STEP, zero_point=120, dtype="uint8"):
    given = Quantization.of(scale, zero_point, dtype)
    return qnn.Dequantize(given)(qnn.Quantize(given)(x))


def rounded_dynamically(x):
    chosen = qnn.scale_and_zero_point(qnn.ChooseParams(0, 255)(x))
    return qnn.DynamicDequantize()(qnn.DynamicQuantize("uint8", 0, 255)(x, *chosen), *chosen)


def weights(shape, axis=0, scale=0.002):
    rng, count = np.random.default_rng(1), shape[axis]
    given = Quantization.of(rng.uniform(0.2, 1.5, count) * scale, rng.integers(-5, 5, count), "int8", axis)
    return qnn.Dequantize(given)(qnn.constant(rng.integers(-128, 128, shape, "int8")))


def floats(*shape):
    return qnn.constant(np.random.default_rng(2).standard_normal(shape, "float32"))


def number(value):
    return relax.const(value, "float32")


def check(network, *shapes, step=STEP, identical=0.99):
    """The passes and kernels change a result by one step at most, and seldom. Returns the ops but for reshapes.

    With `step=None` the result is float, and must agree to rounding.
    """
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, "float32") for shape in shapes]
    source = module(network, *inputs)
    converted = to_qnn(source)
    relax.analysis.well_formed(converted)
    expected, result = run_plainly(source, *inputs), run("avx2", converted, *inputs)
    assert len(np.unique(expected)) > 10
    np.testing.assert_allclose(
        result, expected, rtol=0, atol=step * 1.001 if step else 2e-4 * np.abs(expected).max()
    )
    assert step is None or (result == expected).mean() >= identical
    return [op.removeprefix("qnn.") for op in ops(converted) if op != "reshape"]
