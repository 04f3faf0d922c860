"""Turn a product's operands into the elements that its dot instruction takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, fits_int8
from bridge.relay_ops.quantization import along
from bridge.targets.cpu.vector.chunks import Chunk, Packed, Vectors
from bridge.targets.cpu.vector.expressions import bits_as, cast, like, splat
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span


class Operand:
    """An activation tensor, re-encoded as `element`s as it is read."""

    def __init__(self, writer: CpuWriter, term: Term, zero_point: int | np.ndarray, element: str) -> None:
        """Only bytes that stay bytes may have a zero point for each channel."""
        self.writer, self.term, self.element = writer, term, element
        self.flips = {term.dtype, element} == {"uint8", "int8"}
        """Flipping the top bit moves a code, and its zero point, between the signed and the unsigned range."""
        self.shifts = element == "int16" and (term.dtype != "int16" or bool(np.any(zero_point)))
        self._given_zero = writer.constant(np.array(zero_point, "int16"))
        moved = (128 if element == "uint8" else -128) if self.flips else 0
        self.zero_point: Any = 0 if element == "int16" else zero_point + moved
        """The element that stands for a real zero."""
        self._zero = writer.constant(np.array(self.zero_point, element))

    @property
    def is_unchanged(self) -> bool:
        return not (self.flips or self.shifts)

    def zeros(self, count: int, channel: Index = 0) -> Expr:
        if np.ndim(self.zero_point):
            return (self._zero + channel).load(self.element, count)
        return splat(self._zero.load(self.element), count)

    def read(self, span: Span, term: Term | None = None) -> Chunk:
        """`term` may be a view of the operand."""
        return self.encode(self.writer.evaluate(term or self.term, span))

    def encode(self, chunk: Chunk) -> Chunk:
        lanes = chunk.lanes
        if self.flips:
            raw = bits_as("uint8", chunk.packed())
            return Packed(lanes, self.element, raw ^ like(raw, 128))
        if self.shifts:
            zero = splat(self._given_zero.load("int16"), lanes.isa.lanes)
            return Vectors(
                lanes, "int16", lanes.map(lambda x: tirx.Sub(cast("int16", x), zero), chunk.vectors())
            )
        return chunk


@dataclass(frozen=True)
class DotWeights:
    """Constant weights as the dot takes them, with output channels first."""

    dot: Dot
    values: np.ndarray
    """int8 if they fit, else int16; or float32."""
    zero_points: np.ndarray | None = None
    """One a channel, where they could not be taken off the values. The product then needs row sums."""

    @property
    def centered(self) -> np.ndarray:
        if self.zero_points is None:
            return self.values
        return self.values - along(self.zero_points.astype("int16"), 0, self.values.ndim)


def prepare_weights(product: Node, dot: Dot) -> DotWeights:
    """For a dot on bytes, the weights must fit int8 when centered, or have a zero point by output channel."""
    centered = centered_weights(product)
    if dot.element == "float32":
        return DotWeights(dot, centered)
    if fits_int8(centered):
        return DotWeights(dot, centered.astype("int8"))
    if dot.element == "int16":
        return DotWeights(dot, centered.astype("int16"))
    assert isinstance(product.qnn, qnn.Dense | qnn.Conv)
    codes = product.inputs[1].data
    shift = 128 if codes.dtype == "uint8" else 0
    zeros = np.broadcast_to(product.qnn.kernel_zero_point.reshape(-1) - shift, len(codes)).astype("int32")
    return DotWeights(dot, (codes.astype("int16") - shift).astype("int8"), zeros)
