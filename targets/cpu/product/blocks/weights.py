"""Weights in blocks, as they are stored and as they are unpacked.

Each vector of columns lies in one run of memory, so tiles of any width can share them. A run is a record for each
block: its codes, its scales, and its zero points if they differ. The runs are dealt in turn to a few planes, so a
tile reads several streams, and the next panel continues them.
"""

from dataclasses import replace

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import HALF_DTYPES, numpy_dtype
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import fits_nibbles
from bridge.targets.cpu.product.panels import Panels
from bridge.targets.cpu.product.tiling import STREAMS
from bridge.targets.cpu.vector.expressions import bits_as, cast, like
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, modulo, round_up

GRANULE = 8
"""The weights of one column that are unpacked together. A block is padded to a multiple."""
_STAGGER = 5 * CACHE_LINE
"""Between planes, or their streams would compete for the same sets of the cache."""


class BlockWeights(Panels):
    """A stored code is the source's, less `offset`. A nibble is unsigned, and so is a byte for a dot on "uint8"."""

    def __init__(self, writer: CpuWriter, product: Node, dot: Dot, may_center: bool) -> None:
        assert isinstance(product.qnn, qnn.BlockDense)
        self.writer, self.code, self.lanes = writer, writer.code, dot.isa.lanes
        self.dot = replace(dot, has_unsigned_weights=dot.element == "uint8")
        self._codes, kernel = product.inputs[1].data, product.qnn.kernel
        self.block_size, self.blocks = product.qnn.block_size, kernel.scale.shape[1]
        self.is_narrow = kernel.bits <= 4
        if self.is_narrow and not fits_nibbles(self._codes, kernel):
            raise ValueError(f"its weights lie outside {kernel.low}..{kernel.high}")
        least = int(np.iinfo(kernel.dtype).min)
        self.offset = kernel.low if self.is_narrow else least + 128 * (dot.element != "uint8")
        is_whole = kernel.zero_point.dtype == "int32"
        self.zero_point = (
            int(kernel.zero_point) - self.offset if is_whole and not kernel.zero_point.ndim else None
        )
        """Of the stored codes, if all have the same whole one."""
        self._scales, self._zeros = _narrowest(kernel.scale, HALF_DTYPES), None
        if self.zero_point is None:
            zeros = np.broadcast_to(kernel.zero_point, kernel.scale.shape)
            self._zeros = _narrowest(zeros - self.offset, ("uint8", "int8", "int16")) if is_whole else zeros
        # A fractional zero point is taken off the source's own code, so that it rounds as the reference does.
        self._first = -(self.zero_point or 0) if is_whole else self.offset
        reach = np.abs(kernel.zero_point - self.offset).max() + 15
        self.is_centered = dot.element == "float32" or self.zero_point == 0
        """Whether `word` takes the zero points off."""
        self.is_centered |= may_center and self.is_narrow and dot.element == "int8" and bool(reach <= 127)
        self.granules = round_up(self.block_size, GRANULE) // GRANULE
        self.granule_size = self.lanes * GRANULE // (2 if self.is_narrow else 1)
        self._codes_size = self.granules * self.granule_size
        extras = sum(each.itemsize for each in (self._scales, self._zeros) if each is not None)
        self.record_size = self._codes_size + self.lanes * extras
        self.vector_size, self.run_size = dot.isa.width, self.blocks * self.record_size
        vectors = ceil_div(len(self._codes), self.lanes)
        self._planes = min(STREAMS, vectors)
        self._plane_size = round_up(ceil_div(vectors, self._planes) * self.run_size, CACHE_LINE) + _STAGGER

    def allocate(self, vectors: int) -> None:
        self.start = self.writer.constant(self._packed())

    def run(self, vector: Index) -> Pointer:
        plane, place = modulo(vector, self._planes), divide(vector, self._planes)
        return self.start + (plane * self._plane_size + place * self.run_size)

    def scales(self, record: Pointer) -> Expr:
        dtype, start = self._scales.dtype.name, record + self._codes_size
        if dtype == "float32":
            return start.load(dtype, self.lanes)
        return self.code.let(self.dot.isa.widen_floats(start.load("uint16", self.lanes), dtype))

    def zero_points(self, record: Pointer) -> Expr | None:
        """In the accumulators' dtype, unless all have the same."""
        if self._zeros is None:
            return None
        start = record + (self._codes_size + self.lanes * self._scales.itemsize)
        stored = start.load(self._zeros.dtype.name, self.lanes)
        whole = stored if self._zeros.dtype == "float32" else cast("int32", stored)
        return self.code.let(cast(self.dot.accumulator, whole))

    def word(self, granule: Pointer, number: int, zero_points: Expr | None) -> Expr:
        """One vector of the dot's words: as they are stored, or less their zero points if it `is_centered`."""
        code, dot = self.code, self.dot
        if self.is_narrow:
            raw = granule.load("uint32", self.lanes)
            if dot.element == "int8":  # A shift of bytes needs no mask.
                pairs = bits_as("uint8", raw)
                nibbles = pairs >> like(pairs, 4) if number else pairs & like(pairs, 15)
                if zero_points is not None:
                    nibbles -= bits_as(
                        "uint8", (zero_points & like(zero_points, 255)) * like(zero_points, 0x01010101)
                    )
                elif self.is_centered:
                    nibbles += like(pairs, self._first % 256)
                return code.let(nibbles)
            if dot.element != "float32":
                raw = raw >> like(raw, 4 * number) if number else raw
                return code.let(raw & like(raw, 0x0F0F0F0F if dot.takes_bytes else 0x000F000F))
            values = dot.isa.nibbles_to_floats(raw, number, self._first)
        else:
            count = self.lanes * dot.k_step
            values = (granule + number * count).load("int8", count)
            if dot.element != "float32":
                return code.let(cast("int16", values)) if dot.element == "int16" else values
            values = cast("float32", cast("int32", values))
            if self._first:
                values += like(values, self._first)
        return code.let(values if zero_points is None else values - zero_points)

    def _packed(self) -> np.ndarray:
        (units, depth), lanes, step = self._codes.shape, self.lanes, self.dot.k_step
        codes = np.zeros((round_up(units, lanes), self.blocks * self.block_size), "uint8")
        np.subtract(self._codes.view("uint8"), np.uint8(self.offset % 256), out=codes[:units, :depth])
        codes = codes.reshape(-1, lanes, self.blocks, self.block_size)
        if self.block_size % GRANULE:
            codes = np.pad(codes, [(0, 0)] * 3 + [(0, -self.block_size % GRANULE)])
        if self.is_narrow:
            # Shifting a lane right by 4 bits brings each element of its next word to the bottom of its place.
            nibbles = codes.reshape(*codes.shape[:3], -1, GRANULE // step, step).swapaxes(-1, -2)
            nibbles = nibbles.reshape(*codes.shape[:3], -1)
            words = np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view("uint32")
        else:
            words = codes.view(f"uint{8 * step}")
        parts = [words.transpose(0, 2, 3, 1)]
        for each in (self._scales, self._zeros):
            if each is not None:
                parts.append(
                    np.pad(each, ((0, -units % lanes), (0, 0))).reshape(codes.shape[:3]).swapaxes(1, 2)
                )
        records = [
            np.ascontiguousarray(part).reshape(len(codes), self.blocks, -1).view("uint8") for part in parts
        ]
        runs, planes = np.concatenate(records, -1), np.zeros((self._planes, self._plane_size), "uint8")
        for number, plane in enumerate(planes):
            own = runs[number :: self._planes]
            plane[: own.size].reshape(own.shape)[...] = own
        return planes


def _narrowest(values: np.ndarray, dtypes: tuple[str, ...]) -> np.ndarray:
    """In the first of these dtypes that holds them exactly, if one does."""
    with np.errstate(over="ignore"):
        narrow = (values.astype(numpy_dtype(dtype)) for dtype in dtypes)
        return next((each for each in narrow if (each.astype(values.dtype) == values).all()), values)
