import numpy as np
import pytest
from tvm import te, topi
from tvm.relax import op

from bridge import UnsupportedModelError
from tests.harness import backend_of, module, run


def order(x, axis, descending):
    """NaN is the largest, and equal elements keep their order."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype"),
    [
        ((1,), 0, 1, "int32"),
        ((9,), -1, 2, "int64"),
        ((3, 33, 2), 1, 7, "float32"),
        ((40, 130), 1, 130, "float64"),
        ((64, 5), 0, 63, "uint8"),
        ((2, 50), 1, 1, "float16"),
    ],
)
def test_every_sort(shape, axis, k, dtype, descending):
    random = np.random.default_rng(0)
    extremes = (
        [np.nan, np.inf, -np.inf, -0.0] if "float" in dtype else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    x = random.choice(np.array([*range(9), *extremes], dtype), shape)

    def sorts(data):
        both = op.topk(data, k, axis, "both", descending, "int64")
        return op.sort(data, axis, descending), op.argsort(data, axis, descending), both[0], both[1]

    indices = order(x, axis, descending)
    values = np.take_along_axis(x, indices, axis)
    expected = [values, indices.astype("int32"), *(whole.take(range(k), axis) for whole in (values, indices))]
    for found, wanted in zip(run("avx2", module(sorts, x), x), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_call_into_tvms_runtime_is_refused():
    data = te.placeholder((4, 5))
    with pytest.raises(UnsupportedModelError, match=r"tvm\.contrib\.sort\.argsort"):
        backend_of("avx2").schedule(te.create_prim_func([data, topi.argsort(data)]))
