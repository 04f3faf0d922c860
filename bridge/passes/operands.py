"""What a product needs to know about its operands."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder, Declined
from bridge.relay_ops.ir.views import ranges_of
from bridge.relay_ops.qnn.accumulation import INT32_MAX
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization
from bridge.relay_ops.ranges import take_ranges, whole
from bridge.relay_ops.sizes import is_open


@dataclass(frozen=True)
class Quantized:
    """A float value that is known to be dequantized 8-bit codes."""

    codes: Node
    parameters: Quantization

    @property
    def zero_point(self) -> int | None:
        """The zero point, if all channels have the same one."""
        zeros = self.parameters.zero_points
        return None if zeros.ndim else int(zeros)


def quantized(node: Node) -> Quantized | None:
    if isinstance(node.qnn, qnn.Dequantize) and node.qnn.input.dtype in BYTE_DTYPES:
        return Quantized(node.inputs[0], node.qnn.input)
    return None


def activations(node: Node) -> Quantized | None:
    found = quantized(node)
    return found if found and found.parameters.per_tensor else None


def weights(node: Node, *, in_blocks: bool = False) -> Quantized | None:
    """`in_blocks` admits those with a scale for each block too."""
    found = quantized(node)
    if in_blocks and isinstance(node.qnn, qnn.BlockDequantize) and node.qnn.input.dtype in BYTE_DTYPES:
        found = Quantized(node.inputs[0], node.qnn.input)
    return found if found and found.codes.is_constant else None


def transposed_weights(node: Node) -> Quantized | None:
    """A matrix of weights as it was before this node transposed it, which is how a Linear reads its own."""
    is_transpose = node.op == "permute_dims" and len(node.shape) == 2
    return weights(node.inputs[0], in_blocks=True) if is_transpose else None


def matrix_weights(product: Node, builder: Builder) -> Quantized | None:
    """A matmul's right side as (units, depth), if it is one quantized constant."""
    if product.op != "matmul" or len(product.inputs[1].shape) != 2:
        return None
    if found := weights(product.inputs[1], in_blocks=True):
        return Quantized(builder.emit(found.codes.data.T), found.parameters.permuted((1, 0)))
    return transposed_weights(product.inputs[1])


@dataclass(frozen=True)
class Dynamic:
    """A float value that is dequantized codes, with one scale and zero point that are known only on the call."""

    codes: Node
    scale: Node
    zero_point: Node


def uncenter(accumulator: relax.Expr, zero_point: relax.Expr, sums: relax.Expr) -> relax.Expr:
    """Take a zero point's term off accumulators that were made as if it were 0."""
    return relax.op.subtract(accumulator, relax.op.multiply(relax.op.astype(zero_point, "int32"), sums))


def dynamic(node: Node) -> Dynamic | None:
    if isinstance(node.qnn, qnn.DynamicDequantize) and node.inputs[1].shape == node.inputs[2].shape == ():
        return Dynamic(*node.inputs)
    return None


@dataclass(frozen=True)
class Rows:
    """Codes as (rows, depth). The float32 scale and zero point are scalars, or (rows, 1)."""

    codes: relax.Expr
    dtype: str
    scale: relax.Expr
    zero_point: relax.Expr | None
    """None if it is always 0."""
    block_size: int | None = None
    """If set, the scale is (rows, blocks), and the codes are int8 with no zero point."""


def dynamic_rows(node: Node) -> Rows | None:
    """A product's left side, if it is quantized on the call: as a whole, by row, or by block of a row."""
    depth, rows, source = node.shape[-1], math.prod(node.shape[:-1]), node
    if node.op == "strided_slice" and ranges_of(node) == whole((*node.inputs[0].shape[:-1], depth)):
        source = node.inputs[0]  # The last block was padded.
    padded = source.shape[-1]
    source = source.inputs[0] if source.op == "reshape" else source
    if (
        not isinstance(source.qnn, qnn.DynamicDequantize)
        or not source.shape
        or is_open(padded, source.shape[-1])
    ):
        return None
    codes, scale, zero_point = source.inputs
    length = source.shape[-1] if scale.size != 1 or zero_point.size != 1 else padded
    if codes.shape != source.shape or padded % length or padded - depth >= length:
        return None
    if any(each.shape[-1:] not in ((), (1,)) for each in (scale, zero_point)):
        return None
    is_centered, blocks = zero_point.is_constant and not zero_point.data.any(), padded // length
    if blocks > 1 and not (is_centered and codes.dtype == "int8"):
        return None

    def by_row(parameter: Node) -> relax.Expr:
        if parameter.size == 1 and blocks == 1:
            return relax.op.reshape(parameter.expr, ())
        return relax.op.reshape(
            relax.op.broadcast_to(parameter.expr, (*source.shape[:-1], 1)), (rows, blocks)
        )

    matrix = relax.op.reshape(codes.expr, (rows, padded))
    return Rows(
        matrix if padded == depth else take_ranges(matrix, whole((rows, depth))),
        codes.dtype,
        by_row(scale),
        None if is_centered else by_row(zero_point),
        length if blocks > 1 else None,
    )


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
