"""The choices in a product's kernel, the rules that make them when nothing was tuned, and a tuner's options."""

import itertools
from dataclasses import dataclass

from bridge.targets.cuda.device.ptx import WARP
from bridge.targets.kernel.code import ceil_div, round_up

TENSOR_CORE_ARCH = 80
"""The first architecture with cp.async, and with mma on 16x8x32 bytes."""
_ENOUGH_BLOCKS = 160
"""More than the multiprocessors of the largest cards."""
_LONG_DEPTH = 512
"""Past this the main loop outweighs the epilogue."""


@dataclass(frozen=True)
class ProductShape:
    """`batches` products of (rows, depth) by (depth, columns). The depth is in bytes."""

    arch: int
    dot: str
    """One of "mma", "dp4a" and "fma"."""
    batches: int
    rows: int
    columns: int
    depth: int
    piece: int
    """The bytes of the left side that can be fetched at once: 4, 8 or 16."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    """A block's share of the result."""
    columns: int
    warp_rows: int
    """A warp's share of that, in multiples of 16."""
    warp_columns: int
    depth: int
    """The bytes of each row that one step of the main loop takes: 32, 64 or 128."""
    stages: int
    """The steps that shared memory holds: one in use, and the others on their way."""

    @property
    def variant(self) -> None:
        """There is one algorithm, and the card decides its instruction."""

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * WARP

    @property
    def accumulators(self) -> int:
        """How many accumulators one thread holds."""
        return self.warp_rows * self.warp_columns // WARP

    @property
    def resident(self) -> int:
        """Left to itself (0), the assembler spills a small block's registers to make room for one more."""
        return 0 if self.threads > 4 * WARP else 2 if self.accumulators > 64 else 3


# Rows and columns of a block, then of a warp. Large tiles read least memory; small ones fill the card.
_DEEP_TILES = [(128, 128, 64, 64), (128, 64, 64, 32)]
_TILES = [(128, 128, 32, 64), (128, 64, 32, 32), (64, 64, 32, 32), (128, 32, 32, 32), (64, 32, 16, 32)]
_TILES += [(128, 16, 32, 16), (32, 32, 16, 16)]


def shared_memory_limit(arch: int) -> int:
    """What a block may have on every card from this architecture on, all of which can run the artifact."""
    return 1024 * (99 if arch >= TENSOR_CORE_ARCH else 64)


def fits(shape: ProductShape, tiling: Tiling) -> bool:
    """Whether the card has the shared memory for a tiling, and a thread the registers."""
    fetches = tiling.rows * tiling.depth // (shape.piece * tiling.threads)
    shared = tiling.stages * (tiling.rows + tiling.columns) * tiling.depth
    return (
        tiling.accumulators <= (128 if shape.dot == "mma" else 32)
        and fetches <= 8
        and shared <= shared_memory_limit(shape.arch)
    )


def candidates(shape: ProductShape) -> list[Tiling]:
    """The default, then every tiling that fits and is not mostly padding."""
    tiles = [*_DEEP_TILES, (256, 128, 64, 64), (256, 64, 64, 64), (64, 128, 32, 64), *_TILES]
    stages = (2, 3, 4) if shape.arch >= TENSOR_CORE_ARCH else (2,)
    found = [
        Tiling(*tile, depth, count)
        for tile, depth, count in itertools.product(tiles, (32, 64, 128), stages)
        if tile[0] < 2 * max(shape.rows, 32)
        and tile[1] < 2 * max(shape.columns, 32)
        and depth < 2 * max(shape.depth, 32)
        and count <= max(ceil_div(shape.depth, depth), 2)
    ]
    return list(dict.fromkeys([default_tiling(shape), *(option for option in found if fits(shape, option))]))


def default_tiling(shape: ProductShape) -> Tiling:
    """The largest tile that wastes little at the edges and still gives every multiprocessor a block."""

    def blocks(tiling: Tiling) -> int:
        return shape.batches * ceil_div(shape.rows, tiling.rows) * ceil_div(shape.columns, tiling.columns)

    def area(tiling: Tiling) -> int:
        return blocks(tiling) * tiling.rows * tiling.columns

    tiles = _DEEP_TILES + _TILES if shape.depth > _LONG_DEPTH else _TILES
    options = [option for option in (_pipelined(shape, tile) for tile in tiles) if fits(shape, option)]
    least = min(map(area, options))
    tight = [option for option in options if area(option) <= 1.35 * least]
    return next((option for option in tight if blocks(option) >= _ENOUGH_BLOCKS), max(tight, key=blocks))


def _pipelined(shape: ProductShape, tile: tuple[int, int, int, int]) -> Tiling:
    """Small tiles do little in a step, so they take deep ones, to keep as many bytes on their way."""
    deepest = 128 if tile[0] + tile[1] <= 128 and shape.dot == "mma" else 64
    depths = [
        size for size in (128, 64) if size <= deepest and round_up(shape.depth, size) <= 1.15 * shape.depth
    ]
    stages = (4 if shape.depth >= 2 * _LONG_DEPTH else 3) if shape.arch >= TENSOR_CORE_ARCH else 2
    options = [Tiling(*tile, depth, stages) for depth in (*depths, 32)]
    return next((option for option in options if fits(shape, option)), options[-1])
