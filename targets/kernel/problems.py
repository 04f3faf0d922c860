"""What a product computes, in terms that no backend, weight or zero point has a part in.

Tuning records are keyed by these fields, so their names and meanings must not change.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import geometry
from bridge.relay_ops.sizes import Extent, Shape
from bridge.relay_ops.traits import Trait
from bridge.relay_ops.window import Window
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Term, loads, viewed


@dataclass(frozen=True)
class Matmul:
    """`batches` products of (m, k) by (k, n). With one right matrix for all, the batches count as more rows."""

    dtypes: tuple[str, str]
    batches: Extent
    m: Extent
    n: Extent
    k: Extent
    has_weights: bool
    """Whether the right side is a constant matrix, which is packed when compiling."""


@dataclass(frozen=True)
class BlockMatmul(Matmul):
    """K is summed a block at a time."""

    block_size: int
    bits: int
    """Of each weight as it is stored: 4 or 8."""


@dataclass(frozen=True)
class Convolution:
    dtypes: tuple[str, str]
    batches: Extent
    image: Shape
    """The input's spatial extents."""
    in_channels: int
    out_channels: int
    groups: int
    window: Window

    @property
    def input_shape(self) -> Shape:
        return (self.batches, *self.image, self.in_channels)

    @property
    def output(self) -> Shape:
        return self.window.output(self.image)

    @property
    def pixels(self) -> Extent:
        """Of one output image."""
        return math.prod(self.output)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.window.kernel) == 1 and not any(self.window.padding) and self.groups == 1


Problem = Matmul | Convolution


def problem_of(product: Node) -> Problem:
    """A convolution must have its channels last."""
    lhs, rhs, *_ = product.inputs
    dtypes, n = (lhs.dtype, rhs.dtype), product.shape[-1]
    if product.has(Trait.CONVOLUTION):
        window, groups = geometry(product)
        return Convolution(dtypes, lhs.shape[0], lhs.shape[1:-1], lhs.shape[-1], n, groups, window)
    if isinstance(dense := product.qnn, qnn.BlockDense):
        bits = 4 if dense.kernel.bits <= 4 else 8
        return BlockMatmul(dtypes, 1, lhs.shape[0], n, lhs.shape[1], True, dense.block_size, bits)
    has_weights = product.op != "qnn.batch_matmul" and rhs.is_constant and len(rhs.shape) == 2
    batches = 1 if math.prod(rhs.shape[:-2]) == 1 else math.prod(product.shape[:-2])
    return Matmul(dtypes, batches, product.size // (batches * n), n, lhs.shape[-1], has_weights)


def splits_along_axes(operand: Term, shape: Shape) -> bool:
    """Whether each axis has offsets of its own. A product reads no other operand."""
    return all(load.layout.split(shape) is not None for load in loads(operand))


def view_of(operand: Term, view: Callable[[Layout], Layout | None]) -> Term:
    found = viewed(operand, view)
    assert found is not None, "a product's operands split along their axes"
    return found


def over_batches(product: Node, operand: Term, shape: Shape) -> Term:
    """An operand of this shape, with a matrix for each of the product's batches."""
    return view_of(operand, lambda layout: layout.broadcast(shape, (*product.shape[:-2], *shape[-2:])))
