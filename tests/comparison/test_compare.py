import io
import json
import re
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization as oq
from torch import nn
from torch.ao import quantization as tq

import bridge
from benchmarks import networks, workloads
from bridge.cli import main
from bridge.comparison import pytorch_source
from tests.onnx_source.graphs import quantize_static

LINEARS = ["first", "second", "third"]


def mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 8)]
    return nn.Sequential(OrderedDict(zip(["first", "relu", "second", "third"], layers, strict=True))).eval()


X = torch.randn(40, 16, generator=torch.Generator().manual_seed(1))


def scripted(model, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(workloads.eager(model, inputs), inputs), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))


def pt2e(model, inputs, **options):
    pytest.importorskip("torchao")
    return workloads.pt2e(model, inputs, **options)


FLOWS = {
    "eager": workloads.eager,
    "fx": workloads.fx,
    "script": scripted,
    "fake-quantized": workloads.fake_quantized_on_axis_1,
    "dynamic": lambda model, _: tq.quantize_dynamic(model, {nn.Linear}),
    "pt2e": pt2e,
    "dynamic pt2e": lambda model, inputs: pt2e(model, inputs, dynamic=True),
}


def onnx_file(flow, folder):
    path = workloads.onnx_int8(mlp(), (X,), folder, "dynamic" if flow == "dynamic" else "static")
    if flow == "operators":
        options = {"quant_format": oq.QuantFormat.QOperator, "activation_type": oq.QuantType.QUInt8}
        quantize_static(folder / "float.onnx", path, {"x0": X.numpy()}, **options)
    return path


def with_wrong_scale(path):
    wrong = onnx.load(path)
    (scale,) = [value for value in wrong.graph.initializer if re.fullmatch(r"second\.w.*_scale", value.name)]
    scale.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(1.2), scale.name)
    )
    return wrong


def products(result):
    return [layer for layer in result.layers if layer.op in ("matmul", "qnn.dense")]


@pytest.mark.parametrize("flow", FLOWS)
def test_every_kind_of_pytorch_model_agrees(flow):
    result = bridge.compare(FLOWS[flow](mlp(), (X,)), X)
    assert result.ok and all(layer.native for layer in result.layers), str(result)
    assert [layer.name.rpartition(".")[2] for layer in products(result)] == LINEARS
    assert min(layer.identical for layer in result.layers) > 0.98
    assert result.outputs[0].relative_error < 0.02


@pytest.mark.parametrize("flow", ["qdq", "operators", "dynamic"])
def test_a_wrong_scale_in_an_onnx_file_is_named(flow, tmp_path):
    path = onnx_file(flow, tmp_path)
    result = bridge.compare(with_wrong_scale(path), X, reference=path)
    assert len(products(result)) == 3
    # The layers after it are fed the source's values, and so still agree.
    assert [layer.name.split("/")[1] for layer in result.layers if layer.max_steps > 1] == ["second"]
    assert result.outputs[0].relative_error > 0.05


@pytest.mark.parametrize("flow", ["eager", "dynamic"])
def test_a_wrong_scale_planted_in_the_import_is_named(flow, monkeypatch):
    to_relax = pytorch_source.to_relax

    def planting(captured):
        for node in captured.module.graph.nodes:
            is_weight = "dequantize" in str(node.target) and node.args[0].op == "get_attr"
            if is_weight and node.meta["layer"].endswith("second"):
                if isinstance(scale := node.args[1], float):
                    node.update_arg(1, scale * 1.2)
                else:
                    getattr(captured.module, scale.target).mul_(1.2)
        return to_relax(captured)

    monkeypatch.setattr(pytorch_source, "to_relax", planting)
    result = bridge.compare(FLOWS[flow](mlp(), (X,)), X)
    assert not result.ok and result.first_disagreement.name.endswith("second")
    assert sum(layer.max_steps > 1 for layer in result.layers) == 1
    assert f"First layer off by more than 1 step: {result.first_disagreement.name}" in str(result)


def test_saturation_counts_clipped_codes_and_not_zeros():
    model = workloads.fx(mlp(), (X,))
    calm, loud = (products(bridge.compare(model, x))[0].saturated for x in (X, X * 20))
    assert calm < 0.01 < loud


def test_a_model_that_pytorch_cannot_run():
    torch.manual_seed(0)
    x = torch.rand(50, 1)
    result = bridge.compare(workloads.eager(networks.siren(), (x,)), x)
    assert result.ok and "cannot run this model: it stops at '1.1'" in result.source
    assert [layer.native for layer in products(result)] == [True, False, False]
    assert "1.2 *" in str(result)


def test_bad_arguments(tmp_path):
    path = onnx_file("qdq", tmp_path)
    for inputs, options, message in [
        ({"z": X}, {}, "takes the inputs"),
        ((X, X), {}, "was given 2"),
        (X.double(), {}, "float64"),
        (X, {"tolerance": float("nan")}, "tolerance"),
        (X, {"reference": workloads.fx(mlp(), (X,))}, "must have the model's layers"),
    ]:
        with pytest.raises(bridge.InputError, match=message):
            bridge.compare(path, inputs, **options)


def test_the_command(tmp_path, capsys):
    path, wrong = onnx_file("qdq", tmp_path), tmp_path / "wrong.onnx"
    onnx.save(with_wrong_scale(path), wrong)
    np.savez(tmp_path / "x.npz", x0=X.numpy())
    inputs = ["--inputs", str(tmp_path / "x.npz")]

    assert main(["compare", str(path), *inputs]) == 0
    table = capsys.readouterr().out
    assert (
        "identical" in table and "/second/Gemm" in table and table.endswith("Every layer is within 1 step.\n")
    )
    assert main(["compare", str(wrong), *inputs, "--json", "--reference", str(path)]) == 1
    assert json.loads(capsys.readouterr().out)["first_disagreement"] == "/second/Gemm"


def test_the_command_on_a_pytorch_file(tmp_path, capsys):
    torch.export.save(bridge.export_quantized(workloads.fx(mlp(), (X,)), X), tmp_path / "model.pt2")
    np.savez(tmp_path / "x.npz", anything=X.numpy())
    assert main(["compare", str(tmp_path / "model.pt2"), "-i", str(tmp_path / "x.npz"), "--json"]) == 0
    assert [layer["op"] for layer in json.loads(capsys.readouterr().out)["layers"]].count("matmul") == 3
