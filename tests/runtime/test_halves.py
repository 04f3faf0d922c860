"""Calling a model that takes and returns 16-bit floats."""

import functools
import json

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import bridge
from bridge.cli import main
from bridge.pipeline import to_qnn
from tests.halves import assert_same_bits, each_half
from tests.runtime.modules import X, module
from tests.runtime.test_calling import Foreign, read_only, shifted
from tests.runtime.test_deployment import deployed


@functools.cache
def thirds(dtype):
    def body(x):
        return relax.op.astype(relax.op.astype(x, "float32") / relax.const(3.0), dtype)

    return bridge.compile(to_qnn(module({"x": (X.shape, dtype)}, body)))


def answer(dtype):
    return (X / np.float32(3)).astype(dtype)


@each_half
def test_each_kind_of_array_comes_back_as_its_own(dtype):
    model, x = thirds(dtype), X.astype(dtype)
    tensor = torch.tensor(X).to(getattr(torch, dtype))
    for given in (x, np.asfortranarray(x), shifted(x, 1), read_only(x), Foreign(tensor)):
        assert_same_bits([model(given)], [answer(dtype)])
    for given in (tensor, tensor.T.contiguous().T, torch.nn.Parameter(tensor)):
        torch.testing.assert_close(model(given), (tensor.float() / 3).to(tensor.dtype), rtol=0, atol=0)
    assert_same_bits([model(tvm.runtime.tensor(x)).numpy()], [answer(dtype)])
    assert_same_bits([model.new_machine()["main"](tvm.runtime.tensor(x)).numpy()], [answer(dtype)])
    assert model.benchmark(seconds=0.01, warmup=0).calls


@pytest.mark.parametrize("dtype", ["float16", "uint16", "float32"])
def test_other_dtypes_are_not_taken_for_bfloat16(dtype):
    with pytest.raises(bridge.InputError, match=f"dtype {dtype}, and the model takes bfloat16"):
        thirds("bfloat16")(np.zeros(X.shape, dtype))


def test_the_commands_know_bfloat16(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    thirds("bfloat16").save("model.tar")
    for given in (X, X.astype("bfloat16")):
        np.savez("x.npz", x=given)
        line = "run model.tar -i x.npz -o y.npz --print-top 2 --profile --input-shapes x:[5,64]:bfloat16"
        assert main(line.split()) == 0
        assert_same_bits([np.load("y.npz")["output_0"]], [answer("bfloat16").astype("float32")])
    assert main(["inspect", "model.tar"]) == 0 and "bfloat16" in capsys.readouterr().out
    assert main(["benchmark", "model.tar", "--seconds", "0.01", "--warmup", "0.01", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["calls"]


def test_only_bfloat16_needs_ml_dtypes(tmp_path):
    thirds("float16").save(tmp_path / "model.tar")
    deployed(tmp_path, "model.tar", 0, "tvm", "tvm_ffi", "ml_dtypes")
    thirds("bfloat16").save(tmp_path / "model.tar")
    deployed(tmp_path, "model.tar", 0, "tvm", "tvm_ffi")
    assert "pip install ml_dtypes" in deployed(tmp_path, "model.tar", 4, "tvm", "tvm_ffi", "ml_dtypes")
