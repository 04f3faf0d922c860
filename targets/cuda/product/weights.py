"""Constant weights as the dot instructions take them, and the terms that the zero points add to an accumulator.

With z the activations' zero point and y the weights', sum((a - z)(w - y)) = sum(aw) - y sum(a) - z sum(w - y).
The last term is a constant. The one before goes away where w - y fits a byte.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import stored_as
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import fits_int8, input_zero_point, zero_point_terms
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.operands import Matrix
from bridge.targets.kernel.code import round_up
from bridge.targets.kernel.terms import Load

_DEEPEST_STEP = 128


@dataclass(frozen=True)
class Weights:
    digits: list[np.ndarray]
    """Each is (groups, columns, depth). With two, the weights are the first plus 256 times the second."""
    terms: np.ndarray | None = None
    """What to add to each column's accumulators."""
    zero_points: np.ndarray | None = None
    """One a column, where they could not be taken off the values."""

    def packed(self, writer: CudaWriter) -> list[Matrix]:
        return [Matrix(writer, Load.whole(array), array.shape) for array in self._padded]

    @cached_property
    def _padded(self) -> list[np.ndarray]:
        """To whole steps of any tiling, so that all of a layer's kernels read one copy."""
        found = []
        for digit in self.digits:
            groups, columns, depth = digit.shape
            padded = np.zeros(
                (groups, columns, round_up(depth, _DEEPEST_STEP // digit.itemsize)), digit.dtype
            )
            if self.zero_points is not None:
                padded[:] = self.zero_points.reshape(groups, columns, 1)
            padded[..., :depth] = digit
            found.append(padded.view(stored_as(digit.dtype.name)))
        return found


def prepare_weights(anchor: Node, centered: np.ndarray) -> Weights:
    """`centered` is `centered_weights` as (groups, columns, depth)."""
    op, dtype = anchor.qnn, anchor.inputs[1].dtype
    if not isinstance(op, qnn.Dense | qnn.Conv):
        return Weights([centered])
    zero_point = input_zero_point(anchor) + (2**15 if anchor.inputs[0].dtype == "int16" else 0)
    terms = zero_point_terms(centered.reshape(-1, centered.shape[2]), zero_point)
    low = centered.astype("int8")
    if fits_int8(centered):
        return Weights([low], terms)
    if op.kernel_zero_point.shape[-1:] in ((), (1,)) or isinstance(op, qnn.Conv):
        zeros = np.array(np.broadcast_to(op.kernel_zero_point.ravel(), terms.size), "int32")
        return Weights([(centered + zeros.reshape(*centered.shape[:2], 1)).astype(dtype)], terms, zeros)
    return Weights([low, ((centered - low) // 256).astype("int8")], terms)
