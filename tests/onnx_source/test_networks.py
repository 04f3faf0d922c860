"""Whole networks, as ONNX Runtime's quantizer and PyTorch's exporter write them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime import quantization as oq
from torch import nn

import bridge
from benchmarks import networks, workloads
from bridge.relay_ops.ir.graph import Graph
from tests.onnx_source.graphs import (
    assert_agrees,
    assert_meets_the_bound,
    float_products,
    ops_of,
    quantize_static,
)

U8, S8 = oq.QuantType.QUInt8, oq.QuantType.QInt8
FLOWS = {
    "qdq": {"activation_type": U8, "per_channel": True},
    "qdq of int8": {"activation_type": S8},
    "operators": {"quant_format": oq.QuantFormat.QOperator, "activation_type": U8, "per_channel": True},
    "operators of uint8": {
        "quant_format": oq.QuantFormat.QOperator,
        "activation_type": U8,
        "weight_type": U8,
    },
    "dynamic": None,
}


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU6(), nn.MaxPool2d(2))
        self.depthwise, self.gate = nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Conv2d(8, 8, 1)
        self.head = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.AvgPool2d(3), nn.Flatten(), nn.Linear(64, 50)
        )

    def forward(self, x):
        x = self.stem(x)
        y = nn.functional.leaky_relu(self.depthwise(x) + x)
        gate = torch.sigmoid(self.gate(nn.functional.adaptive_avg_pool2d(y, 1)))
        return self.head(torch.cat([y * gate, x], 1))


def small(name):
    torch.manual_seed(0)
    if name == "cnn":
        return SmallCnn().eval(), (torch.randn(4, 3, 16, 16),)
    return networks.EncoderLayer(32, 2, 12, 1).eval(), (torch.randn(1, 12, 32),)


def check(model, inputs, flow, folder):
    plain, quantized, feed = folder / "float.onnx", folder / "int8.onnx", workloads.onnx_feed(inputs)
    torch.onnx.export(model, inputs, plain, input_names=list(feed), dynamo=False, opset_version=17)
    if flow == "dynamic":
        oq.quantize_dynamic(plain, quantized, weight_type=U8, extra_options={"MatMulConstBOnly": False})
    else:
        quantize_static(plain, quantized, feed, **FLOWS[flow])
    mod = bridge.from_onnx_quantized(quantized)
    assert not float_products(mod)
    assert_meets_the_bound(mod, plain, quantized, feed)
    return mod


QUICK = [("cnn", "qdq of int8"), ("cnn", "operators"), ("cnn", "dynamic"), ("encoder", "qdq")]
OTHERS = [(name, flow) for name in ("cnn", "encoder") for flow in FLOWS if (name, flow) not in QUICK]


@pytest.mark.parametrize(
    ("name", "flow"), QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS]
)
def test_small_networks(name, flow, tmp_path):
    mod = check(*small(name), flow, tmp_path)
    products = [node for node in Graph(mod).nodes if node.op in ("qnn.dense", "qnn.conv2d")]
    assert products[0].layer.startswith(("/stem/stem.0/Conv", "/q/MatMul", "/k/MatMul", "/v/MatMul"))


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["qdq", "operators", "dynamic"])
@pytest.mark.parametrize(
    "name", ["linear3d", "siren", "scores", "encoder", "resnet18", "resnet50", "mobilenet_v2"]
)
def test_workloads(name, flow, tmp_path):
    check(*workloads.workload(name), flow, tmp_path)


@pytest.mark.parametrize("flow", ["converted", "fake-quantized"])
def test_what_pytorch_exports(flow, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 40)).eval()
    inputs, tq = (torch.randn(4, 3, 8, 8),), torch.ao.quantization
    if flow == "converted":
        quantized = workloads.eager(model, inputs)
    else:
        quantized = nn.Sequential(tq.QuantStub(), model, tq.DeQuantStub()).train()
        quantized.qconfig = tq.QConfig(
            tq.FakeQuantize.with_args(quant_min=0, quant_max=255), tq.default_per_channel_weight_fake_quant
        )
        quantized = workloads.calibrated(tq.prepare_qat(quantized), inputs).apply(tq.disable_observer).eval()
    feed = workloads.onnx_feed(inputs)
    for source, name in ((model, "float.onnx"), (quantized, "int8.onnx")):
        torch.onnx.export(
            source, inputs, tmp_path / name, input_names=list(feed), dynamo=False, opset_version=17
        )
    mod = bridge.from_onnx_quantized(tmp_path / "int8.onnx")
    assert {"qnn.conv2d", "qnn.dense"} <= set(ops_of(mod)) and not float_products(mod)
    assert_meets_the_bound(mod, tmp_path / "float.onnx", tmp_path / "int8.onnx", feed)


@pytest.mark.slow
def test_a_published_model():
    hub = pytest.importorskip("huggingface_hub")
    plain, quantized = (
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        for name in ("model", "model_quantized")
    )
    ids = np.array([[101, 7592, 2088, 2003, 1037, 3722, 2742, 1012, 102, 0, 0, 0]] * 2)
    feed = {"input_ids": ids, "attention_mask": (ids > 0).astype("int64"), "token_type_ids": ids * 0}
    mod = bridge.from_onnx_quantized(quantized, {"input_ids": ids.shape})
    assert (ops_of(mod).count("qnn.dense"), ops_of(mod).count("nn.layer_norm")) == (36, 13)
    assert_meets_the_bound(mod, plain, quantized, feed)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_lstm(is_quantized, tmp_path):
    torch.manual_seed(0)
    model, x = nn.LSTM(8, 16, bidirectional=True).eval(), torch.randn(2, 3, 8)
    path, feed = tmp_path / "lstm.onnx", {"x": x.numpy()}
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False, opset_version=17)
    if is_quantized:
        oq.quantize_dynamic(path, path, per_channel=True)
    assert ("qnn.dense" in ops_of(assert_agrees(path, feed))) == is_quantized


def test_the_tutorial(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / "from_onnx.py"))
    assert "Every layer is within 1 step." in capsys.readouterr().out
