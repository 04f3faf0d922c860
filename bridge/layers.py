"""A QNN module seen as the source model's layers: how each is computed, and with what scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from bridge.passes import why_float
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.quantization import Quantization
from bridge.targets.launch import Launch

_PRODUCTS = (qnn.Dense, qnn.BatchMatmul, qnn.Conv2d, qnn.Conv3d)
_CONVERSIONS = (qnn.Quantize, qnn.Dequantize, qnn.ChooseParams, qnn.DynamicQuantize, qnn.DynamicDequantize)
_VIEWS = ("reshape", "permute_dims", "tuple", "item")


@dataclass(frozen=True)
class Layer:
    path: str
    ops: list[str]
    arithmetic: str
    """One of "integer", "float", "conversion" between the two, or "layout" where nothing is computed."""
    why_float: str | None
    scales: list[str]
    kernels: list[str]


def describe_layers(mod: tvm.IRModule, launches: Sequence[Launch]) -> list[Layer]:
    groups: dict[str, list[Node]] = {}
    for node in Graph(mod).nodes:
        groups.setdefault(node.layer, []).append(node)
    kernels: dict[str, dict[str, None]] = {path: {} for path in groups}
    for launch in launches:
        for path in kernels.keys() & launch.layers:
            owner = launch.layers[0]
            kernels[path][launch.kernel if path == owner else f"fused into {owner}"] = None
    return [
        Layer(
            path,
            list(dict.fromkeys(node.op for node in nodes)),
            *_arithmetic(nodes),
            _scales(nodes),
            list(kernels[path]),
        )
        for path, nodes in groups.items()
    ]


def _arithmetic(nodes: Sequence[Node]) -> tuple[str, str | None]:
    if reason := next(filter(None, map(why_float, nodes)), None):
        return "float", reason
    if any(isinstance(node.qnn, _PRODUCTS) for node in nodes):
        return "integer", None
    computing = [node for node in nodes if node.op not in _VIEWS and not isinstance(node.qnn, _CONVERSIONS)]
    for node in computing:
        if node.qnn is None and any(_is_float(each) for each in (node, *node.inputs)):
            from_codes = all(_is_dequantized(each) or each.is_constant for each in node.inputs)
            return (
                "float",
                f"{node.op} has no integer form here" if from_codes else "it reads float values",
            )
    if computing:
        return "integer", None
    return "conversion" if any(node.qnn for node in nodes) else "layout", None


def _is_float(node: Node) -> bool:
    return node.is_tensor and "float" in node.dtype


def _is_dequantized(node: Node) -> bool:
    return isinstance(node.qnn, qnn.Dequantize) and node.inputs[0].dtype != "int32"


def _scales(nodes: Sequence[Node]) -> list[str]:
    """Those that the layer writes, else those it reads. A "sum" is the input's scale times the weights'."""
    written, read = [], []
    for op in (node.qnn for node in nodes):
        if isinstance(op, qnn.ChooseParams):
            written.append("chosen on each call")
        elif isinstance(op, qnn.Requantize):
            written.append(f"sum {_span(op.input_scale)}")
        elif isinstance(op, qnn.Dequantize) and op.input.dtype == "int32":
            written.append(f"sum {_span(op.input.scale)}")
        elif isinstance(op, qnn.Dequantize):
            read.append(f"in {_codes(op.input)}")
        if isinstance(output := getattr(op, "output", None), Quantization):
            written.append(f"out {_codes(output)}")
    return list(dict.fromkeys(written or read))


def _codes(codes: Quantization) -> str:
    return f"{codes.dtype} {_span(codes.scale)} zero {_span(codes.zero_point)}"


def _span(values: np.ndarray) -> str:
    low, high = values.min(), values.max()
    return f"{low:.4g}" if low == high else f"{low:.3g}..{high:.3g}"
