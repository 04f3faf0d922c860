import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import bridge
from bridge.runtime.arrays import Port
from tests.runtime.modules import X, dense, dense_answer, module, pair

A, B = np.float32([1, 2, 3]), np.float32([10, 20, 40])


def shifted(array, offset):
    """A copy that starts `offset` bytes past a 64-byte boundary."""
    memory = np.zeros(array.nbytes + 128, "uint8")
    start = -memory.ctypes.data % 64 + offset
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Foreign:
    """A tensor of some other library, which speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


AWKWARD = {
    "fortran": lambda: np.asfortranarray(X),
    "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda: X[::-1].copy()[::-1],
    "element-aligned": lambda: shifted(X, 4),
    "byte-aligned": lambda: shifted(X, 1),
    "read-only": lambda: read_only(X),
    "big-endian": lambda: X.astype(">f4"),
    "foreign": lambda: Foreign(X),
    "torch transposed": lambda: torch.tensor(X.T.copy()).T,
    "torch element-aligned": lambda: torch.tensor(np.append(np.float32(0), X))[1:].view(X.shape),
    "torch with grad": lambda: torch.tensor(X, requires_grad=True),
    "torch parameter": lambda: torch.nn.Parameter(torch.tensor(X)),
    "torch sparse": lambda: torch.tensor(X).to_sparse(),
    "torch quantized": lambda: torch.quantize_per_tensor(torch.tensor(X), 1 / 16, 128, torch.quint8),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_inputs_give_the_clean_result(name):
    result = dense()(AWKWARD[name]())
    assert type(result) is (torch.Tensor if name.startswith("torch") else np.ndarray)
    np.testing.assert_array_equal(result, dense_answer(X))


@pytest.mark.filterwarnings("ignore:.*portable")
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
def test_float_kernels_take_any_element_aligned_input(target):
    mod = module({"x": (X.shape, "float32")}, lambda x: (x * x, relax.op.cumsum(x, 0), relax.op.flip(x, 0)))
    compiled = bridge.compile(mod, target)
    for offset in (0, 4, 16, 32):
        np.testing.assert_array_equal(compiled(shifted(X, offset)), (X * X, X.cumsum(0), X[::-1]))


def test_a_tvm_tensor_gives_a_tvm_tensor():
    np.testing.assert_array_equal(dense()(tvm.runtime.tensor(X)).numpy(), dense_answer(X))


@pytest.mark.parametrize("value", [shifted(X, 4), torch.tensor(X)])
def test_plain_inputs_are_not_copied(value):
    assert Port(dense().inputs[0]).on_host(value) is value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (X[:4], r"'x' has the shape \[4, 64\].*\[5, 64\]"),
        (X[None], "shape"),
        (torch.tensor(X).T, "shape"),
        (X.astype("float64"), "dtype float64.*takes float32"),
        (X.astype("int32"), "dtype int32"),
        (X.astype(object), "dtype object"),
        (torch.tensor(X).bfloat16(), "dtype bfloat16"),
        (torch.empty(5, 64, device="meta"), "device meta"),
        (np.ma.masked_less(X, 0), "masked"),
        (X.tolist(), "is a list"),
        (None, "is a NoneType"),
    ],
)
def test_wrong_inputs_are_refused_and_leave_the_model_usable(value, message):
    with pytest.raises(bridge.InputError, match=message):
        dense()(value)
    np.testing.assert_array_equal(dense()(X), dense_answer(X))


def test_nan_is_the_zero_point_and_infinities_saturate():
    odd, plain = X.copy(), X.copy()
    odd[0, :3], plain[0, :3] = [np.nan, np.inf, -np.inf], [0, 127 / 16, -8]
    np.testing.assert_array_equal(dense()(odd), dense_answer(plain))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_inputs_by_name_and_outputs_in_the_models_structure(kind):
    a, b = kind(A), kind(B)
    for result in (pair()(a, b), pair()(a, self=b), pair()(**{"self": b, "a b": a})):
        assert list(result) == ["less", "more"] and result["more"][0] is None
        assert type(result["less"]) is type(result["more"][1].product) is type(a)
        assert result["less"].tolist() == [-9, -18, -37]
        assert result["more"][1].product.tolist() == [10, 40, 120]


def test_the_first_input_decides_the_kind_of_the_outputs():
    assert type(pair()(A, torch.tensor(B))["less"]) is np.ndarray
    assert type(pair()(torch.tensor(A), B)["less"]) is torch.Tensor


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((A,), {}, "'self' is missing"),
        ((A, A, A), {}, "Got 3 inputs"),
        ((A,), {"b": B}, "no input named 'b'"),
        ((A, B), {"self": B}, "'self' was given twice"),
    ],
)
def test_wrong_names_are_refused(args, named, message):
    with pytest.raises(bridge.InputError, match=f"{message}.*takes 'a b' float32"):
        pair()(*args, **named)


def test_scalars_integers_and_booleans():
    inputs = {"limit": ((), "int64"), "ids": ((3,), "int64")}
    compiled = bridge.compile(module(inputs, lambda limit, ids: (relax.op.less(ids, limit),)))
    for limit in (2, np.int64(2), np.array(2), torch.tensor(2)):
        [result] = compiled(limit, np.arange(3))
        assert result.tolist() == [True, True, False]
    with pytest.raises(bridge.InputError, match="is a float"):
        compiled(2.5, np.arange(3))


@pytest.mark.parametrize("threads", [1, None])
def test_an_index_out_of_range_is_an_input_error(threads):
    lookup = module({"ids": ((2,), "int64")}, lambda ids: relax.op.take(relax.const(X), ids, axis=0))
    compiled = bridge.compile(lookup, threads=threads)
    for index in (5, -6, 1 << 40):
        with pytest.raises(bridge.InputError, match="out of range"):
            compiled(np.array([0, index]))
    np.testing.assert_array_equal(compiled(np.array([4, 0])), X[[4, 0]])


def test_a_later_call_never_overwrites_a_result():
    inputs = [X * scale for scale in (1, -1, 0.5, 0.25)]
    results = [dense()(tensor) for tensor in inputs]
    for result, tensor in zip(results, inputs, strict=True):
        np.testing.assert_array_equal(result, dense_answer(tensor))
        assert result.flags.writeable


@pytest.mark.filterwarnings("ignore:.*portable")
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
def test_outputs_share_no_memory_with_inputs_or_constants(target):
    mod = module({"x": ((3,), "float32")}, lambda x: (x, relax.op.reshape(x, (3, 1)), relax.const(B)))
    compiled, x = bridge.compile(mod, target), shifted(A, 4)
    same, view, constant = compiled(x)
    x[:] = 0
    constant[:] = 0
    assert same.tolist() == view[:, 0].tolist() == A.tolist()
    assert compiled(x)[2].tolist() == B.tolist()


def test_fresh_outputs_reuse_pooled_memory():
    x = np.ones((1024, 1024), "float32")
    compiled = bridge.compile(module({"x": (x.shape, "float32")}, lambda x: x + x), threads=1)
    faults = []
    for _ in range(24):
        compiled(x)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
    assert faults[-1] - faults[3] < 20


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_memory_stays_flat_over_100_000_calls(kind):
    def resident_bytes_after(calls):
        for _ in range(calls):
            compiled(x)
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    compiled, x = pickle.loads(pickle.dumps(dense())), kind(X)
    compiled.threads = 1
    before = resident_bytes_after(1000)
    assert resident_bytes_after(100_000) - before < 1 << 20


def test_benchmark_summarizes_calls():
    for inputs in (None, X, (X,), {"x": X}):
        timing = dense().benchmark(inputs, seconds=0.005, warmup=0)
        assert timing.calls >= 10
        assert 0 < timing.min_ms <= timing.median_ms <= timing.p90_ms <= timing.p99_ms <= timing.max_ms
        assert timing.calls_per_second == pytest.approx(1000 / timing.mean_ms)
    with pytest.raises(bridge.InputError, match="shape"):
        dense().benchmark(X[:1])
    with pytest.raises(bridge.InputError, match="positive"):
        dense().benchmark(seconds=float("nan"))


def test_compile_refuses_what_is_not_a_module():
    with pytest.raises(bridge.InputError, match=r"from_pytorch_quantized.*Linear"):
        bridge.compile(torch.nn.Linear(1, 1))
