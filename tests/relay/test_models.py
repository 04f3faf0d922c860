"""Whole models, compiled and run by TVM 0.19."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import bridge
from benchmarks import workloads
from bridge.cli import main
from bridge.relay_ops.ir.graph import Graph
from tests.onnx_source.graphs import theirs
from tests.onnx_source.test_networks import small


def imported(name):
    model, inputs = workloads.workload(name)
    model = model[:1] if name == "encoder" else model
    quantized = workloads.best_pytorch_int8(name, model, inputs)
    return bridge.from_pytorch_quantized(quantized, inputs), model, quantized, inputs


def ops_in(text):
    return re.findall(r"^  %\d+ = ([\w.]+)\(", text, re.MULTILINE)


@pytest.mark.parametrize("name", ["linear3d", "scores", "axis1"])
def test_single_products_are_within_one_step_of_ours(name, old_tvm):
    mod, _, _, inputs = imported(name)
    (found,) = old_tvm.run(bridge.to_relay(mod), *inputs)
    steps = np.rint(
        np.abs(found - bridge.compile(mod)(*inputs).numpy()) / Graph(mod).outputs[0].qnn.input.scale
    )
    assert steps.max() <= 1 and (steps == 0).mean() > 0.99


@pytest.mark.parametrize(
    "name", ["siren", *(pytest.param(name, marks=pytest.mark.slow) for name in ("encoder", "resnet18"))]
)
def test_networks_meet_the_bound(name, old_tvm):
    mod, model, quantized, inputs = imported(name)
    (found,) = old_tvm.run(bridge.to_relay(mod), *inputs)
    with torch.no_grad():
        exact, source = model(*inputs).numpy(), quantized(*inputs).numpy()
    assert np.linalg.norm(found - exact) <= 1.2 * np.linalg.norm(source - exact)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_the_rank_3_linear_fails_in_relays_frontend_and_works_through_ours(old_tvm, tmp_path):
    model, inputs = workloads.workload("linear3d")
    quantized, script = workloads.fx(model, inputs), str(tmp_path / "model.pt")
    torch.jit.save(torch.jit.trace(quantized, inputs), script)
    by_relay = ["from_pytorch", str(Path(torch.__file__).parents[1]), script]
    assert old_tvm.ask([*by_relay, (900, 256)]) is None
    assert "900 does not match 256" in old_tvm.ask([*by_relay, (1, 900, 256)])

    options = [
        "--input-shapes",
        "x:[1,900,256]",
        "--output-format",
        "relay",
        "-o",
        str(tmp_path / "model.relay"),
    ]
    assert main(["compile", script, *options]) == 0
    text = (tmp_path / "model.relay").read_text()
    pattern = ["reshape", "qnn.dense", "nn.bias_add", "qnn.requantize", "reshape"]
    assert [name for name in ops_in(text) if name != "clip"] == ["qnn.quantize", *pattern, "qnn.dequantize"]
    (found,) = old_tvm.run(text, *inputs)
    assert np.abs(found - quantized(*inputs).numpy()).max() <= 1.001 * quantized.get_submodule("0").scale


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["static", "dynamic"])
@pytest.mark.parametrize("name", ["cnn", "encoder"])
def test_onnx_models_meet_the_bound(name, flow, old_tvm, tmp_path):
    model, inputs = small(name)
    path, feed = workloads.onnx_int8(model, inputs, tmp_path, flow), workloads.onnx_feed(inputs)
    (found,) = old_tvm.run(bridge.to_relay(bridge.from_onnx_quantized(path)), *inputs, has_floats=True)
    exact, source = theirs(tmp_path / "float.onnx", feed)[0], theirs(path, feed)[0]
    assert np.linalg.norm(found - exact) <= 1.2 * np.linalg.norm(source - exact)
