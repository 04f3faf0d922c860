"""A gate before a quantize gets a short formula, whatever its spelling, and nothing else does."""

import math

import numpy as np
import pytest
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.scalar import in_numpy
from bridge.targets.kernel.gates import DISTANCES, Gate, short_formula
from bridge.targets.kernel.terms import Apply, walk
from tests.harness import backend_of, module, reference, run

op, number = relax.op, relax.const
GATES = {
    "silu": op.nn.silu,
    "spelled silu": lambda x: op.sigmoid(x) * x,
    "gelu": op.nn.gelu,
    "spelled gelu": lambda x: x * (op.erf(x / number(2**0.5)) + number(1.0)) * number(0.5),
    "tanh gelu": op.nn.gelu_tanh,
    "quick gelu, scaled": lambda x: op.multiply(
        x * op.sigmoid(x * number(1.702)), qnn.constant(np.float32([1, 2]))
    ),
}
OTHERS = {
    "sigmoid": op.sigmoid,
    "mish": lambda x: x * op.tanh(op.log(op.exp(x) + number(1.0))),
    "shifted": lambda x: x * op.sigmoid(x + number(0.01)),
    "magnified": lambda x: (op.nn.silu(x) - x * number(0.5)) * number(1000.0),
}
X = np.concatenate([np.linspace(-15, 15, 20_000), [np.nan, np.inf, 1e30, -1e30]], dtype="float32").reshape(
    -1, 2
)
OUTPUT = Quantization.of(0.04, -120, "int8")


def is_shortened(mod):
    (plan,) = pipeline.plan(mod, backend_of("avx2")).steps
    shortened = [part for part in walk(plan.group.result) if isinstance(part, Apply)]
    return any(step.kind == "bounded" for part in shortened for step in part.formula.steps)


@pytest.mark.parametrize("isa", ["avx2", "neon"])
@pytest.mark.parametrize("name", [*GATES, *OTHERS])
def test_codes_are_all_but_unchanged(name, isa):
    mod = module(lambda x: qnn.Quantize(OUTPUT)((GATES | OTHERS)[name](x)), X)
    assert is_shortened(mod) == (name in GATES)
    apart = np.abs(run(isa, mod, X).astype(int) - reference(mod, X))
    assert apart[: None if name in GATES else -2].max() <= 1 and apart.mean() < 0.004


def test_a_float_result_keeps_its_function():
    assert not is_shortened(module(op.nn.gelu, X))


@pytest.mark.parametrize(("error", "is_relative"), [(2**-8, False), (2**-12, False), (2**-15, True)])
@pytest.mark.parametrize(
    "function", [lambda x: x / (1 + np.exp(-x)), np.vectorize(lambda x: x * math.erfc(-x / 2**0.5) / 2)]
)
def test_the_error_holds_between_the_samples(function, error, is_relative):
    with np.errstate(over="ignore"):
        gate = Gate.of(*(function(side * DISTANCES.astype("float64")) for side in (-1, 1)))
    formula = short_formula(gate, error, is_relative)
    x = np.linspace(-20, 20, 100_001, dtype="float32")
    values = in_numpy(formula, x)
    allowed = error * (np.minimum(np.abs(x), 1) if is_relative else 1) + 2**-22 * np.abs(x)
    assert (np.abs(values - function(x.astype("float64"))) <= 1.02 * allowed).all()
