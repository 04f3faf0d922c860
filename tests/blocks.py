"""Products with weights in blocks, for the tests of each backend."""

import ml_dtypes
import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization


def block_weights(rng, shape, block, bits=4, dtype="int8", zeros="none", scales="float32"):
    """Codes, with the extremes common, and their parameters. Some scales are negative, and one is zero."""
    low = -(2 ** (bits - 1)) if dtype == "int8" else 0
    high, blocks = low + 2**bits - 1, (shape[0], -(-shape[1] // block))
    codes = np.clip(rng.integers(low - 2, high + 3, shape), low, high).astype(dtype)
    scale = rng.normal(0, 0.02, blocks).astype(getattr(ml_dtypes, scales, scales)).astype("float32")
    scale[-1, -1] = 0
    zero_point = {
        "none": low + 2 ** (bits - 1),
        "one": high,
        "whole": rng.integers(low, high + 1, blocks),
        "fractional": rng.uniform(low - 3, high + 3, blocks),
    }[zeros]
    return codes, Quantization.of(scale, zero_point, dtype, 1, low, high, block)


def operands(rows, units, depth, block, data, own_scales=False, **weights):
    """A function that multiplies, and its inputs."""
    rng = np.random.default_rng([rows, units, depth])
    codes, kernel = block_weights(rng, (units, depth), block, **weights)
    if data == "int8":
        x = np.clip(rng.integers(-150, 150, (rows, depth)), -128, 127).astype("int8")
        x[0, :block], codes[0, :block] = -128, kernel.high  # The largest sum that a block can have.
    else:
        x = rng.normal(0, 1, (rows, depth)).astype("float32")
    scales = [rng.uniform(0.01, 0.1, (rows, kernel.scale.shape[1])).astype("float32")] * own_scales
    return lambda x, *scales: qnn.BlockDense(kernel)(x, qnn.constant(codes), *scales), [x, *scales]


def _case(rows, units, depth, block, data, **options):
    return {"rows": rows, "units": units, "depth": depth, "block": block, "data": data, **options}


CASES = {
    "one row of codes": _case(1, 70, 200, 32, "int8"),
    "rows of codes": _case(15, 83, 1184, 32, "int8", zeros="whole", scales="float16"),
    "rows with scales": _case(9, 20, 150, 16, "int8", own_scales=True, dtype="uint8"),
    "few rows with scales": _case(3, 17, 600, 256, "int8", own_scales=True, zeros="whole", bits=2),
    "bytes, one row": _case(1, 33, 300, 256, "int8", bits=8, zeros="whole", scales="bfloat16"),
    "bytes, odd blocks": _case(8, 40, 65, 13, "int8", bits=8, dtype="uint8", zeros="one"),
    "one row of floats": _case(1, 70, 130, 64, "float32", scales="bfloat16"),
    "rows of floats": _case(15, 83, 100, 20, "float32", zeros="fractional"),
    "few floats": _case(2, 5, 7, 7, "float32", bits=1, zeros="whole"),
    "floats by bytes": _case(7, 40, 300, 192, "float32", bits=8, zeros="one"),
    "one row by bytes": _case(1, 65, 90, 32, "float32", bits=6, dtype="uint8", zeros="fractional"),
}
