"""A pointwise op that the compiler has never seen is one class, and runs on every target."""

from dataclasses import dataclass

import numpy as np
import pytest

from bridge.relay_ops import qnn
from bridge.relay_ops.formula import absolute, dequantize, quantize, where
from bridge.relay_ops.quantization import Quantization
from tests.cuda import harness as cuda
from tests.cuda.conftest import card, shim  # noqa: F401
from tests.harness import build_for, each_isa, epilogue, execute, module, random_codes, reference


@qnn.register
@dataclass(frozen=True, eq=False)
class Huber(qnn.PointwiseOp):
    """The codes of the Huber loss between dequantized codes and a float target."""

    name = "qnn.huber"
    input: Quantization
    output: Quantization
    delta: float

    def formula(self, codes, target):
        distance = absolute(dequantize(codes, self.input) - target)
        loss = where(
            distance < self.delta, distance * distance * 0.5, (distance - self.delta / 2) * self.delta
        )
        return quantize(loss, self.output, like=codes)


@qnn.register
@dataclass(frozen=True, eq=False)
class Residual(qnn.PointwiseOp):
    """A product and then a sum, which a compiler would be glad to contract into one rounding."""

    name = "qnn.residual"

    def formula(self, a, b):
        return a * b - b / 3.0


HUBER = Huber(Quantization.of(0.031, 120), Quantization.of(0.011, -100, "int8"), 0.75)
RNG = np.random.default_rng(0)
CODES, TARGET = random_codes(RNG, (37, 70), "uint8"), RNG.normal(size=70).astype("float32")
TARGET[:3] = np.nan, np.inf, -np.inf
WEIGHTS = random_codes(RNG, (70, 70), "int8")
DENSE = qnn.Dense(120, np.array(0, "int32"))
REQUANTIZE = epilogue(RNG, DENSE.reference(CODES, WEIGHTS), 1, "uint8")
FLOATS = RNG.normal(size=(37, 70)).astype("float32")


def huber(codes):
    distance = np.abs((codes.astype("float32") - 120) * np.float32(0.031) - TARGET)
    loss = np.where(distance < 0.75, distance * distance * 0.5, (distance - 0.375) * 0.75)
    steps = np.rint(np.where(np.isnan(loss), 0, loss) * (np.float32(1) / np.float32(0.011)))
    return (steps - 100).clip(-128, 127).astype("int8")


CASES = {
    "alone": (HUBER, (CODES, TARGET), lambda: huber(CODES)),
    "as an epilogue": (
        lambda x, target: HUBER(REQUANTIZE(DENSE(x, qnn.constant(WEIGHTS))), target),
        (CODES, TARGET),
        lambda: huber(REQUANTIZE.reference(DENSE.reference(CODES, WEIGHTS))),
    ),
    "rounded at each step": (Residual(), (FLOATS, FLOATS[0]), lambda: FLOATS * FLOATS[0] - FLOATS[0] / 3),
}


@each_isa
@pytest.mark.parametrize("case", CASES)
def test_on_x86_and_the_portable_target(case, isa):
    function, inputs, expected = CASES[case]
    mod = module(function, *inputs)
    built = build_for(isa, mod)
    assert np.unique(expected()).size > 100
    np.testing.assert_array_equal(reference(mod, *inputs), expected(), strict=True)
    np.testing.assert_array_equal(execute(built, *inputs), expected(), strict=True)
    assert isa == "portable" or ["TVM" in launch.kernel for launch in built.lowered.launches] == [False]


@pytest.mark.parametrize("case", CASES)
def test_on_cuda(card, case):  # noqa: F811
    function, inputs, expected = CASES[case]
    (result,) = cuda.run(card, function, *inputs)
    np.testing.assert_array_equal(result, expected(), strict=True)
