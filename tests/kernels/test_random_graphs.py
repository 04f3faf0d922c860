"""Random mixtures of views and kernels, against TVM's own loops. They try layout and fusion together."""

import math

import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests.harness import ARM, module, random_codes, run, run_plainly

op, nn = relax.op, relax.op.nn
GIVEN = Quantization.of(0.25, 128)


class Walk:
    """Every value is codes, and every step is exact, so results must be equal."""

    def __init__(self, rng, start):
        self.rng, self.builder, self.values = rng, relax.BlockBuilder.current(), [start]

    def step(self):
        x = self.values[-1] if self.rng.random() < 0.8 else self.values[self.rng.integers(len(self.values))]
        shape = qnn.Type.of(x).shape
        moves = [
            self.permute,
            self.reshape,
            self.slice,
            self.table,
            self.add,
            self.concat,
            self.repeat,
            self.take,
        ]
        moves += [self.dense, self.matmul, self.reduce] if len(shape) > 1 else []
        moves += [self.conv, self.conv, self.pool] if len(shape) == 4 else []
        result = self.builder.emit(moves[self.rng.integers(len(moves))](x, shape))
        if math.prod(qnn.Type.of(result).shape) < 100_000:
            self.values.append(result)

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def rounded(self, accumulators, depth):
        scale = np.array(0.25 / 100 / math.sqrt(depth), "float32")
        return qnn.Requantize(scale, np.array(0, "float32"), 0, GIVEN)(accumulators)

    def permute(self, x, shape):
        return op.permute_dims(x, self.rng.permutation(len(shape)).tolist())

    def reshape(self, x, shape):
        size, extents = math.prod(shape), []
        for _ in range(self.rng.choice([0, 1, 2, 3, 3])):
            extents.append(int(self.rng.choice([n for n in range(1, 100) if size % n == 0])))
            size //= extents[-1]
        return op.reshape(x, self.rng.permutation([*extents, size]).tolist())

    def slice(self, x, shape):
        axis = self.axis(shape)
        start = int(self.rng.integers(shape[axis] // 3 + 1))
        return op.strided_slice(
            x, [axis], [start], [shape[axis] - start // 2], [int(self.rng.choice([1, 1, 2]))]
        )

    def table(self, x, shape):
        return qnn.Lookup(self.rng.permutation(256).astype("uint8"))(x)

    def add(self, x, shape):
        alike = [value for value in self.values if qnn.Type.of(value).shape == shape]
        smaller = random_codes(self.rng, [n if self.rng.random() < 0.5 else 1 for n in shape], "uint8")
        other = alike[0] if len(alike) > 1 else qnn.constant(smaller)
        return qnn.Add(GIVEN, GIVEN, Quantization.of(0.37, 128))(x, other)

    def concat(self, x, shape):
        return op.concat([x, self.table(x, shape)], self.axis(shape))

    def repeat(self, x, shape):
        axis = self.axis(shape)
        spread = op.broadcast_to(op.expand_dims(x, axis + 1), [*shape[: axis + 1], 2, *shape[axis + 1 :]])
        return op.reshape(spread, [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]])

    def take(self, x, shape):
        axis = self.axis(shape)
        return op.take(
            x, qnn.constant(self.rng.integers(0, shape[axis], min(shape[axis] + 1, 40))), axis, "clip"
        )

    def reduce(self, x, shape):
        peak = op.max(qnn.Dequantize(GIVEN)(x), [self.axis(shape)], keepdims=bool(self.rng.integers(2)))
        return qnn.Quantize(GIVEN)(peak)

    def dense(self, x, shape):
        weight = random_codes(self.rng, (self.rng.choice([5, 16, 48, 70]), shape[-1]), "int8")
        accumulators = qnn.Dense(128, np.array(0))(
            op.reshape(x, [math.prod(shape[:-1]), shape[-1]]), qnn.constant(weight)
        )
        return op.reshape(self.rounded(accumulators, shape[-1]), [*shape[:-1], len(weight)])

    def matmul(self, x, shape):
        swapped = op.permute_dims(x, [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        operands = (x, swapped) if shape[-2] < shape[-1] else (swapped, x)
        return self.rounded(qnn.BatchMatmul(128, 120)(*operands), 9 * max(shape[-2:]))

    def conv(self, x, shape):
        size, stride = int(self.rng.choice([1, 3])), int(self.rng.choice([1, 2]))
        groups, outputs = (
            (shape[1], shape[1]) if self.rng.random() < 0.3 else (1, self.rng.choice([3, 16, 40]))
        )
        weight = random_codes(self.rng, (outputs, shape[1] // groups, size, size), "int8")
        conv = qnn.Conv2d(128, np.array(0), (stride, stride), (size // 2,) * 4, (1, 1), groups)
        return self.rounded(conv(x, qnn.constant(weight)), weight[0].size)

    def pool(self, x, shape):
        return nn.max_pool2d(x, (3, 3), (1, 2), (1, 1))


def check(seed, isa):
    rng = np.random.default_rng(seed)
    data = 12 * rng.standard_normal(rng.choice([1, 2, 3, 4, 6, 16, 17, 32], 4), "float32")

    def network(x):
        walk = Walk(rng, relax.BlockBuilder.current().emit(qnn.Quantize(GIVEN)(x)))
        for _ in range(10):
            walk.step()
        return qnn.Dequantize(GIVEN)(walk.values[-1]), walk.values[len(walk.values) // 2]

    mod = module(network, data)
    for ours, plain in zip(run(isa, mod, data), run_plainly(mod, data), strict=True):
        np.testing.assert_array_equal(ours, plain, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_a_sample(seed):
    check(seed, ["vbmi", "avx2"][seed % 2])


@pytest.mark.parametrize("isa", ARM)
@pytest.mark.parametrize("seed", range(10))
def test_a_sample_on_arm(seed, isa):
    check(seed, isa)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 300))
def test_many(seed):
    check(seed, ["vbmi", "avx2", *ARM][seed % 5])
