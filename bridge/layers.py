"""A QNN module seen as the source model's layers: how each is computed, and with what scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.attributes import DECLINED
from bridge.relay_ops.ir.axes import example_sizes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.products import multiply_adds
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.sizes import substitute
from bridge.relay_ops.traits import Trait
from bridge.targets.launch import Launch


@dataclass(frozen=True)
class Layer:
    path: str
    ops: list[str]
    arithmetic: str
    """One of "integer", "float", "conversion" between the two, or "layout" where nothing is computed."""
    why_float: str | None
    scales: list[str]
    kernels: list[str]
    multiply_adds: int
    integer_multiply_adds: int


def describe_layers(mod: tvm.IRModule, launches: Sequence[Launch]) -> list[Layer]:
    groups: dict[str, list[Node]] = {}
    for node in Graph(mod).nodes:
        groups.setdefault(node.layer, []).append(node)
    kernels: dict[str, dict[str, None]] = {path: {} for path in groups}
    for launch in launches:
        for path in kernels.keys() & launch.layers:
            owner = launch.layers[0]
            kernels[path][launch.kernel if path == owner else f"fused into {owner}"] = None
    declined, examples = DECLINED.get(mod, {}), example_sizes(mod)
    return [
        Layer(
            path,
            list(dict.fromkeys(node.op for node in nodes)),
            *_arithmetic(nodes, declined.get(path)),
            _scales(nodes),
            list(kernels[path]),
            substitute(sum(map(multiply_adds, nodes)), examples),
            substitute(sum(multiply_adds(node) for node in nodes if _is_integer_product(node)), examples),
        )
        for path, nodes in groups.items()
    ]


def integer_share(layers: Sequence[Layer]) -> float | None:
    """The fraction of multiply-adds that are in integers, or None if there are none."""
    total = sum(layer.multiply_adds for layer in layers)
    return sum(layer.integer_multiply_adds for layer in layers) / total if total else None


def _arithmetic(nodes: Sequence[Node], declined: str | None) -> tuple[str, str | None]:
    if products := [node for node in nodes if node.has(Trait.PRODUCT)]:
        if all(map(_is_integer_product, products)):
            return "integer", None
        if all(node.qnn for node in products):
            return "float", "it multiplies packed weights by float values"
        return "float", declined or "it multiplies float values"
    computing = [node for node in nodes if not node.has(Trait.VIEW | Trait.CONVERSION)]
    for node in computing:
        if node.qnn is None and any(_is_float(operand) for operand in (node, *node.inputs)):
            from_codes = all(_is_dequantized(operand) or operand.is_constant for operand in node.inputs)
            return (
                "float",
                f"{node.op} has no integer form here" if from_codes else "it reads float values",
            )
    if computing:
        return "integer", None
    return "conversion" if any(node.qnn for node in nodes) else "layout", None


def _is_integer_product(node: Node) -> bool:
    return node.qnn is not None and node.has(Trait.PRODUCT) and not _is_float(node.inputs[0])


def _is_float(node: Node) -> bool:
    return node.is_tensor and "float" in node.dtype


def _is_dequantized(node: Node) -> bool:
    return isinstance(node.qnn, qnn.Dequantize) and node.inputs[0].dtype != "int32"


def _scales(nodes: Sequence[Node]) -> list[str]:
    """The scales that a layer writes, or else reads. A "sum" is the input's scale times the weights'."""
    written, read = [], []
    for node in nodes:
        op = node.qnn
        if isinstance(op, qnn.ChooseParams):
            written.append("chosen on each call")
        elif isinstance(op, qnn.DynamicQuantize) and not node.inputs[1].is_constant:
            written.append("chosen on each call" + ", by row" * (node.inputs[1].size != 1))
        elif isinstance(op, qnn.BlockDense):
            written.append(
                f"{op.kernel.bits}-bit weights {_span(op.kernel.scale)} in blocks of {op.block_size}"
            )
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
