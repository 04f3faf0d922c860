"""Small modules to tune, and records for them."""

import functools

import numpy as np
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from bridge.targets.registry import backend_for
from bridge.targets.spec import describe, parse_target
from bridge.targets.tuning.apply import shape_key
from bridge.targets.tuning.records import CHOSEN, Record
from bridge.targets.tuning.tasks import find_tasks
from tests.harness import module, random_codes

HASWELL = "llvm -mcpu=haswell"
X = ((np.arange(40 * 64).reshape(40, 64) * 11 % 256 - 128) / 16).astype("float32")


def _layer(codes, depth, units, zero_point):
    weights = (np.arange(units * depth).reshape(units, depth) ** 2 % 251 - 125).astype("int8")
    accumulators = qnn.Dense(zero_point, np.array(0, "int32"))(codes, qnn.constant(weights))
    return qnn.Requantize(
        np.array(2**-11, "float32"), np.array(0, "float32"), 1, Quantization.of(0.5, zero_point)
    )(accumulators)


@functools.cache
def chain(zero_point=128):
    """Three dense layers of one shape, the first with a prologue, and a small one of another."""

    def network(x):
        codes = qnn.Quantize(Quantization.of(1 / 16, zero_point))(x)
        for _ in range(3):
            codes = _layer(codes, 64, 64, zero_point)
        return _layer(relax.op.strided_slice(codes, [0], [0], [3]), 64, 10, zero_point)

    return module(network, X)


def convolution(size, channels, outputs, stride=1):
    rng = np.random.default_rng(0)
    op = qnn.Conv2d(7, np.array(0, "int32"), (stride, stride), (1,) * 4, (1, 1), 1)
    weights = qnn.constant(random_codes(rng, (outputs, channels, 3, 3), "int8"))
    return lambda x: op(x, weights), random_codes(rng, (1, channels, size, size), "uint8")


def backend_of(target):
    return backend_for(parse_target(target))


def tasks_of(mod, target=HASWELL):
    return find_tasks(pipeline.plan(mod, backend_of(target)))[0]


def record_for(task, tiling, target=HASWELL, outcome=CHOSEN):
    return Record(describe(parse_target(target)), task.op, shape_key(task.space), tiling, outcome)
