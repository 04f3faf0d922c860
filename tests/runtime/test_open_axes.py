"""One artifact with open axes, through every way to call it."""

import functools
import pickle
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import bridge
from bridge import cli
from bridge.relay_ops.sizes import axis
from tests.c_api.binding import INPUT_ERROR, CallError, Model, tensor
from tests.c_api.conftest import api  # noqa: F401
from tests.harness import can_run
from tests.kernels.open_harness import open_module
from tests.pytorch.flows import rounded

# ruff: noqa: F811
SIZES = [(2, 5), (1, 1), (7, 40), (0, 3), (3, 0), (1, 64)]


class Masked(nn.Module):
    """Its numbers are exact in float32."""

    def __init__(self):
        super().__init__()
        self.weights = (torch.arange(16 * 24.0).view(16, 24) * 37 % 31 - 15) / 8

    def forward(self, x, mask):
        y = torch.matmul(rounded(x), rounded(self.weights)) * mask[..., None]
        return y.sum(1), y.flatten(0, 1)


def inputs(batch, tokens):
    rng = np.random.default_rng(batch)
    return rng.standard_normal((batch, tokens, 16), "float32"), rng.integers(0, 2, (batch, tokens))


@functools.cache
def imported():
    axes = {0: Dim("batch"), 1: Dim("tokens", max=64)}
    return bridge.from_pytorch_quantized(Masked(), inputs(2, 5), dynamic_shapes=(axes, axes))


@functools.cache
def compiled():
    return bridge.compile(imported())


def check(call, sizes=SIZES):
    for size in sizes:
        given = inputs(*size)
        for found, expected in zip(call(*given), Masked()(*map(torch.tensor, given)), strict=True):
            np.testing.assert_array_equal(found, expected.numpy(), strict=True)


def test_specs_name_the_open_axes_and_keep_the_examples_shape():
    model = compiled()
    assert [spec.shape for spec in (*model.inputs, *model.outputs)] == [(2, 5, 16), (2, 5), (2, 24), (10, 24)]
    assert str(model.inputs[0]) == "'x' float32['batch', 'tokens', 16]"
    assert model.outputs[1].axes == ("batch*tokens", "")


def test_it_is_saved_pickled_and_called_from_threads(tmp_path):
    compiled().save(tmp_path / "model.tar")
    model = pickle.loads(pickle.dumps(bridge.load(tmp_path / "model.tar")))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: check(model, SIZES[turn % 3 :]), range(24)))


def test_tvms_virtual_machine_runs_it():
    main = compiled().new_machine()["main"]
    check(lambda *given: compiled().run_flat(given, main))
    with pytest.raises(bridge.InputError, match="'tokens' is 65"):
        compiled().run_flat(inputs(1, 65), main)


def test_a_pickled_module_compiles_for_a_list_of_targets():
    targets = ["llvm -mcpu=x86-64", "llvm -mcpu=haswell"] if can_run("avx2") else ["llvm"]
    check(bridge.compile(pickle.loads(pickle.dumps(imported())), targets))


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        ((1, 65, 16), (1, 65), "'tokens' is 65, but dynamic_shapes needs .*64"),
        ((2, 5, 16), (2, 6), "'tokens' is 5 on axis 1 of input 'x', and 6 on axis 1 of input 'mask'"),
        ((2, 5, 17), (2, 5), r"'x'.*17.*\['batch', 'tokens', 16\]"),
        ((5, 16), (2, 5), "'x'"),
    ],
)
def test_bad_sizes_are_named(x, mask, message):
    with pytest.raises(bridge.InputError, match=message):
        compiled()(np.zeros(x, "float32"), np.zeros(mask, "int64"))
    check(compiled(), SIZES[:1])


def test_an_axis_may_have_any_name():
    name = 'é "; */ \\ %s ??/'
    model = bridge.compile(open_module(lambda emit, x, y: x + y, *[((axis(name),), "float32")] * 2))
    assert model.inputs[0].axes == (name,)
    with pytest.raises(bridge.InputError, match=re.escape(f"'{name}' is 2")):
        model(np.ones(2, "float32"), np.ones(3, "float32"))


def test_what_needs_fixed_shapes_asks_for_them():
    with pytest.raises(bridge.UnsupportedModelError, match=r"Relay.* needs fixed shapes.*'tokens'"):
        bridge.to_relay(imported())


def test_the_c_api(api, tmp_path):
    compiled().save(tmp_path / "model.tar")
    model = Model(api, tmp_path / "model.tar")
    assert model.axes("input", 0) == [b"batch", b"tokens", None]
    assert model.axes("output", 1) == [b"batch*tokens", None]

    def call(x, mask, extra=0):
        shapes_alone = [("x", tensor(x, data=None)), ("mask", tensor(mask, data=None))]
        shapes = [model.output_shape(shapes_alone, index) for index in range(2)]
        results = [np.full((rows + extra, width), np.nan, "float32") for rows, width in shapes]
        model.run([("mask", mask), ("x", x)], [(f"output_{i}", result) for i, result in enumerate(results)])
        return results

    check(call)
    with pytest.raises(CallError, match=rf"^{INPUT_ERROR} .*\[4, 24\], and this call needs float32\[3, 24\]"):
        call(*inputs(3, 2), extra=1)
    with pytest.raises(CallError, match=f"^{INPUT_ERROR} .*'tokens' is 65"):
        call(*inputs(1, 65))
    with pytest.raises(CallError, match=f"^{INPUT_ERROR} .*an index below 2"):
        model.output_shape([], 2)


@pytest.fixture
def tvmc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        assert cli.main(shlex.split(line)) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run


def test_run_benchmark_and_inspect(tvmc):
    compiled().save("model.tar")
    assert "float32[10, 24]" in tvmc("run model.tar")
    assert "float32[21, 24]" in tvmc(
        "run model.tar --input-shapes x:[3,7,16] --profile --print-time -o o"
    ) + tvmc("run model.tar --input-shapes mask:[3,7]")
    np.savez("in.npz", x=inputs(4, 9)[0])
    assert "float32[36, 24]" in tvmc("run model.tar --input in.npz")
    assert "does not fit the model for 'x'" in tvmc("run model.tar --input-shapes x:[3,7,17]", 4)
    assert "median" in tvmc("benchmark model.tar --input-shapes mask:[?,64] --seconds 0.01 --warmup 0.01")
    described = tvmc("inspect model.tar")
    assert "['batch', 'tokens', 16]" in described and "tokens <= 64" in described


def test_compile_inspect_compare_and_tune_take_question_marks(tvmc):
    example, axes = tuple(map(torch.tensor, inputs(2, 5))), {0: Dim("batch"), 1: Dim("tokens")}
    torch.export.save(torch.export.export(Masked(), example, dynamic_shapes=(axes, axes)), "model.pt2")
    source = "model.pt2 --input-shapes 'x:[-1,?,16] mask:[?,?]'"
    assert "3,840" in tvmc(f"inspect {source}")
    np.savez("in.npz", **dict(zip(("x", "mask"), inputs(3, 11), strict=True)))
    tvmc(f"compare {source} -i in.npz")
    records = ""
    if can_run("avx2"):
        assert " m=x[0]*x[1]" in tvmc(f"tune {source} -o records.json --tasks list")
        quick = "--trials 2 --number 1 --repeat 1 --timeout 600 --threads 1"
        assert "2 trials, 0 failed" in tvmc(f"tune {source} -o records.json {quick}")
        records = "--tuning-records records.json"
    assert "cover 1 of 1" * bool(records) in tvmc(f"compile {source} {records} -o model.tar")
    check(bridge.load("model.tar"))
