import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax

from bridge import InputError
from bridge.relay_ops import qnn
from tests.harness import ARM, build_for, execute, loaded, module, random_codes

op, nn = relax.op, relax.op.nn
GAIN = np.linspace(-1, 2, 37, dtype="float32")

CASES = {
    "softmax": (lambda x: nn.softmax(x, -1), lambda x: x.softmax(-1)),
    "softmax over channels": (lambda x: nn.softmax(x, 1), lambda x: x.softmax(1)),
    "log_softmax": (lambda x: nn.log_softmax(x, -1), lambda x: x.log_softmax(-1)),
    "layer_norm": (
        lambda x: nn.layer_norm(x + relax.const(100.0), qnn.constant(GAIN), qnn.constant(-GAIN), [-1]),
        lambda x: F.layer_norm(
            (x + 100).double(), [37], torch.tensor(GAIN).double(), -torch.tensor(GAIN).double()
        ),
    ),
    "row sum": (lambda x: op.sum(x, [2, 3]), lambda x: x.sum((2, 3))),
    "row max": (lambda x: op.max(x, [3], keepdims=True), lambda x: x.amax(3, keepdim=True)),
    "column mean": (lambda x: op.mean(x, [1, 2]), lambda x: x.mean((1, 2))),
    "max pool": (
        lambda x: nn.max_pool2d(x, (3, 2), (2, 3), (1, 1), (1, 1), ceil_mode=True),
        lambda x: F.max_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True),
    ),
    "dilated max pool": (
        lambda x: nn.max_pool2d(x, (3, 3), (1, 1), (1, 1), (2, 2)),
        lambda x: F.max_pool2d(x, 3, 1, 1, 2),
    ),
    "average pool": (
        lambda x: nn.avg_pool2d(x, (3, 4), (2, 2), (1, 1), ceil_mode=True, count_include_pad=True),
        lambda x: F.avg_pool2d(x, (3, 4), 2, 1, ceil_mode=True),
    ),
    "average of the inside": (
        lambda x: nn.avg_pool2d(x, (3, 3), (2, 2), (1, 1), count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    "adaptive pool": (
        lambda x: nn.adaptive_avg_pool2d(x, (4, 5)),
        lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
    ),
    "3-D pool": (
        lambda x: nn.max_pool3d(op.reshape(x, [1, 2, 21, 9, 37]), (2, 2, 2), (2, 2, 2)),
        lambda x: F.max_pool3d(x[None], 2),
    ),
}


@pytest.mark.parametrize("isa", ["vbmi", "avx2", *ARM])
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(isa, name):
    ours, theirs = CASES[name]
    data = np.random.default_rng(0).standard_normal((2, 21, 9, 37), "float32")
    built = build_for(isa, module(ours, data))
    assert not any("TVM" in launch.kernel for launch in built.lowered.launches)
    np.testing.assert_allclose(execute(built, data), theirs(torch.tensor(data)), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("isa", ["vbmi", "avx2", *ARM])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_max_pool_on_codes(isa, dtype):
    data = random_codes(np.random.default_rng(0), (1, 70, 8, 9), dtype)
    built = build_for(isa, module(lambda x: nn.max_pool2d(x, (3, 3), (2, 2), (1, 1)), data))
    np.testing.assert_array_equal(execute(built, data), F.max_pool2d(torch.tensor(data).float(), 3, 2, 1))


@pytest.mark.parametrize("isa", ["vbmi", "avx2", "portable", *ARM])
def test_take_checks_its_indices(isa):
    table, ids = np.random.default_rng(0).standard_normal((11, 70), "float32"), np.array([[10, 0], [3, 3]])
    model = loaded(build_for(isa, module(lambda i: op.take(qnn.constant(table), i, 0), ids)))
    np.testing.assert_array_equal(model(ids), table[ids])
    for wrong in (ids + 1, ids - 1):
        with pytest.raises(InputError, match="out of range"):
            model(wrong)
