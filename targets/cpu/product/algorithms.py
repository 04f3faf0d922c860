"""For each algorithm: the matrix product that it makes of a problem, and the two sides that feed the driver."""

import functools
import math

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import input_zero_point, rhs_zero_point
from bridge.relay_ops.ranges import Range
from bridge.relay_ops.sizes import Extent, is_open
from bridge.targets.cpu.product.blocks.kernel import write_blocks
from bridge.targets.cpu.product.blocks.weights import GRANULE
from bridge.targets.cpu.product.driver import ProductKernel
from bridge.targets.cpu.product.lhs.borders import BorderRows
from bridge.targets.cpu.product.lhs.image import Band, ImageRows, as_planes, run_length
from bridge.targets.cpu.product.lhs.matrix import MatrixRows
from bridge.targets.cpu.product.lhs.strip import Strip
from bridge.targets.cpu.product.microkernels.base import Microkernel
from bridge.targets.cpu.product.operands import DotWeights, Operand, prepare_weights
from bridge.targets.cpu.product.panels import ActivationPanels, ConstantPanels
from bridge.targets.cpu.product.tiles import TileKernel, TilePanels, TileRows
from bridge.targets.cpu.product.tiling import Algorithm, ProductShape, Tiling, streams_of
from bridge.targets.cpu.product.winograd import kernel as winograd
from bridge.targets.cpu.product.winograd.filters import POSITIONS
from bridge.targets.cpu.vector.processor import Processor
from bridge.targets.cpu.vector.writer import CpuWriter, reads_vectors
from bridge.targets.kernel.code import ceil_div, round_up
from bridge.targets.kernel.problems import BlockMatmul, Convolution, Matmul, Problem, over_batches, problem_of
from bridge.targets.kernel.terms import Term, is_gathered, viewed

_DESCRIPTIONS = {
    Algorithm.DENSE: "dense",
    Algorithm.MATMUL: "matmul",
    Algorithm.DIRECT: "convolution",
    Algorithm.BORDERS: "small convolution",
    Algorithm.WINOGRAD: "Winograd",
    Algorithm.FRESH_WINOGRAD: "small Winograd",
    Algorithm.PACKED: "dense of few rows",
    Algorithm.UNPACKED: "dense",
}


def product_reads(problem: Problem, position: int, operand: Term) -> bool:
    if isinstance(problem, Matmul):
        return position == 1 or not is_gathered(operand)
    if reads_vectors(operand, problem.input_shape):
        return True
    return not problem.is_pointwise and as_planes(operand, problem.input_shape) is not None


def as_matrix(problem: Problem, lhs: Term) -> Term | None:
    """The left side as rows of K elements. An image is that for a 1x1 window, if its strides can be a view."""
    if isinstance(problem, Matmul):
        return lhs
    if not problem.is_pointwise:
        return None
    shape, steps = problem.input_shape, (1, *problem.window.strides, 1)
    ranges = [Range(0, ceil_div(size, step), step) for size, step in zip(shape, steps, strict=True)]
    return viewed(lhs, lambda layout: layout.sliced(shape, ranges))


def matrix_sizes(problem: Problem) -> tuple[Extent, Extent, Extent, Extent]:
    """Batches, M, N and K."""
    if isinstance(problem, Matmul):
        return problem.batches, problem.m, problem.n, problem.k
    return 1, problem.batches * problem.pixels, problem.out_channels, problem.in_channels


def shape_of(
    processor: Processor, problem: Problem, algorithm: Algorithm, microkernel: type[Microkernel]
) -> ProductShape:
    dot = microkernel.dot_for(processor.isa)
    shape = functools.partial(ProductShape, processor=processor, algorithm=algorithm, microkernel=microkernel)
    if isinstance(problem, BlockMatmul):
        words = ceil_div(problem.k, problem.block_size) * round_up(problem.block_size, GRANULE) // dot.k_step
        return shape(rows=problem.m, columns=problem.n, words=words, row_size=4 * words)
    if algorithm in (Algorithm.DENSE, Algorithm.MATMUL):
        batches, m, n, k = matrix_sizes(problem)
        words = round_up(ceil_div(k, dot.k_step), microkernel.word_granule)
        return shape(batches=batches, rows=m, columns=n, words=words, row_size=4 * words)
    assert isinstance(problem, Convolution)
    window, groups, channels = problem.window, problem.groups, problem.in_channels // problem.groups
    taps, pixel_size = math.prod(window.kernel), problem.in_channels * dot.element_size
    if algorithm is Algorithm.DIRECT:
        run = run_length(window, channels, groups)
        return shape(
            rows=problem.batches * problem.pixels,
            groups=groups,
            columns=problem.out_channels // groups,
            words=taps * channels // run * ceil_div(run, dot.k_step),
            row_size=pixel_size * math.prod(window.strides),
        )
    shape, words = functools.partial(shape, columns=problem.out_channels), ceil_div(channels, dot.k_step)
    if algorithm is Algorithm.BORDERS:
        return shape(batches=problem.batches, rows=problem.pixels, words=taps * words, row_size=pixel_size)
    return shape(
        rows=problem.batches * winograd.patches_in(problem),
        words=POSITIONS * words,
        row_size=POSITIONS * winograd.patch_pitch(processor.isa, channels),
    )


def write_product(writer: CpuWriter, product: Node, shape: ProductShape, tiling: Tiling) -> str:
    problem = problem_of(product)
    if isinstance(problem, BlockMatmul):
        write_blocks(writer, product, shape, tiling)
    elif shape.algorithm is Algorithm.DENSE:
        _write_dense(writer, product, problem, shape, tiling)
    elif isinstance(problem, Matmul):
        _write_matmul(writer, product, problem, shape, tiling)
    else:
        _write_convolution(writer, product, problem, shape, tiling)
    tiles = f"{tiling.rows}x{tiling.vectors * writer.isa.lanes} tiles"
    sums = f", 16-bit sums of {length}" if (length := shape.microkernel.sum_length) else ""
    blocks = (
        f", {problem.bits}-bit weights in blocks of {problem.block_size}"
        if isinstance(problem, BlockMatmul)
        else ""
    )
    unit = " on AMX" if shape.microkernel.tile_rows else ""
    if shape.microkernel.splits_weights:
        unit = ", split weights"
    if shape.microkernel.has_signed_lhs:
        unit = ", signed activations"
    if (streams := streams_of(shape, tiling)) > 1:
        unit += f", {streams} at once"
    return f"{_DESCRIPTIONS[shape.algorithm]} in {shape.dot.element}{blocks}, {tiles}{unit}{sums}"


def _write_dense(
    writer: CpuWriter, product: Node, problem: Problem, shape: ProductShape, tiling: Tiling
) -> None:
    (_, m, n, k), term = matrix_sizes(problem), as_matrix(problem, writer.group.operands[0])
    assert term is not None
    element = "int8" if shape.microkernel.has_signed_lhs else shape.dot.element
    weights, left = (
        prepare_weights(product, shape.dot),
        Operand(writer, term, input_zero_point(product), element),
    )
    if shape.microkernel.tile_rows:
        TileKernel(shape, TileRows(left, (m, k)), TilePanels(left, weights), tiling).write()
        return
    sum_factor = None if weights.zero_points is None else 1
    rows = MatrixRows(left, shape.dot, (1, m, k), sum_factor, shape.microkernel.rewrites_lhs)
    runs = shape.microkernel.in_panels(weights.values.reshape(n, k))[None, :, None]
    ProductKernel(shape, rows, ConstantPanels(left, weights, runs), tiling).write()


def _write_matmul(
    writer: CpuWriter, product: Node, matmul: Matmul, shape: ProductShape, tiling: Tiling
) -> None:
    (lhs, rhs), (left_term, right_term), dot = product.inputs, writer.group.operands, shape.dot
    if matmul.batches != 1:
        right_term = over_batches(product, right_term, rhs.shape)
    left = Operand(
        writer, over_batches(product, left_term, lhs.shape), input_zero_point(product), dot.element
    )
    right = Operand(writer, right_term, rhs_zero_point(product), dot.element.removeprefix("u"))
    panels = ActivationPanels(left, right, dot, (matmul.batches, matmul.k, matmul.n))
    sum_factor = -right.zero_point if panels.has_terms and right.zero_point else None
    rows = MatrixRows(
        left, dot, (matmul.batches, matmul.m, matmul.k), sum_factor, shape.microkernel.rewrites_lhs
    )
    ProductKernel(shape, rows, panels, tiling).write()


def _write_convolution(
    writer: CpuWriter, product: Node, conv: Convolution, shape: ProductShape, tiling: Tiling
) -> None:
    dot, term, zero_point = shape.dot, writer.group.operands[0], input_zero_point(product)
    weights = prepare_weights(product, dot)
    values = weights.values
    if shape.algorithm in (Algorithm.WINOGRAD, Algorithm.FRESH_WINOGRAD):
        winograd.write_winograd(Operand(writer, term, zero_point, "uint8"), conv, values, shape, tiling)
        return
    is_long_line = is_open(conv.image[1]) and conv.image[0] == conv.window.spans[0] == conv.output[0] == 1
    kind = Strip if is_long_line and conv.window.before[0] == 0 else Band
    band = kind(Operand(writer, term, zero_point, dot.element), dot, conv.input_shape, conv.window)
    by_tap = values.transpose(0, 2, 3, 1)
    if shape.algorithm is Algorithm.DIRECT:
        rows = ImageRows(band, conv.groups)
        runs = by_tap.reshape(conv.groups, shape.columns, -1, rows.run)
        ProductKernel(shape, rows, ConstantPanels(band.operand, weights, runs), tiling).write()
        return
    borders = BorderRows(band)
    boxes = borders.arrange(tiling.rows)
    tap_sets = [DotWeights(dot, values[:, :, ys.start : ys.stop, xs.start : xs.stop]) for ys, xs in boxes]
    runs = by_tap.reshape(1, shape.columns, -1, conv.in_channels)
    ProductKernel(shape, borders, ConstantPanels(band.operand, weights, runs, tap_sets), tiling).write()
