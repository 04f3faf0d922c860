"""The choices in a product's kernel, and those that fit a card."""

import itertools
from dataclasses import dataclass

from bridge.relay_ops.sizes import Extent, is_open
from bridge.targets.cuda.device.ptx import WARP
from bridge.targets.kernel.code import ceil_div

TENSOR_CORE_ARCH = 80
"""The first architecture with cp.async, and with mma on 16x8x32 bytes."""


def dot_for(arch: int, dtype: str) -> str:
    return "fma" if dtype == "float32" else "mma" if arch >= TENSOR_CORE_ARCH else "dp4a"


@dataclass(frozen=True)
class ProductShape:
    """`batches` products of (rows, depth) by (depth, columns). The depth is in bytes."""

    arch: int
    dot: str
    """One of "mma", "dp4a" and "fma"."""
    batches: Extent
    rows: Extent
    columns: Extent
    depth: Extent
    piece: int
    """The bytes of the left side that can be fetched at once: 4, 8 or 16."""
    half: str = ""
    """The type of both sides, if they are 16-bit floats."""
    is_scaled: bool = False
    """Whether each accumulator has a result beside it, for weights in blocks."""
    read_bytes: int = 0
    """Where the left side is computed as it is read: the bytes that each of its own comes from."""

    def dtypes(self, left: str, right: str) -> tuple[str, str]:
        """What is multiplied, from what is stored."""
        return (self.half, self.half) if self.half else (left, right)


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

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"

    def blocks(self, shape: ProductShape) -> Extent:
        return shape.batches * ceil_div(shape.rows, self.rows) * ceil_div(shape.columns, self.columns)

    def stages_for(self, depth: Extent) -> int:
        return self.stages if is_open(depth) else min(self.stages, ceil_div(depth, self.depth))

    def shared_memory(self, depth: Extent) -> int:
        return self.stages_for(depth) * (self.rows + self.columns) * self.depth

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
_TILES = [
    *((256, 128, 64, 64), (256, 64, 64, 64), (128, 128, 64, 64), (128, 128, 32, 64), (128, 64, 64, 32)),
    *((128, 64, 32, 32), (64, 128, 32, 64), (64, 64, 32, 32), (128, 32, 32, 32), (64, 32, 16, 32)),
    *((32, 64, 16, 32), (128, 16, 32, 16), (32, 32, 16, 16)),
]


def shared_memory_limit(arch: int) -> int:
    """What a block may have on every card from this architecture on, all of which can run the artifact."""
    return 1024 * (99 if arch >= TENSOR_CORE_ARCH else 64)


def fits(shape: ProductShape, tiling: Tiling) -> bool:
    """Whether the card has the shared memory for a tiling, and a thread the registers."""
    fetches = tiling.rows * tiling.depth // (shape.piece * tiling.threads)
    shared = tiling.stages * (tiling.rows + tiling.columns) * tiling.depth
    most = 32 if shape.dot != "mma" else 128 if not shape.is_scaled else 32 if tiling.resident else 64
    return tiling.accumulators <= most and fetches <= 8 and shared <= shared_memory_limit(shape.arch)


def tilings(shape: ProductShape) -> list[Tiling]:
    """Every one that fits, and is not mostly padding."""
    stages = (2, 3, 4) if shape.arch >= TENSOR_CORE_ARCH else (2,)
    found = [
        Tiling(*tile, depth, count)
        for tile, depth, count in itertools.product(_TILES, (32, 64, 128), stages)
        if tile[0] < 2 * max(shape.rows, 32)
        and tile[1] < 2 * max(shape.columns, 32)
        and depth < 2 * max(shape.depth, 32)
        and count <= max(ceil_div(shape.depth, depth), 2)
    ]
    return [option for option in found if fits(shape, option)]
