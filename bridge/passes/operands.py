"""What a product needs to know about its operands, and why some products stay float."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.qnn.accumulation import INT32_MAX
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization


@dataclass(frozen=True)
class Quantized:
    """A float value that is known to be dequantized 8-bit codes."""

    codes: Node
    parameters: Quantization

    @property
    def zero_point(self) -> int | None:
        """The zero point, if all channels have the same one."""
        zeros = np.unique(self.parameters.zero_point)
        return int(zeros[0]) if len(zeros) == 1 else None


def quantized(node: Node) -> Quantized | None:
    if isinstance(node.qnn, qnn.Dequantize) and node.qnn.input.dtype in BYTE_DTYPES:
        return Quantized(node.inputs[0], node.qnn.input)
    return None


def activations(node: Node) -> Quantized | None:
    found = quantized(node)
    return found if found and found.parameters.per_tensor else None


def weights(node: Node) -> Quantized | None:
    found = quantized(node)
    return found if found and found.codes.is_constant else None


@dataclass(frozen=True)
class Dynamic:
    """The same, with one scale and zero point that are known only on the call."""

    codes: Node
    scale: Node
    zero_point: Node

    def uncenter(self, total: relax.Expr, total_of_ones: relax.Expr) -> relax.Expr:
        """Take the zero point's term off totals that were made as if it were 0."""
        zero = relax.op.astype(self.zero_point.expr, "int32")
        return relax.op.subtract(total, relax.op.multiply(zero, total_of_ones))


def dynamic(node: Node) -> Dynamic | None:
    if isinstance(node.qnn, qnn.DynamicDequantize) and node.inputs[1].shape == node.inputs[2].shape == ():
        return Dynamic(*node.inputs)
    return None


def dequantize_totals(total: relax.Expr, scale: np.ndarray, axis: int) -> relax.Expr:
    # Two scales at their floors can underflow together. The result is then zero to within float32 anyway.
    usable = np.maximum(scale, np.finfo("float32").tiny)
    return qnn.Dequantize(Quantization.of(usable, 0, "int32", axis))(total)


def require_exact(node: Node, worst_total: int) -> None:
    if worst_total > INT32_MAX:
        raise UnsupportedModelError(
            f"{node.layer or node.op} sums so many products that its total could reach {worst_total:,}, past "
            "int32; split it along its input channels, or leave that layer unquantized"
        )


def why_float(node: Node) -> str | None:
    """Why a product in an imported module is not an integer op. None if the node is no float product."""
    if node.op != "matmul" and not node.op.startswith("nn.conv"):
        return None
    unscaled = [
        name
        for name, each in zip(("first", "second"), node.inputs, strict=True)
        if not (each.is_constant or quantized(each) or dynamic(each))
    ]
    if unscaled:
        return f"its {' and its '.join(unscaled)} operand is not quantized to 8 bits"
    if any(each.is_constant for each in node.inputs):
        return "its weights are not quantized to 8 bits, or have scales on an axis that it sums over"
    return "an operand has per-channel parameters that cannot be applied after the sum"
