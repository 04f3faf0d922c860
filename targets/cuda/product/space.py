"""A product as the CUDA kernel sees it, and the tilings that it admits."""

import math
from collections.abc import Iterator

from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.product.operands import ImageLayout, element_size, matrix_piece
from bridge.targets.cuda.product.tiling import (
    TENSOR_CORE_ARCH,
    ProductShape,
    Tiling,
    candidates,
    default_tiling,
    fits,
)
from bridge.targets.kernel.problems import Matmul, over_batches
from bridge.targets.kernel.search_space import Fields, SearchSpace
from bridge.targets.kernel.terms import Term


class CudaSearchSpace(SearchSpace[Tiling]):
    def __init__(self, arch: int, product: Node, lhs: Term) -> None:
        super().__init__(product)
        problem, size = self.problem, element_size(lhs.dtype)
        dot = "fma" if lhs.dtype == "float32" else "mma" if arch >= TENSOR_CORE_ARCH else "dp4a"
        if isinstance(problem, Matmul):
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
        self.shape = ProductShape(arch, dot, batches, rows=m, columns=n, depth=k * size, piece=piece)
        self.default = default_tiling(self.shape)

    def candidates(self) -> list[Tiling]:
        return candidates(self.shape)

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
        yield {name: getattr(self.shape, name) for name in names}, {}
