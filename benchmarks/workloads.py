"""The workloads, and the PyTorch and ONNX Runtime flows that quantize them."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx

from benchmarks import networks
from benchmarks.onnx_files import by_onnxruntime, export, onnx_feed
from bridge.peers import choose_working_engine

choose_working_engine()
Inputs = tuple[Tensor, ...]
PRODUCTS = ["Conv", "Gemm", "MatMul"]
_IMAGE = [(1, 3, 224, 224)]

_RANDOM: dict[str, tuple[Callable[[int], nn.Module], list[Any]]] = {
    "linear3d": (lambda _: nn.Sequential(nn.Linear(256, 256)), [(1, 900, 256)]),
    "siren": (lambda _: networks.siren(), [(16384, 1)]),
    "scores": (lambda _: networks.Scores(), [(64, 3, 49, 32)] * 2),
    "encoder": (
        lambda batch: nn.Sequential(*(networks.EncoderLayer(384, 12, 128, batch) for _ in range(6))),
        [(1, 128, 384)],
    ),
    "resnet18": (lambda _: networks.resnet([2, 2, 2, 2], bottleneck=False), _IMAGE),
    "resnet50": (lambda _: networks.resnet([3, 4, 6, 3], bottleneck=True), _IMAGE),
    "mobilenet_v2": (lambda _: networks.mobilenet_v2(), _IMAGE),
    "axis1": (lambda _: nn.Sequential(nn.Linear(256, 256)), [(900, 256)]),
}


def workload(name: str, batch: int = 1) -> tuple[nn.Module, Inputs]:
    """A float model and its inputs, the same on every call. `batch` multiplies the first dimension."""
    torch.manual_seed(0)
    if name == "distilbert":
        return networks.DistilBert().eval(), networks.DistilBert.tokens(batch, 128)
    make, shapes = _RANDOM[name]
    shapes = [(first * batch, *rest) for first, *rest in shapes]
    inputs = tuple(torch.rand(shape) * 2 - 1 if name == "siren" else torch.randn(shape) for shape in shapes)
    return settle(make(batch), inputs), inputs


def checked_inputs(name: str, inputs: Inputs) -> list[Inputs]:
    """Enough inputs to measure an error on. That of two logits alone varies fiftyfold between similar texts."""
    if name != "distilbert":
        return [tuple(tensor.clone() for tensor in inputs)]
    ids, mask = inputs
    return [(torch.cat([ids[:, :1], ids[:, 1:-1].roll(i, 1), ids[:, -1:]], 1), mask) for i in range(64)]


def settle(model: nn.Module, inputs: Inputs) -> nn.Module:
    """Give batch norms real statistics, so that random weights keep activations alive."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum = 1.0
        nn.init.ones_(norm.bias)  # A milder nonlinearity: rounding noise grows less with depth.
    return calibrated(model.train(), inputs).eval() if norms else model.eval()


def calibrated(model: nn.Module, inputs: Inputs) -> nn.Module:
    with torch.no_grad():
        model(*inputs)
    return model


def fx(model: nn.Module, inputs: Inputs) -> nn.Module:
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), tq.get_default_qconfig_mapping("x86"), inputs)
    return quantize_fx.convert_fx(calibrated(prepared, inputs))


def eager(model: nn.Module, inputs: Inputs) -> nn.Module:
    return tq.convert(calibrated(tq.prepare(_with_stubs(model, tq.get_default_qconfig("x86"))), inputs))


def fake_quantized_on_axis_1(model: nn.Module, inputs: Inputs) -> nn.Module:
    """Weights with a scale for each input channel, which PyTorch cannot convert."""
    weight = tq.default_per_channel_weight_fake_quant.with_args(ch_axis=1)
    prepared = tq.prepare_qat(_with_stubs(model, tq.QConfig(tq.default_fake_quant, weight)).train())
    return calibrated(prepared, inputs).apply(tq.disable_observer).eval()


def _with_stubs(model: nn.Module, qconfig: Any) -> nn.Module:
    wrapped = nn.Sequential(tq.QuantStub(), copy.deepcopy(model), tq.DeQuantStub()).eval()
    wrapped.qconfig = qconfig
    return wrapped


def best_pytorch_int8(name: str, model: nn.Module, inputs: Inputs) -> nn.Module:
    """FX mode, but for the workloads that are defined by another flow."""
    if name == "distilbert":
        return tq.quantize_dynamic(model, {nn.Linear})
    if name == "axis1":
        return fake_quantized_on_axis_1(model, inputs)
    if name == "siren":  # FX mode turns this network to noise, so each sine gets stubs around it.
        layers = [
            nn.Sequential(tq.DeQuantStub(), module, tq.QuantStub())
            if isinstance(module, networks.Sine)
            else module
            for module in model
        ]
        return eager(nn.Sequential(*layers), inputs)
    return fx(model, inputs)


def pt2e(model: nn.Module, inputs: Inputs, dynamic: bool = False) -> torch.export.ExportedProgram:
    return torch.export.export(converted_by_pt2e(model, [inputs], dynamic), inputs)


def converted_by_pt2e(model: nn.Module, samples: Sequence[Inputs], dynamic: bool = False) -> nn.Module:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    exported = torch.export.export(copy.deepcopy(model), samples[0]).module()
    quantizer = x86.X86InductorQuantizer().set_global(config)
    if not dynamic:  # It leaves a product of two activations in float unless asked.
        quantizer.set_function_type_qconfig(torch.matmul, config)
    prepared = quantize_pt2e.prepare_pt2e(exported, quantizer)
    for inputs in samples:
        calibrated(prepared, inputs)
    return quantize_pt2e.convert_pt2e(prepared)


def onnx_int8(model: nn.Module, inputs: Inputs, folder: Path, flow: str = "static") -> Path:
    """Export the float model and quantize it with ONNX Runtime's own quantizer.

    The flow is "static", "dynamic", or "products", which is static but leaves all other ops in float.
    """
    from onnxruntime import quantization as oq

    plain, quantized = export(model, inputs, folder / "float.onnx"), folder / "int8.onnx"
    if flow == "dynamic":
        oq.quantize_dynamic(plain, quantized, weight_type=oq.QuantType.QInt8)
    else:
        ops = PRODUCTS if flow == "products" else None
        by_onnxruntime(plain, quantized, [onnx_feed(inputs)], op_types_to_quantize=ops)
    return quantized
