"""Set up the product kernels for each op that uses them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, input_zero_point, rhs_zero_point
from bridge.relay_ops.sizes import is_open
from bridge.targets.cuda.device.grid import all_of, int32
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.blocks.kernels import BlockProduct
from bridge.targets.cuda.product.depthwise import is_depthwise
from bridge.targets.cuda.product.driver import ProductKernel
from bridge.targets.cuda.product.operands import Image, Matrix, Source
from bridge.targets.cuda.product.space import CudaSearchSpace
from bridge.targets.cuda.product.thin import THIN, thin_side, write_thin
from bridge.targets.cuda.product.tiling import ProductShape, Tiling
from bridge.targets.cuda.product.weights import Weights, prepare_weights
from bridge.targets.kernel.code import Expr
from bridge.targets.kernel.problems import BlockMatmul, Convolution, Matmul, over_batches, problem_of, view_of
from bridge.targets.kernel.terms import Apply, Load, Term, loads, walk

_FEW_TILES = 256
"""The rows or columns up to which it is cheaper to compute an operand again for each tile than to store it."""
_FEW_STEPS = 3


def product_reads(product: Node, position: int, operand: Term) -> bool:
    problem = problem_of(product)
    if isinstance(operand, Load) or isinstance(problem, Convolution):
        return isinstance(operand, Load) or not is_depthwise(product)
    if isinstance(problem, BlockMatmul):
        return False
    if not is_open(others := product.shape[-1 - position]):
        return others <= _FEW_TILES
    # The call may have one query, and storing a conversion of all the keys would then be most of its work.
    tensors = [load for load in loads(operand) if isinstance(load.source, Node)]
    return (
        position == 1
        and len(tensors) == 1
        and sum(isinstance(part, Apply) for part in walk(operand)) <= _FEW_STEPS
    )


def write_product(
    writer: CudaWriter, product: Node, space: CudaSearchSpace | None, tiling: Tiling | None
) -> str:
    """With no tiling it is thin. With open axes, the host takes the first of up to three kernels that suits a call."""
    kernels, code = _kernels(writer, product), writer.code
    if space is None or tiling is None:
        kernels.write_thin()
        return f"thin {kernels.name}{kernels.detail}"
    shape, choices = space.shape, list[tuple[Expr, str, Callable[[], None]]]()
    if (extent := thin_side(product, writer.group.operands[0])) is not None:
        choices.append((int32(extent) <= THIN, "thin", kernels.write_thin))
    if other := space.for_small_calls(tiling):
        choices.append((other[0], str(other[1]), functools.partial(kernels.write_tiles, shape, other[1])))
    passed_over: list[Expr] = []
    for suits, _, write in choices:
        with code.when(all_of(*passed_over, suits)):
            write()
        passed_over.append(tirx.Not(suits))
    with code.when(all_of(*passed_over)):
        kernels.write_tiles(shape, tiling)
    dot = f"{shape.dot} on {shape.half}" if shape.half else shape.dot
    small = f", {' or '.join(text for _, text, _ in choices)} if small" if choices else ""
    return f"{kernels.name} by {dot}, {tiling} tiles{small}{kernels.detail}"


class _Kernels(NamedTuple):
    name: str
    detail: str
    write_thin: Callable[[], None]
    write_tiles: Callable[[ProductShape, Tiling], None]


def _kernels(writer: CudaWriter, product: Node) -> _Kernels:
    if isinstance(problem := problem_of(product), BlockMatmul):
        blocks = BlockProduct(writer, product)
        return _Kernels("dense", f", {blocks.description}", blocks.write_few_rows, blocks.write_tiles)
    name, left, right = _sides(writer, product, problem)

    def thin() -> None:
        assert isinstance(left[0], Matrix) and isinstance(right, Weights)
        write_thin(writer, product, left[0], right)

    return _Kernels(name, "", thin, functools.partial(_write_tiles, writer, left, right))


def _write_tiles(
    writer: CudaWriter, left: Sequence[Source], right: Weights | Matrix, shape: ProductShape, tiling: Tiling
) -> None:
    if isinstance(right, Weights):
        ProductKernel(writer, shape, tiling, left, right.packed(writer), right).write()
    else:
        ProductKernel(writer, shape, tiling, left, [right], None).write()


def _sides(
    writer: CudaWriter, product: Node, problem: Matmul | Convolution
) -> tuple[str, Sequence[Source], Weights | Matrix]:
    term = writer.group.operands[0]
    if isinstance(problem, Convolution):
        image = Image(writer, term, problem, input_zero_point(product))
        by_tap = np.moveaxis(centered_weights(product), 1, -1)
        by_tap = np.pad(by_tap, [(0, 0)] * (by_tap.ndim - 1) + [(0, image.channels - by_tap.shape[-1])])
        return (
            "convolution",
            [image],
            prepare_weights(product, by_tap.reshape(problem.groups, -1, image.depth)),
        )
    if not problem.has_weights:
        return (
            "matmul",
            [left_matrix(writer, product, term)],
            right_matrix(writer, product, writer.group.operands[1]),
        )
    digits = range(2 if term.dtype == "int16" else 1)
    left = [Matrix(writer, term, (1, problem.m, problem.k), digit=digit) for digit in digits]
    return "dense", left, prepare_weights(product, centered_weights(product)[None])


def left_matrix(writer: CudaWriter, product: Node, term: Term) -> Matrix:
    """Of a product of two activations."""
    matmul = problem_of(product)
    assert isinstance(matmul, Matmul)
    term = over_batches(product, term, product.inputs[0].shape)
    return Matrix(writer, term, (matmul.batches, matmul.m, matmul.k), input_zero_point(product))


def right_matrix(writer: CudaWriter, product: Node, term: Term, *, is_turned: bool = True) -> Matrix:
    """Its other side, with a row for each column of the result if it `is_turned`."""
    matmul, shape = problem_of(product), product.inputs[1].shape
    assert isinstance(matmul, Matmul)
    if is_turned:
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        term, shape = (
            view_of(term, lambda layout: layout.permuted(shape, order)),
            (*shape[:-2], matmul.n, matmul.k),
        )
    term = term if matmul.batches == 1 else over_batches(product, term, shape)
    return Matrix(writer, term, (matmul.batches, *shape[-2:]), rhs_zero_point(product))
