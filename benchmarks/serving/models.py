"""The files that the serving benchmark loads: each model as an artifact and as ONNX."""

from pathlib import Path
from typing import Any

import numpy as np

WIDTH = 4096
LAYER_BYTES = WIDTH * WIDTH


def _codes(layer: int) -> np.ndarray:
    """As training leaves them: mostly small, and different in each layer."""
    return np.random.default_rng(layer).normal(0, 24, (WIDTH, WIDTH)).clip(-127, 127).round().astype("int8")


def write_onnx_stack(path: Path, layers: int) -> None:
    """Dense layers of 16 MiB each, on one row, as ONNX Runtime's `quantize_dynamic` writes them."""
    import onnx
    from onnx import helper, numpy_helper

    nodes, weights = [], [numpy_helper.from_array(np.array(1 / 1536, "float32"), "scale")]
    for layer in range(layers):
        given, result = f"x{layer}", f"x{layer + 1}"
        weight, codes, step, zero, sums, floats, both = (f"{name}{layer}" for name in "wcszifb")
        weights.append(numpy_helper.from_array(_codes(layer), weight))
        nodes += [
            helper.make_node("DynamicQuantizeLinear", [given], [codes, step, zero]),
            helper.make_node("MatMulInteger", [codes, weight, zero], [sums]),
            helper.make_node("Cast", [sums], [floats], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [step, "scale"], [both]),
            helper.make_node("Mul", [floats, both], [result]),
        ]
    ends = [
        helper.make_tensor_value_info(f"x{end}", onnx.TensorProto.FLOAT, [1, WIDTH]) for end in (0, layers)
    ]
    graph = helper.make_graph(nodes, "stack", ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def pytorch_stack(layers: int) -> Any:
    """The same from PyTorch's `quantize_dynamic`, without ever holding the float model."""
    import torch
    from torch.ao.nn.quantized.dynamic import Linear

    model = torch.nn.Sequential()
    for layer in range(layers):
        # Blank weights of the full size would leave holes in the heap.
        model.append(Linear(1, 1, bias_=False))
        model[-1].in_features = model[-1].out_features = WIDTH
        weight = torch._make_per_tensor_quantized_tensor(torch.from_numpy(_codes(layer)), 1 / 1536, 0)
        model[-1].set_weight_bias(weight, None)
    return model


def write_workload(name: str, folder: Path) -> None:
    import bridge
    from benchmarks import workloads

    model, inputs = workloads.workload(name)
    workloads.onnx_int8(model, inputs, folder).rename(folder / f"{name}.onnx")
    mod = bridge.from_pytorch_quantized(workloads.best_pytorch_int8(name, model, inputs), inputs)
    bridge.compile(mod).save(folder / f"{name}.tar")
