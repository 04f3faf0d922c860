"""What a product needs to know about its operands, and why some products stay float."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from relay_ops import qnn
from relay_ops.errors import UnsupportedModelError
from relay_ops.graph import Node
from relay_ops.qnn.accumulation import INT32_MAX
from relay_ops.quantization import BYTE_DTYPES, Quantization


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
    data, other = node.inputs
    if other.is_constant:
        if quantized(data) is None:
            return "its weights or its input are not quantized to 8 bits"
        return "its weights are not 8-bit, or their scales run along an axis that it sums over"
    missing = [side for side, each in (("first", data), ("second", other)) if quantized(each) is None]
    if missing:
        return f"its {' and '.join(missing)} operand has no fixed 8-bit scale"
    return "an operand has per-channel parameters that cannot be applied after the sum"
