"""What a product needs to know about its operands."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.graph import Declined, Node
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


def transposed_weights(node: Node) -> Quantized | None:
    """A matrix of weights as it was before this node transposed it, which is how a Linear reads its own."""
    return weights(node.inputs[0]) if node.op == "permute_dims" and len(node.shape) == 2 else None


@dataclass(frozen=True)
class Dynamic:
    """A float value that is dequantized codes, with one scale and zero point that are known only on the call."""

    codes: Node
    scale: Node
    zero_point: Node

    def uncenter(self, accumulator: relax.Expr, sums: relax.Expr) -> relax.Expr:
        """Take the zero point's term off accumulators that were made as if it were 0."""
        zero = relax.op.astype(self.zero_point.expr, "int32")
        return relax.op.subtract(accumulator, relax.op.multiply(zero, sums))


def dynamic(node: Node) -> Dynamic | None:
    if isinstance(node.qnn, qnn.DynamicDequantize) and node.inputs[1].shape == node.inputs[2].shape == ():
        return Dynamic(*node.inputs)
    return None


def dequantize_accumulators(accumulator: relax.Expr, scale: np.ndarray, axis: int) -> relax.Expr:
    # Two scales at their floors can underflow together. The result is then zero to within float32 anyway.
    usable = np.maximum(scale, np.finfo("float32").tiny)
    return qnn.Dequantize(Quantization.of(usable, 0, "int32", axis))(accumulator)


def require_exact(node: Node, worst_case: int) -> None:
    if worst_case > INT32_MAX:
        raise UnsupportedModelError(
            f"{node.layer or node.op} sums so many products that its accumulator could reach {worst_case:,}, past "
            "int32; split it along its input channels, or leave that layer unquantized"
        )


def unquantized_operands(product: Node) -> Declined | None:
    """The refusal for a product with an operand that is not 8-bit codes."""
    sides = zip(("first", "second"), product.inputs, strict=True)
    names = [name for name, side in sides if not (quantized(side) or dynamic(side))]
    if not names:
        return None
    return Declined(
        f"its {' and '.join(names)} operand{' is' if len(names) == 1 else 's are'} not quantized to 8 bits"
    )
