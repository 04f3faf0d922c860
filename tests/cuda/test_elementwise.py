import numpy as np
import pytest
import torch
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.quantization import Quantization
from tests.cuda.harness import artifact, check_exact, run
from tests.harness import module, random_codes, random_parameters
from tests.kernels.test_pointwise import FUNCTIONS, VIEWS

op = relax.op


def test_quantize_rounds_ties_to_even_and_defines_nan_and_infinity(card):
    data = np.array([0.25, 0.75, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, np.nan] * 4, "float32")
    (codes,) = run(card, qnn.Quantize(Quantization.of(0.5, 11, "int8", low=-127)), data)
    assert codes.tolist() == [11, 13, 11, 9, 127, -127, 127, -127, 11] * 4


def test_subnormal_numbers_are_kept(card):
    tiny = np.finfo("float32").tiny
    check_exact(card, qnn.Quantize(Quantization.of(tiny, 5)), np.array([0.75, -0.75, 0.25], "float32") * tiny)


@pytest.mark.parametrize(("axis", "dtype"), [(0, "uint8"), (2, "int8"), (1, "int16"), (2, "uint16")])
def test_per_channel_round_trip_through_memory(card, axis, dtype):
    rng = np.random.default_rng(axis)
    data = rng.standard_normal((3, 5, 36), "float32")
    count, step = data.shape[axis], 3 / np.iinfo(dtype).max
    given = Quantization.of(rng.uniform(step, 2 * step, count), rng.integers(10, 50, count), dtype, axis)
    check_exact(card, qnn.Quantize(given), data, kernels=["elementwise"])
    check_exact(card, qnn.Dequantize(given), random_codes(rng, data.shape, dtype), kernels=["elementwise"])


@pytest.mark.parametrize("kind", [qnn.Add, qnn.Mul])
def test_every_pair_of_codes(card, kind):
    rng = np.random.default_rng(1)
    sides = random_parameters(rng, "uint8"), random_parameters(rng, "int8")
    binary = kind(*sides, random_parameters(rng, "uint8", 0.1 if kind is qnn.Add else 0.3))
    check_exact(card, binary, qnn.all_codes("uint8")[:, None], qnn.all_codes("int8"))


@pytest.mark.parametrize(("keys", "entries", "size"), [("uint8", "int8", 304), ("int8", "float32", 301)])
def test_lookup(card, keys, entries, size):
    rng = np.random.default_rng(0)
    table = rng.standard_normal(256, "float32") if entries == "float32" else random_codes(rng, 256, entries)
    check_exact(card, qnn.Lookup(table), np.resize(qnn.all_codes(keys), size))


@pytest.mark.parametrize("shape", [(7, 45), (3, 12004)])
def test_dynamic_quantization(card, shape):
    data = np.random.default_rng(0).standard_normal(shape, "float32") + 1
    data[0, 0], data[-1, -1] = np.nan, 7

    def network(x):
        chosen = qnn.scale_and_zero_point(qnn.ChooseParams(0, 127)(x))
        return qnn.DynamicDequantize()(qnn.DynamicQuantize("uint8", 0, 255)(x, *chosen), *chosen)

    check_exact(card, network, data)


@pytest.mark.parametrize("view", VIEWS)
def test_views(card, view):
    data = np.random.default_rng(0).standard_normal((3, 21, 36), "float32")
    check_exact(card, lambda x: qnn.Quantize(Quantization.of(0.03, 128))(VIEWS[view](x)), data)


def test_float_functions(card):
    sizes = np.concatenate([np.geomspace(1e-30, 1e9, 500), np.linspace(0, 10, 500), [np.inf, np.nan]])
    data = np.concatenate([sizes, -sizes]).astype("float32")
    results = run(card, lambda x: tuple(getattr(op, name)(x) for name in FUNCTIONS), data)
    for name, result in zip(FUNCTIONS, results, strict=True):
        expected = getattr(torch, name)(torch.tensor(data).double()).float().numpy()
        np.testing.assert_allclose(result, expected, rtol=6e-7, atol=1e-37, err_msg=name)


def test_masks_integers_and_nan(card):
    data, ids = np.array([[-1, np.nan, 2, 0]] * 7, "float32"), np.arange(-2, 5)[:, None]
    given = np.arange(28).reshape(7, 4) % 3 == 0

    def network(x, i, m):
        mask = op.logical_or(op.greater(i, relax.const(2, "int64")), m)
        return (
            op.where(mask, op.nn.relu(x), op.astype(i, "float32")),
            mask,
            op.floor_divide(i, relax.const(3, "int64")),
        )

    result, mask, thirds = run(card, network, data, ids, given)
    np.testing.assert_array_equal(result, np.where((ids > 2) | given, np.maximum(data, 0), ids))
    np.testing.assert_array_equal(mask, (ids > 2) | given, strict=True)
    np.testing.assert_array_equal(thirds, ids // 3, strict=True)


def test_negative_integers_divide_towards_zero(card):
    check_exact(card, lambda x: op.divide(x, relax.const(4, "int32")), np.arange(-9, 9, dtype="int32"))


def test_narrow_integers_wrap(card):
    codes = qnn.all_codes("int8")
    check_exact(card, lambda x: op.astype(op.astype(op.add(x, x), "uint8"), "int32"), codes)


@pytest.mark.parametrize(("shape", "axis"), [((11, 70), 0), ((11,), None)])
def test_take_reports_an_index_out_of_range(card, shape, axis):
    table, ids = np.random.default_rng(0).standard_normal(shape, "float32"), np.array([[10, 0], [3, 3]])
    packed = artifact(module(lambda i: op.take(qnn.constant(table), i, axis), ids))
    np.testing.assert_array_equal(card.run(packed, [ids]).outputs[0], table.take(ids, axis))
    for wrong in (ids + 1, ids - 1, ids + 2**32):
        with pytest.raises(InputError, match="out of range"):
            card.run(packed, [wrong])


def test_an_integer_division_by_zero_says_so(card):
    a, b = np.int32([7, -(2**31), -9]), np.int32([2, -1, 4])
    packed = artifact(module(op.floor_divide, a, b))
    assert card.run(packed, [a, b]).outputs[0].tolist() == [3, -(2**31), -3]
    with pytest.raises(InputError, match="division by zero"):
        card.run(packed, [a, b - 2])
