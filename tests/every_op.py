"""Each registered op, alone, with inputs."""

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests import blocks
from tests.halves import narrowed
from tests.harness import epilogue, module, ops, random_codes, reference

_RNG = np.random.default_rng(0)
_ZERO, _BYTES, _SIGNED = np.array(0), Quantization.of(1 / 32, 120), Quantization.of(0.05, -3, "int8")
REALS = (_RNG.integers(-300, 300, (9, 96)) / 64).astype("float32")
CODES, VOLUME = random_codes(_RNG, (9, 96), "uint8"), random_codes(_RNG, (1, 8, 3, 4, 5), "uint8")
SUMS, SCALE = _RNG.integers(-9000, 9000, (9, 96), "int32"), np.full((9, 1), 0.04, "float32")
NIBBLES, IN_BLOCKS = blocks.block_weights(_RNG, (21, 96), 32, zeros="whole")


def _with_weights(op, *shape):
    weights = random_codes(_RNG, shape, "int8")
    return lambda x: op(x, qnn.constant(weights))


CASES = [
    (qnn.Quantize(_BYTES), REALS),
    (qnn.Dequantize(_BYTES), CODES),
    (epilogue(_RNG, SUMS, 1, "int8"), SUMS),
    (qnn.Add(_BYTES, _BYTES, _SIGNED), CODES, CODES[::-1]),
    (qnn.Mul(_BYTES, _BYTES, _SIGNED), CODES, CODES[::-1]),
    (qnn.Lookup(random_codes(_RNG, 256, "int8")), CODES),
    (qnn.ChooseParams(0, 255), REALS),
    (qnn.DynamicQuantize("int8", -128, 127), REALS, SCALE, np.float32([3])),
    (qnn.DynamicDequantize(), CODES, SCALE, np.float32([3])),
    (_with_weights(qnn.Dense(7, _ZERO), 21, 96), CODES),
    (qnn.BatchMatmul(7, 200), CODES[None], CODES.T[None]),
    (_with_weights(qnn.Conv2d(9, _ZERO, (1, 1), (1,) * 4, (1, 1)), 5, 8, 3, 3), VOLUME[:, :, 0]),
    (_with_weights(qnn.Conv3d(9, _ZERO, (1, 1, 1), (1,) * 6, (1, 1, 1)), 5, 8, 2, 2, 2), VOLUME),
    (lambda x: qnn.BlockDense(IN_BLOCKS)(x, qnn.constant(NIBBLES)), REALS),
    (qnn.BlockDequantize(IN_BLOCKS), NIBBLES),
    (qnn.Narrow("bfloat16"), REALS / 7),
    (qnn.Widen("float16"), narrowed(REALS / 7, "float16")),
    (qnn.EmbeddingBag(), REALS, np.array([8, 0, 3, 3]), np.array([0, 1, 1]), np.array([1, 0, 3])),
    (qnn.Put(0), CODES, np.array([4, 0, 4]), CODES[6:]),
]


def check(run):
    """`run` takes a module and its inputs."""
    inputs = [np.ascontiguousarray(x) for _, *given in CASES for x in given]

    def every_op(*values):
        rest = iter(values)
        return tuple(function(*(next(rest) for _ in given)) for function, *given in CASES)

    mod = module(every_op, *inputs)
    found = run(mod, inputs)
    for name, result, expected in zip(ops(mod), found, reference(mod, *inputs), strict=True):
        assert (result.dtype, result.shape, result.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        ), name
