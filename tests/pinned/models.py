"""The modules behind the pinned files. Never write those files again."""

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.attributes import CONDITIONS
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.sizes import axis
from tests.harness import module
from tests.kernels.open_harness import open_module

CODES = Quantization.of(1 / 8, 60)
ZERO = np.array(0, "int32")


def pattern(shape, spread):
    """Numbers in -spread..spread that no change to NumPy's generators can alter."""
    return ((np.arange(np.prod(shape)) ** 2 % 1009 * 7) % (2 * spread + 1) - spread).reshape(shape)


def _weights(*shape):
    return qnn.constant(pattern(shape, 20).astype("int8"))


def _requantize(accumulators, shift, axis=1):
    return qnn.Requantize(np.array(2.0**-shift, "float32"), np.array(0, "float32"), axis, CODES)(accumulators)


def _conv(codes, weights, stride=1, groups=1):
    return qnn.Conv2d(60, ZERO, (stride, stride), (1,) * 4, (1, 1), groups)(codes, weights)


IMAGE = (pattern((1, 3, 24, 24), 50) / 8).astype("float32")


def network():
    """Has each kind of integer kernel. On AVX2 some of them start threads and take a workspace."""

    def body(x):
        stem = _requantize(_conv(qnn.Quantize(CODES)(x), _weights(32, 3, 3, 3)), 10)
        wide = _requantize(_conv(stem, _weights(32, 32, 3, 3)), 11)
        depthwise = _requantize(
            _conv(qnn.Add(CODES, CODES, CODES)(stem, wide), _weights(32, 1, 3, 3), 2, 32), 9
        )
        mapped = qnn.Lookup((np.arange(256) * 3 % 128).astype("uint8"))(depthwise)
        rows = relax.op.permute_dims(relax.op.reshape(mapped, (32, 144)))
        hidden = _requantize(qnn.Dense(60, ZERO)(rows, _weights(16, 32)), 10)
        scores = qnn.BatchMatmul(60, 60)(relax.op.permute_dims(hidden), hidden)
        return qnn.Dequantize(Quantization.of(1 / 64, 0, "int32"))(scores)

    return module(body, IMAGE)


def small_images():
    """Has the products that `network` lacks: those for small images, and one that is summed in 16 bits."""

    def body(x):
        patches = _requantize(_conv(qnn.Quantize(CODES)(x), _weights(64, 32, 3, 3)), 11)
        halved = relax.op.strided_slice(patches, [2, 3], [0, 0], [14, 14], [2, 2])
        return _requantize(_conv(halved, _weights(64, 64, 3, 3)), 11)

    return module(body, FEATURES)


FEATURES = (pattern((1, 32, 14, 14), 50) / 8).astype("float32")


def open_rows():
    """A dense layer whose result has twice as many rows as its input, of which there may be up to 500."""

    def body(emit, x):
        doubled = emit(relax.op.concat([x, relax.op.negative(x)], 0))
        return qnn.Dense(60, ZERO)(qnn.Quantize(CODES)(doubled), _weights(40, 24))

    mod = open_module(body, ((ROWS, 24), "float32"))
    CONDITIONS.set(mod, [at_least(500, ROWS)._replace(reason="the test").to_json()])
    return mod


ROWS = axis("rows")
