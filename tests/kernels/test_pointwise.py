import numpy as np
import pytest
import torch
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests.harness import check_exact, each_isa, module, random_codes, random_parameters, run

op = relax.op


@each_isa
def test_quantize_rounds_ties_to_even_and_defines_nan_and_infinity(isa):
    data = np.array([0.25, 0.75, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, np.nan] * 9, "float32")
    quantize = qnn.Quantize(Quantization.of(0.5, 10, "int8", low=-127))
    assert run(isa, module(quantize, data), data).tolist() == [10, 12, 10, 8, 127, -127, 127, -127, 10] * 9


@each_isa
@pytest.mark.parametrize("axis", [0, 2])
def test_per_channel_round_trip(isa, axis):
    rng = np.random.default_rng(axis)
    data = rng.standard_normal((3, 5, 37), "float32")
    count = data.shape[axis]
    given = Quantization.of(rng.uniform(0.01, 0.05, count), rng.integers(100, 150, count), "uint8", axis)
    check_exact(isa, lambda x: qnn.Dequantize(given)(qnn.Quantize(given)(x)), data, launches=1)


@each_isa
@pytest.mark.parametrize("kind", [qnn.Add, qnn.Mul])
def test_every_pair_of_codes(isa, kind):
    rng = np.random.default_rng(len(isa))
    sides = random_parameters(rng, "uint8"), random_parameters(rng, "int8")
    binary = kind(*sides, random_parameters(rng, "uint8", 0.1 if kind is qnn.Add else 0.3))
    check_exact(isa, binary, qnn.all_codes("uint8")[:, None], qnn.all_codes("int8"), launches=1)


@each_isa
@pytest.mark.parametrize(("keys", "entries"), [("uint8", "int8"), ("int8", "uint8"), ("int8", "float32")])
def test_lookup(isa, keys, entries):
    rng = np.random.default_rng(0)
    table = rng.standard_normal(256, "float32") if entries == "float32" else random_codes(rng, 256, entries)
    check_exact(isa, qnn.Lookup(table), np.resize(qnn.all_codes(keys), 301), launches=1)


@each_isa
def test_dynamic_quantization(isa):
    data = np.random.default_rng(0).standard_normal((7, 45), "float32") + 1
    data[0, 0] = np.nan

    def network(x):
        chosen = qnn.scale_and_zero_point(qnn.ChooseParams(0, 127)(x))
        return qnn.DynamicDequantize()(qnn.DynamicQuantize("uint8", 0, 255)(x, *chosen), *chosen)

    check_exact(isa, network, data)


VIEWS = {
    "transpose": lambda x: op.permute_dims(x, [0, 2, 1]),
    "swap outer": lambda x: op.permute_dims(x, [1, 0, 2]),
    "reverse": lambda x: op.permute_dims(x, [2, 1, 0]),
    "slice": lambda x: op.strided_slice(x, [1, 2], [1, 3], [20, 35], [3, 1]),
    "backwards": lambda x: op.strided_slice(x, [2], [30], [2], [-2]),
    "no common split": lambda x: op.permute_dims(
        op.reshape(op.permute_dims(x, [0, 2, 1]), [21, 108]), [1, 0]
    ),
    "broadcast": lambda x: op.broadcast_to(op.reshape(x, [3, 21, 36, 1]), [3, 21, 36, 2]),
    "concat": lambda x: op.concat([x, op.strided_slice(x, [2], [0], [5]), x], 2),
}


@pytest.mark.parametrize("isa", ["vbmi", "avx2"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(isa, view):
    data = np.random.default_rng(0).standard_normal((3, 21, 36), "float32")
    quantize = qnn.Quantize(Quantization.of(0.03, 128))
    check_exact(isa, lambda x: quantize(VIEWS[view](x)), data)


FUNCTIONS = ["exp", "log", "sigmoid", "tanh", "erf", "sin", "cos", "rsqrt", "atan"]


@pytest.mark.parametrize("isa", ["vbmi", "avx2"])
def test_float_functions(isa):
    sizes = np.concatenate([np.geomspace(1e-30, 1e9, 3000), np.linspace(0, 10, 3000), [np.inf, np.nan]])
    data = np.concatenate([sizes, -sizes]).astype("float32")
    results = run(isa, module(lambda x: tuple(getattr(op, name)(x) for name in FUNCTIONS), data), data)
    for name, result in zip(FUNCTIONS, results, strict=True):
        expected = getattr(torch, name)(torch.tensor(data).double()).float().numpy()
        np.testing.assert_allclose(result, expected, rtol=6e-7, atol=1e-37, err_msg=name)


@pytest.mark.parametrize("isa", ["vbmi", "avx2"])
def test_masks_integers_and_nan(isa):
    data = np.array([[-1, np.nan, 2]] * 7, "float32")
    ids = np.arange(7)[:, None]

    def network(x, i):
        mask = op.greater(i, relax.const(2, "int64"))
        return op.where(mask, op.nn.relu(x), op.astype(i, "float32")), mask

    result, mask = run(isa, module(network, data, ids), data, ids)
    np.testing.assert_array_equal(result, np.where(ids > 2, np.maximum(data, 0), ids))
    np.testing.assert_array_equal(mask, ids > 2, strict=True)


@each_isa
def test_ops_whose_options_hash_alike_keep_their_own(isa):
    bounds = [(59, 253), (61, 127)]  # TVM gives these two clips one structural hash.
    data = qnn.all_codes("uint8")
    results = run(isa, module(lambda x: tuple(op.clip(x, *bound) for bound in bounds), data), data)
    np.testing.assert_array_equal(results, [data.clip(*bound) for bound in bounds])
