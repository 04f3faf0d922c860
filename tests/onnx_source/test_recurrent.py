"""ONNX's recurrent layers against ONNX Runtime, with open lengths."""

import numpy as np
import pytest

import bridge
from bridge import pipeline
from tests import harness
from tests.onnx_source.graphs import imported, model_of, node, theirs

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
UNITS = 37


def layer(op_type, steps, batch, has_lengths, is_open=False, **attrs):
    rng, directions = np.random.default_rng(0), 2 if attrs.get("direction") == "bidirectional" else 1
    rows = GATES[op_type] * UNITS
    shapes = {"W": (directions, rows, 5), "R": (directions, rows, UNITS), "B": (directions, 2 * rows)}
    constants = {name: rng.normal(0, 0.15, shape).astype("float32") for name, shape in shapes.items()}
    shapes = {"x": (steps, batch, 5), "h": (directions, batch, UNITS)}
    feed = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    if has_lengths:
        feed["lengths"] = np.arange(steps, steps - 2 * batch, -2, dtype="int32").clip(0)
    outputs = ["y", "last", "cell"][: 2 + (op_type == "LSTM")]
    only = node(
        op_type, ["x", "W", "R", "B", "lengths" * has_lengths, "h"], outputs, hidden_size=UNITS, **attrs
    )
    declared = {"x": ("steps", "batch", 5), "h": (directions, "batch", UNITS), "lengths": ("batch",)}
    return model_of([only], feed, constants, outputs, shapes=declared if is_open else None), feed


CASES = [
    ("LSTM", True, {"direction": "bidirectional"}),
    ("GRU", True, {"direction": "reverse"}),
    ("GRU", False, {"linear_before_reset": 1}),
    ("RNN", False, {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
]


def assert_agree(found, model, feed):
    for ours, expected in zip(found, theirs(model, feed), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5, strict=True)


@pytest.mark.parametrize(("op_type", "has_lengths", "attrs"), CASES)
def test_open_lengths(op_type, has_lengths, attrs):
    model, _ = layer(op_type, 2, 2, has_lengths, True, **attrs)
    compiled = bridge.compile(imported(model))
    for steps, batch in [(1, 1), (4, 3), (300, 8)]:
        feed = layer(op_type, steps, batch, has_lengths, **attrs)[1]
        assert_agree(compiled(**feed), model, feed)


@pytest.mark.parametrize(("op_type", "has_lengths", "attrs"), CASES[:2])
def test_plain_loops_and_unrolling(op_type, has_lengths, attrs):
    model, feed = layer(op_type, 3, 3, has_lengths, **attrs)
    mod = imported(model)
    assert_agree(harness.run_plainly(mod, *feed.values()), model, feed)
    assert_agree(harness.run("avx2", pipeline.UNROLL(mod), *feed.values()), model, feed)


def test_what_is_refused():
    with pytest.raises(bridge.UnsupportedModelError, match="activations are softsign"):
        imported(layer("RNN", 2, 2, False, activations=["Softsign"])[0])
    with pytest.raises(bridge.UnsupportedModelError, match=r"5,000 steps.*part of the sequence"):
        pipeline.UNROLL(imported(layer("RNN", 5000, 1, False)[0]))
