"""The variants and tilings that a product admits on a CPU."""

from collections.abc import Iterator
from dataclasses import replace

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import is_open, typical
from bridge.targets.cpu.product.algorithms import shape_of
from bridge.targets.cpu.product.tiling import (
    FEW_ROWS,
    Algorithm,
    ProductShape,
    Tiling,
    candidates,
    default_tiling,
)
from bridge.targets.cpu.product.variants import too_small_for_winograd, variants_of
from bridge.targets.cpu.vector.processor import USUAL_CORES, Processor
from bridge.targets.kernel.code import Expr, ceil_div, index
from bridge.targets.kernel.problems import Convolution
from bridge.targets.kernel.search_space import Fields, SearchSpace
from bridge.targets.kernel.terms import Term

_FORMAT_1_KINDS = {
    Algorithm.DENSE: "dense",
    Algorithm.MATMUL: "matmul",
    Algorithm.DIRECT: "convolution",
    Algorithm.BORDERS: "small convolution",
    Algorithm.WINOGRAD: "Winograd",
    Algorithm.FRESH_WINOGRAD: "small Winograd",
}


class CpuSearchSpace(SearchSpace[Tiling]):
    def __init__(self, processor: Processor, product: Node, lhs: Term) -> None:
        super().__init__(product)
        self.shapes = {
            (algorithm.value, microkernel.name): shape_of(processor, self.problem, algorithm, microkernel)
            for algorithm, microkernel in variants_of(processor.isa, product, lhs)
        }
        self.default = default_tiling(next(iter(self.shapes.values())))

    def shape_for(self, tiling: Tiling) -> ProductShape:
        return self.shapes[tiling.variant]

    def for_small_calls(self, tiling: Tiling) -> tuple[Expr, Tiling] | None:
        """If some calls are better served by another tiling: which ones, and that tiling."""
        shape = self.shape_for(tiling)
        if shape.algorithm is Algorithm.UNPACKED and is_open(shape.rows):
            packed = next(shape for shape in self.shapes.values() if shape.algorithm is Algorithm.PACKED)
            return index(shape.rows) <= FEW_ROWS, replace(
                default_tiling(packed), blocks=ceil_div(typical(shape.rows), FEW_ROWS)
            )
        if shape.may_stream and is_open(shape.rows) and tiling.rows > 1:
            return index(shape.rows) <= 1, replace(tiling, rows=1, blocks=typical(shape.rows))
        if tiling.algorithm != Algorithm.WINOGRAD:
            return None
        assert isinstance(self.problem, Convolution)
        direct = next(shape for shape in self.shapes.values() if shape.algorithm is Algorithm.DIRECT)
        is_small = too_small_for_winograd(direct.processor, self.problem)
        return None if is_small is None else (is_small, default_tiling(direct))

    def candidates(self) -> list[Tiling]:
        return [tiling for shape in self.shapes.values() for tiling in candidates(shape)]

    def ranges(self, tiling: Tiling) -> dict[str, bool]:
        """A tile that spills registers is slow but right. The limits keep its code small."""
        if tiling.variant not in self.shapes:
            return {
                "algorithm": any(tiling.algorithm == name for name, _ in self.shapes),
                "microkernel": False,
            }
        shape = self.shape_for(tiling).typical
        fits_rows, fits_vectors = (
            1 <= tiling.rows <= min(shape.rows, 16),
            1 <= tiling.vectors <= min(shape.vectors, 8),
        )
        if height := shape.microkernel.tile_rows:
            fits_rows, fits_vectors = tiling.rows == height, tiling.vectors in (2, 4, 6, 8)
        return {
            "rows": fits_rows,
            "vectors": fits_vectors,
            "blocks": 1 <= tiling.blocks <= ceil_div(shape.rows, max(tiling.rows, 1)),
            "unroll": 1 <= tiling.unroll <= 8,
        }

    def format_1_shapes(self) -> Iterator[tuple[Fields, Fields]]:
        for (algorithm, microkernel), shape in self.shapes.items():
            is_newer = shape.microkernel.splits_weights or shape.microkernel.has_signed_lhs
            if shape == shape.typical and shape.is_plain and not is_newer:
                yield _format_1(shape), {"algorithm": algorithm, "microkernel": microkernel}


def _format_1(shape: ProductShape) -> Fields:
    """The key in format 1: the kernel's own view of a product, less the fields that have their defaults."""
    isa, cores = shape.processor.isa, shape.processor.cores
    described = {"name": isa.name, "lanes": isa.lanes, "registers": isa.registers, "vnni": isa.has_byte_dot}
    if isa.has_byte_permutes:
        described["byte_permutes"] = True
    fields: Fields = {
        "kind": _FORMAT_1_KINDS[shape.algorithm],
        "dot": {"isa": described, "element": shape.dot.element},
    }
    fields |= {
        name: getattr(shape, name) for name in ("batches", "rows", "groups", "columns", "words", "row_size")
    }
    if cores != USUAL_CORES:
        fields["cores"] = cores
    if shape.microkernel.sum_length:
        fields["stretch"] = shape.microkernel.sum_length
    return fields
