"""Set up the product kernel for each op that uses it."""

import math
from collections.abc import Callable

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cpu.product.depthwise import write_depthwise
from bridge.targets.cpu.product.driver import Product
from bridge.targets.cpu.product.lhs.borders import BorderRows, plan_tiles, products_in
from bridge.targets.cpu.product.lhs.image import Band, ImageRows, as_planes
from bridge.targets.cpu.product.lhs.matrix import MatrixRows
from bridge.targets.cpu.product.microkernels.short_sums import stretch_for
from bridge.targets.cpu.product.operands import Operand, Weights, prepare_weights, takes_bytes
from bridge.targets.cpu.product.panels import ActivationPanels, ConstantPanels
from bridge.targets.cpu.product.tiling import ChooseTiling, ProductShape
from bridge.targets.cpu.product.winograd import kernel as winograd
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.patterns import geometry, input_zero_point, is_conv
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Term, is_gathered, loads, viewed


def product_reads(anchor: Node, position: int, operand: Term) -> bool:
    shape = anchor.inputs[position].shape
    if not all(each.layout.split(shape) is not None for each in loads(operand)):
        return False
    if is_conv(anchor):
        return not is_gathered(operand) or (
            as_planes(operand, shape) is not None and not _is_pointwise(anchor)
        )
    return position == 1 or not is_gathered(operand)


def _is_pointwise(conv: Node) -> bool:
    window, groups = geometry(conv)
    return window.kernel == (1, 1) and not any(window.padding) and groups == 1


def _view(term: Term, view: Callable[[Layout], Layout | None]) -> Term:
    found = viewed(term, view)
    assert found is not None, "product_reads admits only operands that split along their axes"
    return found


def write_matmul(writer: CpuWriter, anchor: Node, choose: ChooseTiling) -> str:
    (lhs, rhs), (left_term, right_term) = anchor.inputs, writer.group.operands
    depth, columns = lhs.shape[-1], anchor.shape[-1]
    if anchor.op != "qnn.batch_matmul" and rhs.is_constant and len(rhs.shape) == 2:
        return _write_dense(writer, anchor, left_term, (1, anchor.size // columns, depth), choose)

    def over_batches(node: Node, term: Term) -> Term:
        return _view(
            term, lambda layout: layout.broadcast(node.shape, (*anchor.shape[:-2], *node.shape[-2:]))
        )

    batches, rows = math.prod(anchor.shape[:-2]), anchor.shape[-2]
    left_term = over_batches(lhs, left_term)
    if math.prod(rhs.shape[:-2]) == 1:
        batches, rows = 1, batches * rows
    else:
        right_term = over_batches(rhs, right_term)
    op = anchor.qnn
    dot = Dot(
        writer.isa, "float32" if op is None else "uint8" if takes_bytes(writer.isa, anchor) else "int16"
    )
    left = Operand(writer, left_term, input_zero_point(anchor), dot.element)
    right_zero = op.rhs_zero_point if isinstance(op, qnn.BatchMatmul) else 0
    right = Operand(writer, right_term, right_zero, dot.element.removeprefix("u"))
    panels = ActivationPanels(left, right, dot, (batches, depth, columns))
    matrix = MatrixRows(left, dot, (batches, rows, depth), -right.zero_point if panels.has_terms else None)
    shape = ProductShape(
        "matmul", dot, batches, rows, 1, columns, matrix.words, matrix.row_size, writer.cores
    )
    return Product(shape, matrix, panels, choose(shape)).write()


def _write_dense(
    writer: CpuWriter, anchor: Node, term: Term, rows: tuple[int, int, int], choose: ChooseTiling
) -> str:
    weights = prepare_weights(writer.isa, anchor, sums_rows=True, splits_excess=True)
    dot, columns = weights.dot, len(weights.values)
    left = Operand(writer, term, input_zero_point(anchor), dot.element)
    matrix = MatrixRows(left, dot, rows, None if weights.zero_points is None else 1)
    panels = ConstantPanels(left, weights, weights.values.reshape(1, columns, 1, -1))
    stretch = stretch_for(anchor, weights, rows[1])
    shape = ProductShape(
        "dense", dot, 1, rows[1], 1, columns, matrix.words, matrix.row_size, writer.cores, stretch
    )
    return Product(shape, matrix, panels, choose(shape)).write()


def write_conv(writer: CpuWriter, anchor: Node, choose: ChooseTiling) -> str:
    (window, groups), image, term = geometry(anchor), anchor.inputs[0].shape, writer.group.operands[0]
    outputs, pixels = anchor.shape[-1], anchor.size // anchor.shape[-1]
    if _is_pointwise(anchor):
        ranges = [range(0, size, step) for size, step in zip(image, (1, *window.strides, 1), strict=True)]
        if (sampled := viewed(term, lambda layout: layout.sliced(image, ranges))) is not None:
            return _write_dense(writer, anchor, sampled, (1, pixels, image[-1]), choose)

    is_depthwise = 1 < groups == image[-1] == outputs
    weights = prepare_weights(writer.isa, anchor, sums_rows=False, splits_excess=not is_depthwise)
    dot, values = weights.dot, weights.values
    narrowest = Operand(writer, term, input_zero_point(anchor), "uint8" if anchor.qnn else "float32")
    if is_depthwise:
        return write_depthwise(Band(narrowest, Dot(writer.isa, narrowest.element), image, window), weights)
    if (
        anchor.qnn
        and groups == 1
        and winograd.applies(writer.isa, window, image, values, narrowest.zero_point)
    ):
        return winograd.write_winograd(narrowest, image, window, values, choose)
    band = Band(Operand(writer, term, input_zero_point(anchor), dot.element), dot, image, window)
    stretch = stretch_for(anchor, weights, pixels // image[0]) if groups == 1 else 0
    if groups == 1 and _skips_much_padding(band, outputs):
        return _write_small_image(band, weights, stretch, choose)
    rows = ImageRows(band, groups)
    runs = values.transpose(0, 2, 3, 1).reshape(groups, outputs // groups, -1, rows.run)
    words = runs.shape[2] * rows.words
    shape = ProductShape(
        "convolution", dot, 1, pixels, groups, outputs // groups, words, rows.row_size, writer.cores, stretch
    )
    return Product(shape, rows, ConstantPanels(band.operand, weights, runs), choose(shape)).write()


def _skips_much_padding(band: Band, outputs: int) -> bool:
    """With few channels, the shorter loops would cost more than the skipped taps save."""
    pixels = math.prod(band.output)
    if not 16 <= pixels <= 1024 or min(band.shape[3], outputs) < 64:
        return False
    needed = min(products_in(plan_tiles(band.window, band.shape[1:3], height)) for height in (5, 6))
    return needed < 0.97 * pixels * math.prod(band.window.kernel)


def _write_small_image(band: Band, weights: Weights, stretch: int, choose: ChooseTiling) -> str:
    dot, values, rows = weights.dot, weights.values, BorderRows(band)
    runs = values.transpose(0, 2, 3, 1).reshape(1, len(values), -1, values.shape[1])
    words = runs.shape[2] * rows.words
    shape = ProductShape(
        "small convolution",
        dot,
        band.shape[0],
        rows.rows,
        1,
        len(values),
        words,
        rows.row_size,
        band.writer.cores,
        stretch,
    )
    tiling = choose(shape)
    boxes = rows.arrange(tiling.rows)
    variants = [Weights(dot, values[:, :, ys.start : ys.stop, xs.start : xs.stop]) for ys, xs in boxes]
    return Product(shape, rows, ConstantPanels(band.operand, weights, runs, variants), tiling).write()
