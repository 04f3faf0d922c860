"""Values that test conversions between float32 and the 16-bit floats."""

import numpy as np
import pytest
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn
from tests.harness import module

each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def every_value(dtype):
    return np.arange(2**16, dtype="uint16").view(dtype)


def hard_floats(dtype):
    """Each 16-bit value, each tie between two, their neighbours, and NaNs whose payload rounding would lose."""
    values = every_value(dtype).astype("float32").view("uint32")
    ties = values[:-1] + (values[1:] - values[:-1]) // 2
    edges = np.array([65520, 2.0**-25, 3.4e38, 1e-40, 1e5], "float32").view("uint32")
    centers = np.concatenate([values, ties, edges, edges | 2**31])
    return np.concatenate([centers - 1, centers, centers + 1]).view("float32")


def narrowed(values, dtype):
    with np.errstate(all="ignore"):
        return np.where(np.isnan(values), np.float32("nan"), values).astype(dtype)


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(
            *(side.view(f"u{side.itemsize}") for side in (ours, theirs)), strict=True
        )


def table_module(dtype):
    rng = np.random.default_rng(0)
    table, ids = (
        rng.standard_normal((1500, 37)).astype(dtype).astype("float32"),
        rng.integers(0, 1500, (2, 9)),
    )
    table[ids[0, 0], :3] = -0.0, np.inf, 2.0**-24
    return pipeline.to_qnn(module(lambda ids: relax.op.take(qnn.constant(table), ids, 0), ids)), table, ids
