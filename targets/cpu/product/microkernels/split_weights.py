"""Byte products on CPUs with no VNNI, made exact for any activations when compiling.

pmaddubsw cannot saturate while two neighbouring weights add up to 128 or less in size. Weights of 7 bits always do, and
those with one scale for the tensor nearly always. The excess of the other pairs is listed apart, by vector of columns.
"""

import numpy as np

from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.microkernels.base import Accumulators, Run
from bridge.targets.cpu.product.microkernels.byte_pairs import GuardedBytes
from bridge.targets.cpu.product.panels import ConstantPanels, Panels, pack_words
from bridge.targets.cpu.vector.expressions import cast
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.kernel.code import divide

_LARGEST_PAIR = 128
_SAMPLED_VECTORS = 8


def _excess(filters: np.ndarray) -> np.ndarray:
    """Of weights as (column, k). Only the second of a pair gives way."""
    excess, odd = np.zeros_like(filters), filters[:, 1::2]
    sums = odd.astype("int16") + filters[:, : 2 * odd.shape[1] : 2]
    excess[:, 1::2] = sums - sums.clip(-_LARGEST_PAIR, _LARGEST_PAIR)
    return excess


def _by_vector(dot: Dot, filters: np.ndarray) -> np.ndarray:
    """As int32, by (vector of columns, word, lane)."""
    return pack_words(dot, filters[None, :, None], dot.isa.lanes)[0].view("int32")[..., 0]


def share_in_excess(dot: Dot, values: np.ndarray) -> float:
    """About how many more vectors of weights the lists would hold, as a share of the panels'."""
    lanes = dot.isa.lanes
    starts = np.linspace(0, (len(values) - 1) // lanes, _SAMPLED_VECTORS).astype(int) * lanes
    sample = np.concatenate([values[start : start + lanes] for start in np.unique(starts)])
    return float(_by_vector(dot, _excess(sample.reshape(len(sample), -1))).any(-1).mean())


class SplitWeights(GuardedBytes):
    """For dense layers."""

    name = "split_weights"
    splits_weights = True

    @classmethod
    def in_panels(cls, filters: np.ndarray) -> np.ndarray:
        return filters - _excess(filters)

    def __init__(self, lhs: Lhs, rhs: Panels, vectors: int, unroll: int) -> None:
        super().__init__(lhs, rhs, vectors, unroll)
        assert isinstance(rhs, ConstantPanels)
        kept = rhs.runs[0, :, 0]
        excess = _by_vector(self.dot, rhs.tap_sets[0].values.reshape(kept.shape) - kept)
        is_listed = np.count_nonzero(excess, -1) > 0
        self._has_lists = bool(is_listed.any())
        if self._has_lists:
            self._ends = self.writer.constant(np.cumsum([0, *is_listed.sum(1)], dtype="int32"))
            self._offsets, self._vectors = (
                self.writer.constant(array, size_varies=True)
                for array in (4 * is_listed.nonzero()[1].astype("int32"), excess[is_listed])
            )

    def multiply(self, accumulators: Accumulators, run: Run) -> None:
        self.multiply_bytes(accumulators, run)
        code, isa = self.code, self.isa
        for number, column in enumerate(zip(*accumulators, strict=True) if self._has_lists else ()):
            ends = self._ends + 4 * (divide(run.column, isa.lanes) + number)
            first, end = (code.let(cast("int64", (ends + at).load("int32"))) for at in (0, 4))
            with code.loop(end - first, "entry") as entry:
                offset = code.let(cast("int64", (self._offsets + 4 * (first + entry)).load("int32")))
                weights = code.let((self._vectors + isa.width * (first + entry)).load("int8", isa.width))
                words = [row + offset for row in run.rows]
                self.outer_product(self.dot, [[each] for each in column], words, [weights])
