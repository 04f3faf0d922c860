"""ONNX's own attention op and ONNX Runtime's each become one kernel."""

import numpy as np
import pytest

import bridge
from tests.onnx_source.graphs import MICROSOFT, Fed, imported, one_op, theirs

RNG = np.random.default_rng(0)


def fed(*shape):
    return Fed(RNG.normal(size=shape).astype("float32"))


PADDING, BIAS = Fed((np.arange(70) < [[70], [9]]).astype("int32")), RNG.normal(size=3 * 16).astype("float32")
OPS = [
    one_op("Attention", fed(2, 4, 70, 8), fed(2, 2, 70, 8), fed(2, 2, 70, 5), opset=23, is_causal=1),
    one_op(
        "Attention",
        fed(2, 9, 16),
        fed(2, 70, 16),
        fed(2, 70, 16),
        fed(9, 70),
        opset=23,
        q_num_heads=2,
        kv_num_heads=2,
        softcap=2.0,
    ),
    one_op(
        f"{MICROSOFT}.Attention",
        fed(2, 70, 6),
        RNG.normal(0, 0.3, (6, 48)).astype("float32"),
        BIAS,
        PADDING,
        num_heads=2,
    ),
    one_op(
        f"{MICROSOFT}.MultiHeadAttention",
        fed(2, 9, 16),
        fed(2, 70, 16),
        fed(2, 70, 16),
        BIAS,
        PADDING,
        fed(1, 2, 9, 70),
        num_heads=2,
    ),
    one_op(
        f"{MICROSOFT}.MultiHeadAttention",
        fed(2, 70, 16),
        fed(2, 70, 16),
        fed(2, 70, 8),
        num_heads=2,
        unidirectional=1,
    ),
]


@pytest.mark.parametrize(("model", "feed"), OPS)
def test_it_is_fused(model, feed):
    compiled = bridge.compile(imported(model))
    assert sum(launch.kernel.startswith("attention") for launch in compiled.manifest.launches) == 1
    np.testing.assert_allclose(compiled(**feed), theirs(model, feed)[0], atol=2e-5)
