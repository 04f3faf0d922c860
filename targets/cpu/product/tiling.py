"""The choices in a product's loop nest: the rules that make them, and the ones that a tuner may try."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.kernel.code import ceil_div

USUAL_CORES = 4
"""Unless the target has -num-cores. Fewer threads than this lose next to nothing."""
_SECOND_LEVEL_CACHE = 2**20
_MOST_ROWS = 12
"""Each row of a tile needs an address, and there are 16 general registers."""


@dataclass(frozen=True)
class ProductShape:
    """`batches` products of (rows, words) by (words, groups * columns)."""

    kind: str
    dot: Dot
    batches: int
    rows: int
    groups: int
    columns: int
    words: int
    row_size: int
    """Bytes that each further row adds to a block."""
    cores: int = USUAL_CORES
    """How many threads there should be work for."""
    stretch: int = 0
    """Words that `short_sums` adds in 16 bits, if it is used."""

    @property
    def vectors(self) -> int:
        return ceil_div(self.columns, self.dot.isa.lanes)


@dataclass(frozen=True)
class Tiling:
    rows: int
    """Rows of the register tile."""
    vectors: int
    """Its width, and so that of a panel of packed weights."""
    blocks: int
    """Runs of tiles. A block is staged once, and stays in cache while every panel passes over it."""
    unroll: int = 1
    """Words for each turn of the innermost loop."""
    prefetch: bool = False
    """Whether to fetch the next panel during this one."""


ChooseTiling = Callable[[ProductShape], Tiling]


def default_tiling(shape: ProductShape) -> Tiling:
    widest = 4 if shape.dot.isa.registers > 16 else 2
    if shape.rows <= 2:
        widest = 8 // shape.rows  # Enough independent totals to hide the dot's latency.
    elif (shape.dot.element == "uint8" and not shape.dot.isa.has_byte_dot) and widest < 4 <= shape.vectors:
        # Shallow products spend their time in the output stage, which is faster on long rows.
        widest = 8 if shape.kind == "matmul" and shape.words <= 8 else 4 if shape.words <= 2 else widest
    vectors = ceil_div(shape.vectors, ceil_div(shape.vectors, widest))
    most = _most_rows(shape.dot, vectors) - bool(shape.stretch)  # Short sums leave room for some totals.
    return _around_tile(shape, _tile_rows(shape.rows, most), vectors)


def candidates(shape: ProductShape) -> list[Tiling]:
    """The default first, then the others, nearest to it first."""
    default, found = default_tiling(shape), []
    for vectors in range(1, min(shape.vectors, 8 if shape.rows <= 3 or shape.words <= 8 else 6) + 1):
        most = min(_most_rows(shape.dot, vectors), shape.rows)
        for rows in range(max(most * 2 // 3, 1), most + 1):
            base, tiles = _around_tile(shape, rows, vectors), ceil_div(shape.rows, rows)
            counts = {min(max(base.blocks * factor // 4, 1), tiles) for factor in (1, 2, 4, 8, 16)}
            found += [
                replace(base, blocks=blocks, unroll=unroll, prefetch=prefetch)
                for blocks in sorted(counts)
                for unroll in (1, 2, 4)
                for prefetch in (False, True)
            ]

    def distance(tiling: Tiling) -> float:
        """Changed fields, with small tiles last: they wait on their loads."""
        changed = sum(
            ours != theirs for ours, theirs in zip(vars(tiling).values(), vars(default).values(), strict=True)
        )
        return changed + 4 * max(1 - tiling.rows * tiling.vectors / (default.rows * default.vectors), 0)

    return list(dict.fromkeys([default, *sorted(found, key=distance)]))


def enough_blocks(fewest: int, most: int, others: int, cores: int) -> int:
    """Blocks that, times the `others` ways in which the work divides, leave two threads or `cores` little idle."""

    def busy(blocks: int, threads: int) -> float:
        tasks = blocks * others
        return tasks / (ceil_div(tasks, threads) * threads)

    counts = range(min(fewest, most), min(fewest + 2 * cores, most) + 1)
    return next((n for n in counts if busy(n, 2) > 0.98 and busy(n, cores) >= 0.75), counts[-1])


def _most_rows(dot: Dot, vectors: int) -> int:
    """Registers hold the totals, one row of weights and one spread activation."""
    return max(min((dot.isa.registers - vectors - 1 - dot.temporaries) // vectors, _MOST_ROWS), 1)


def _tile_rows(total: int, most: int) -> int:
    """The tallest tile that leaves no sliver for the last one, which would wait on its loads."""
    if total <= most:
        return total

    def cost(rows: int) -> float:
        whole, rest = divmod(total, rows)
        return whole * (rows + 0.15) + (max(rest, most * 0.6) + 0.15 if rest else 0)

    return min(range(most, most * 2 // 3, -1), key=cost)


def _around_tile(shape: ProductShape, rows: int, vectors: int) -> Tiling:
    tiles = ceil_div(shape.rows, rows)
    weight_size = shape.groups * shape.vectors * shape.words * shape.dot.isa.width
    # Weights that stay in cache can be passed over often, so their blocks are small enough for the first level.
    block_size = 2**14 if weight_size <= _SECOND_LEVEL_CACHE // 4 else _SECOND_LEVEL_CACHE // 4
    fewest_tiles = 128 // rows if shape.stretch else 8  # Short sums cost each block one more row.
    blocks = ceil_div(tiles, max(block_size // (rows * shape.row_size), fewest_tiles))
    blocks = enough_blocks(
        blocks, tiles, shape.batches * shape.groups * ceil_div(shape.vectors, vectors), shape.cores
    )
    prefetch = weight_size > 2**15 and tiles > 1 and shape.kind != "small Winograd"
    return Tiling(rows, vectors, blocks, 2 if rows * vectors < 20 else 1, prefetch)
