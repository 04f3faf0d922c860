"""A product as the CUDA kernel sees it, and the tilings that it admits."""

import math
from collections.abc import Iterator
from dataclasses import replace

from bridge.relay_ops.dtypes import HALF_DTYPES, size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, is_open, typical
from bridge.targets.cuda.device.grid import VECTOR, int32
from bridge.targets.cuda.product.blocks.operands import BlockForm
from bridge.targets.cuda.product.costs import Card, default_tiling
from bridge.targets.cuda.product.operands import ImageLayout, element_size, matrix_piece
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, ProductShape, Tiling, dot_for, fits, tilings
from bridge.targets.kernel.code import Expr
from bridge.targets.kernel.patterns import half_of
from bridge.targets.kernel.problems import BlockMatmul, Matmul, over_batches
from bridge.targets.kernel.search_space import Fields, SearchSpace
from bridge.targets.kernel.terms import Load, Term, loads

_LARGE, _SMALL = 8192, 128
"""The open rows of a product, for its default tiling and for that of small calls."""
_FEW_BATCHES = 8


class CudaSearchSpace(SearchSpace[Tiling]):
    def __init__(self, arch: int, product: Node, lhs: Term) -> None:
        super().__init__(product)
        problem, size, dot = self.problem, element_size(lhs.dtype), dot_for(arch, lhs.dtype)
        half, is_scaled = half_of(product), False
        if isinstance(problem, BlockMatmul):
            form = BlockForm.of(product)
            size, is_scaled = size_of(form.dtype), form.dtype not in HALF_DTYPES
            dot = "dp4a" if form.dtype == "int8" and form.pitch % 32 else dot_for(arch, form.dtype)
            batches, m, n, k, piece = 1, problem.m, problem.n, form.depth, VECTOR
        elif isinstance(problem, Matmul):
            if not problem.has_weights:
                lhs = over_batches(product, lhs, product.inputs[0].shape)
            batches, m, n, k, piece = (
                problem.batches,
                problem.m,
                problem.n,
                problem.k,
                matrix_piece(lhs, problem.k),
            )
        else:
            image = ImageLayout.of(lhs, problem)
            batches, m, n = (
                problem.groups,
                problem.batches * problem.pixels,
                problem.out_channels // problem.groups,
            )
            k, piece = math.prod(problem.window.kernel) * image.channels, image.piece
        read = loads(lhs) if isinstance(problem, Matmul) and not isinstance(lhs, Load) else ()
        read_bytes = sum(size_of(load.dtype) for load in read if load.layout.innermost[1]) // size
        self.shape = ProductShape(arch, dot, batches, m, n, k * size, piece, half, is_scaled, read_bytes)
        self.default = default_tiling(self._with_rows(_LARGE))

    def _with_rows(self, rows: int) -> ProductShape:
        """With a number for each open extent."""

        def fixed(extent: Extent, size: int) -> int:
            return size if is_open(extent) else extent

        shape = self.shape
        return replace(
            shape,
            batches=fixed(shape.batches, _FEW_BATCHES),
            rows=fixed(shape.rows, rows),
            columns=fixed(shape.columns, rows),
            depth=typical(shape.depth),
        )

    def for_small_calls(self, tiling: Tiling) -> tuple[Expr, Tiling] | None:
        """Where the number of blocks is open: a test that they would leave the card half idle, and a smaller tiling."""
        blocks, small = tiling.blocks(self.shape), default_tiling(self._with_rows(_SMALL))
        if not is_open(blocks) or small.rows * small.columns >= tiling.rows * tiling.columns:
            return None
        return int32(blocks) < Card.of(self.shape.arch).multiprocessors // 2, small

    def candidates(self) -> list[Tiling]:
        return list(dict.fromkeys([self.default, *tilings(self._with_rows(_LARGE))]))

    def ranges(self, tiling: Tiling) -> dict[str, bool]:
        verdicts = {
            "warp_rows": tiling.warp_rows in (16, 32, 64),
            "warp_columns": tiling.warp_columns in (16, 32, 64),
            "rows": tiling.rows in [tiling.warp_rows * warps for warps in (1, 2, 4)],
            "columns": tiling.columns in [tiling.warp_columns * warps for warps in (1, 2)],
            "depth": tiling.depth in (32, 64, 128),
            "stages": 2 <= tiling.stages <= (4 if self.shape.arch >= TENSOR_CORE_ARCH else 2),
        }
        if all(verdicts.values()):
            verdicts["depth"] = fits(self.shape, tiling)
        return verdicts

    def format_1_shapes(self) -> Iterator[tuple[Fields, Fields]]:
        names = ("arch", "dot", "batches", "rows", "columns", "depth", "piece")
        fields = {name: getattr(self.shape, name) for name in names}
        if not (is_open(*fields.values()) or self.shape.half or self.shape.is_scaled):
            yield fields, {}
