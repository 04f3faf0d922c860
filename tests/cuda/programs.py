"""Small models for the tests of the runtime, with their answers."""

import functools

import numpy as np
from tvm import relax

import bridge
from bridge.relay_ops import qnn, sizes
from tests.harness import module
from tests.kernels.open_harness import open_module
from tests.runtime import test_sessions

op = relax.op
X = np.arange(24, dtype="int64").reshape(4, 6) % 5
SUMS = functools.reduce(np.cumsum, [0, 1] * 3, X)
ORDER = np.array([3, 0, 4, 1, 2])
TABLE = test_sessions.TABLE


def _six_sums(x):
    return functools.reduce(op.cumsum, [0, 1] * 3, x)


@functools.cache
def sums(*archs, is_open=False):
    """Six launches."""
    mod = (
        open_module(lambda emit, x: _six_sums(x), ((sizes.axis("rows"), 6), "int64"))
        if is_open
        else module(_six_sums, X)
    )
    return bridge.compile(mod, [f"cuda -arch=sm_{arch}" for arch in archs or [80]])._artifact


@functools.cache
def gathers():
    """Three gathers, each of which checks its indices, and then `sums`."""

    def body(x):
        for _ in range(3):
            x = op.cumsum(op.reshape(op.take(qnn.constant(ORDER), x, 0), (4, 6, 1)), 2)
        return _six_sums(op.reshape(x, (4, 6)))

    return bridge.compile(module(body, X), "cuda -arch=sm_80")._artifact


@functools.cache
def growing():
    return bridge.compile(test_sessions.module(), "cuda -arch=sm_80")._artifact
