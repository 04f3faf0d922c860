"""The choices in a product's loop nest, and the rules that make them when nothing was tuned."""

from dataclasses import dataclass

from targets.code import ceil_div
from targets.x86.isa import Dot

_SECOND_LEVEL_CACHE = 2**20
_MOST_ROWS = 12
"""Each row of a tile needs an address, and there are 16 general registers."""


@dataclass(frozen=True)
class ProductShape:
    """`batches` products of (rows, words) by (words, groups * columns), with `row_size` new bytes in each row."""

    batches: int
    rows: int
    groups: int
    columns: int
    words: int
    row_size: int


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


def most_rows(dot: Dot, vectors: int) -> int:
    """Registers hold the totals, one row of weights and one spread activation."""
    return min((dot.isa.registers - vectors - 1 - dot.spare_registers) // vectors, _MOST_ROWS)


def default_tiling(dot: Dot, shape: ProductShape) -> Tiling:
    widest = 4 if dot.isa.registers > 16 else 2
    if shape.rows <= 2:
        widest = 8 // shape.rows  # Enough independent totals to hide the dot's latency.
    needed = ceil_div(shape.columns, dot.isa.lanes)
    vectors = ceil_div(needed, ceil_div(needed, widest))
    rows = _tile_rows(shape.rows, most_rows(dot, vectors))

    tiles = ceil_div(shape.rows, rows)
    weight_size = shape.groups * needed * shape.words * dot.isa.width
    # Weights that stay in cache can be passed over often, so their blocks are small enough for the first level.
    block_size = 2**14 if weight_size <= _SECOND_LEVEL_CACHE // 4 else _SECOND_LEVEL_CACHE // 4
    blocks = ceil_div(tiles, max(block_size // (rows * shape.row_size), 8))
    others = shape.batches * shape.groups * ceil_div(needed, vectors)
    if others % 2 or blocks * others < 4:
        blocks += blocks % 2  # An even split between threads.
    prefetch = weight_size > 2**15 and tiles > 1
    return Tiling(rows, vectors, min(blocks, tiles), 2 if rows * vectors < 20 else 1, prefetch)


def _tile_rows(total: int, most: int) -> int:
    """The tallest tile that leaves no sliver for the last one, which would wait on its loads."""
    if total <= most:
        return total

    def cost(rows: int) -> float:
        tiles = [rows] * (total // rows) + [total % rows] * bool(total % rows)
        return sum(max(each, most * 0.6) + 0.15 for each in tiles[-2:]) + (rows + 0.15) * (len(tiles) - 2)

    return min(range(most, most * 2 // 3, -1), key=cost)
