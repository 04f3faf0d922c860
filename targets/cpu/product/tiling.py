"""The choices in a product's loop nest: the rules that make them, and the ones that a tuner may try."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.relay_ops.sizes import Extent, axes_in, is_open, substitute, typical
from bridge.targets.cpu.product.microkernels.base import Microkernel
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.processor import Processor
from bridge.targets.kernel.code import Expr, Index, ceil_div, index, least, round_up

_LARGEST_BLOCK = 2**18
"""Bytes. Beyond this a block saves little of the weights' traffic."""
_L1_BLOCK = 2**14
_FEWEST_UNPACKED_ROWS = 128
"""In a block, if there are as many. Unpacking costs as much as six rows."""
_TALLEST_WITH_TOTALS = 5
STREAMS = 4
"""One core reads memory up to half as fast again in this many streams as in one."""
READ_AHEAD = 512
"""Bytes, by which a stream is prefetched."""
_LEAST_STREAMED = 2**18
"""Bytes of weights. Fewer may well be in the cache."""
FEW_ROWS = 4
"""Up to this many, a product waits for its weights, and has no use for an unpacked copy."""


class Algorithm(enum.StrEnum):
    """How an op becomes a matrix product. Tuning records store these values."""

    DENSE = "dense"
    """Rows by constant weights, which covers 1x1 convolutions."""
    MATMUL = "matmul"
    """The right side is packed on each call."""
    DIRECT = "direct"
    """A convolution whose windows are read in place."""
    BORDERS = "borders"
    """The same, without the taps that see only padding."""
    WINOGRAD = "winograd"
    FRESH_WINOGRAD = "fresh_winograd"
    """With filters that are transformed on each call."""
    PACKED = "packed"
    """Weights in blocks, which each tile unpacks in its registers."""
    UNPACKED = "unpacked"
    """The same, unpacked a piece at a time for all the tiles of a block."""


@dataclass(frozen=True, kw_only=True)
class ProductShape:
    """What an algorithm makes of a problem: `batches` products of (rows, words) by (words, groups * columns)."""

    processor: Processor
    algorithm: Algorithm
    microkernel: type[Microkernel]
    batches: Extent = 1
    rows: Extent
    groups: int = 1
    columns: Extent
    words: Extent
    """K, in the 32-bit words that one lane of a dot takes."""
    row_size: Extent
    """Bytes that each further row adds to a block."""

    @property
    def dot(self) -> Dot:
        return self.microkernel.dot_for(self.processor.isa)

    def most_rows(self, vectors: int) -> int:
        return self.microkernel.most_rows(self.processor.isa, vectors)

    @property
    def vectors(self) -> Extent:
        return ceil_div(self.columns, self.dot.isa.lanes)

    @property
    def is_plain(self) -> bool:
        """Whether the driver's own loops run it, and not those for tiles or for weights in blocks."""
        return not self.microkernel.tile_rows and self.algorithm not in (Algorithm.PACKED, Algorithm.UNPACKED)

    @property
    def holds_totals(self) -> bool:
        """Whether a product in blocks keeps its totals in registers, beside the accumulators of a narrow tile.

        That pays where one load of a row feeds many multiplies, and a store takes as long as one.
        """
        isa, has_blocks = self.dot.isa, self.algorithm in (Algorithm.PACKED, Algorithm.UNPACKED)
        return has_blocks and isa.has_byte_dot and isa.words_per_load > 1

    @property
    def weight_size(self) -> Extent:
        """In bytes, as the dot takes them."""
        return self.groups * self.vectors * self.words * self.dot.isa.width

    @property
    def may_stream(self) -> bool:
        """Whether its microkernel can take several panels at once, and its weights are worth that."""
        sums_panels = self.microkernel.sum_length and not self.microkernel.has_signed_lhs
        is_dense = self.algorithm is Algorithm.DENSE and self.is_plain and not sums_panels
        return is_dense and self.weight_size >= _LEAST_STREAMED

    @property
    def typical(self) -> "ProductShape":
        """What tilings are chosen for, if some extents are open."""
        fixed: dict[str, Any] = {name: typical(value) for name, value in vars(self).items() if is_open(value)}
        return replace(self, **fixed)


@dataclass(frozen=True)
class Tiling:
    rows: int
    """Rows of the register tile."""
    vectors: int
    """Its width, and so that of a panel of packed weights."""
    blocks: int
    """Runs of tiles. A block is staged once, and stays in cache while every panel passes over it.

    With open rows, this many are for the typical shape, and a call gets as many of that size as it needs.
    """
    unroll: int = 1
    """Words for each turn of the innermost loop."""
    prefetch: bool = False
    """Whether to fetch the next panel during this one."""
    algorithm: str = field(kw_only=True)
    microkernel: str = field(kw_only=True)

    @property
    def variant(self) -> tuple[str, str]:
        return self.algorithm, self.microkernel


def default_tiling(shape: ProductShape) -> Tiling:
    """The width of a panel of weights does not depend on the rows, so products of any height can share them."""
    has_open_rows, shape = is_open(shape.rows), shape.typical
    usual, packs_rhs = 4 if shape.dot.isa.registers > 16 else 2, shape.algorithm is Algorithm.MATMUL
    if shape.microkernel.tile_rows:
        return _around_tile(shape, shape.microkernel.tile_rows, min(round_up(shape.vectors, 2), usual))
    if shape.holds_totals:
        vectors = min(shape.vectors, STREAMS if shape.rows == 1 else 2)
        tallest = FEW_ROWS if shape.algorithm is Algorithm.PACKED else _TALLEST_WITH_TOTALS
        return _around_tile(
            shape, min(shape.rows, tallest - tallest % shape.microkernel.row_granule), vectors
        )
    if shape.algorithm is Algorithm.PACKED:
        # Each vector is a stream, and registers also hold a packed word of each.
        rows = min(shape.rows, FEW_ROWS if shape.dot.isa.registers > 16 else 2, shape.most_rows(usual))
        return _around_tile(shape, rows, min(shape.vectors, STREAMS if rows == 1 else usual))
    if shape.algorithm is Algorithm.UNPACKED and shape.dot.element == "float32":
        widest = max(usual, 3)  # Fewer loads for each multiply, with every register in use.
    elif packs_rhs and shape.rows <= 2:
        widest = 8 // shape.rows  # Enough independent accumulators to hide the dot's latency.
    else:
        widest = shape.microkernel.widest_tile(usual, shape.words, shape.vectors, packs_rhs)
    vectors = ceil_div(shape.vectors, ceil_div(shape.vectors, widest))
    most = max(shape.microkernel.default_rows(shape.most_rows(vectors)), 1)
    rows = most if has_open_rows else _tile_rows(shape.rows, most, shape.microkernel.row_granule)
    return _around_tile(shape, rows, vectors)


def candidates(shape: ProductShape) -> list[Tiling]:
    """The default first, then the others, nearest to it first."""
    default, found, shape = default_tiling(shape), [], shape.typical
    for vectors in range(1, min(shape.vectors, 8 if shape.rows <= 3 or shape.words <= 8 else 6) + 1):
        most = min(shape.most_rows(vectors), shape.rows)
        heights = range(max(most * 2 // 3, 1), most + 1)
        if shape.microkernel.tile_rows:
            heights = range(default.rows, default.rows + (vectors % 2 == 0))
        for rows in heights:
            base, tiles = _around_tile(shape, rows, vectors), ceil_div(shape.rows, rows)
            counts = {min(max(base.blocks * factor // 4, 1), tiles) for factor in (1, 2, 4, 8, 16)}
            found += [
                replace(base, blocks=blocks, unroll=unroll, prefetch=prefetch)
                for blocks in sorted(counts)
                for unroll in ((1, 2, 4) if shape.is_plain else [base.unroll])
                for prefetch in (False, True)
            ]

    def distance(tiling: Tiling) -> float:
        """Changed fields, with small tiles last: they wait on their loads."""
        changed = sum(
            ours != theirs for ours, theirs in zip(vars(tiling).values(), vars(default).values(), strict=True)
        )
        return changed + 4 * max(1 - tiling.rows * tiling.vectors / (default.rows * default.vectors), 0)

    return list(dict.fromkeys([default, *sorted(found, key=distance)]))


def streams_of(shape: ProductShape, tiling: Tiling) -> int:
    """How many panels a tile spans. One that is alone with its weights waits for memory, and so takes several."""
    is_alone = tiling.rows == (1 if is_open(shape.rows) else shape.rows) and tiling.rows <= FEW_ROWS
    if not (is_alone and shape.may_stream):
        return 1
    isa, held = shape.dot.isa, shape.microkernel.accumulators(tiling.rows, tiling.vectors)
    if isa.words_per_load > 1 and tiling.rows > shape.microkernel.row_granule:
        held += tiling.vectors  # A word of weights waits in registers for the other rows.
    return min(max((isa.registers - 4) // held, 1), STREAMS)


def enough_blocks(fewest: int, most: int, others: int, cores: int) -> int:
    """Blocks that, times the `others` ways in which the work divides, leave two threads or `cores` little idle."""

    def busy(blocks: int, threads: int) -> float:
        tasks = blocks * others
        return tasks / (ceil_div(tasks, threads) * threads)

    counts = range(min(fewest, most), min(fewest + 2 * cores, most) + 1)
    return next((n for n in counts if busy(n, 2) > 0.98 and busy(n, cores) >= 0.75), counts[-1])


def blocks_on_call(count: Extent, longest: Index, others: Extent, cores: int) -> Expr:
    """The same for an open count of things, of which a block may hold `longest`."""
    fewest_others = max(substitute(others, dict.fromkeys(axes_in(others), 1)), 1)
    multiple = enough_blocks(1, 2 * cores, fewest_others, cores)
    return least(round_up(ceil_div(index(count), longest), multiple), count)


def _tile_rows(count: int, most: int, granule: int) -> int:
    """The tallest tile that leaves no sliver for the last one, which would wait on its loads."""
    if count <= most:
        return count

    def cost(rows: int) -> float:
        whole, rest = divmod(count, rows)
        return whole * (rows + 0.15) + (max(rest, most * 0.6) + 0.15 if rest else 0)

    return min(range(most, most * 2 // 3, -granule), key=cost)


def _around_tile(shape: ProductShape, rows: int, vectors: int) -> Tiling:
    tiles = ceil_div(shape.rows, rows)
    weight_size = shape.weight_size
    # Half of the second-level cache is left to the panels and the output.
    budget = min(shape.processor.l2_size // 2, _LARGEST_BLOCK)
    # Weights that stay in cache can be passed over often, so their blocks are small enough for the first level.
    block_size = _L1_BLOCK if weight_size <= budget else budget
    fewest = shape.microkernel.fewest_tiles(rows)
    if shape.algorithm is Algorithm.UNPACKED:
        fewest = ceil_div(_FEWEST_UNPACKED_ROWS, rows)
    if not shape.is_plain and weight_size > budget:
        # Each further block would fetch or unpack the weights again.
        block_size = shape.processor.l2_size // 2
    blocks = ceil_div(tiles, max(block_size // (rows * shape.row_size), fewest))
    others = shape.batches * shape.groups * ceil_div(shape.vectors, vectors)
    return Tiling(
        rows,
        vectors,
        blocks=enough_blocks(blocks, tiles, others, shape.processor.cores),
        unroll=2 if rows * vectors < 20 else 1,
        prefetch=weight_size > 2**15
        and (tiles > 1 or not shape.is_plain)
        and shape.algorithm is not Algorithm.FRESH_WINOGRAD,
        algorithm=shape.algorithm.value,
        microkernel=shape.microkernel.name,
    )
