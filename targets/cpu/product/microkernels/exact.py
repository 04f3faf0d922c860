"""The microkernels that are exact for any operands, on each instruction set."""

from bridge.targets.cpu.product.microkernels.base import ByteDot, Int16Dot, Microkernel, SignedDot
from bridge.targets.cpu.product.microkernels.long_products import LongBytePairs, LongBytes, LongWords
from bridge.targets.cpu.product.microkernels.matrix_dot import MatrixDot, SignedMatrixDot
from bridge.targets.cpu.vector.isa import Isa


def for_int16(isa: Isa) -> type[Microkernel]:
    return LongWords if isa.has_long_multiply else Int16Dot


def for_bytes(isa: Isa, activations: str, pairs_fit: bool = False) -> list[type[Microkernel]]:
    """The fastest first. The set must have `has_exact_bytes`, and `long_products` says when `pairs_fit`."""
    if isa.has_matrix_dot:
        return [MatrixDot, ByteDot] if activations == "uint8" else [SignedMatrixDot, SignedDot]
    if isa.has_byte_dot:
        return [ByteDot if isa.byte_element == "uint8" else SignedDot]
    return [LongBytePairs, LongBytes] if pairs_fit else [LongBytes]
