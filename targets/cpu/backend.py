"""CPUs with one of the instruction sets in `targets.cpu.isa`."""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.target import Target

from bridge.relay_ops.ir.elementwise import divides_integers
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.traits import Trait
from bridge.targets.backend import KernelBackend, Plan
from bridge.targets.cpu.attention import write_attention
from bridge.targets.cpu.kernels import elementwise, grid_sample, normalize, pool, resize
from bridge.targets.cpu.kernels.bag import write_bag
from bridge.targets.cpu.product import algorithms
from bridge.targets.cpu.product.depthwise import write_depthwise
from bridge.targets.cpu.product.space import CpuSearchSpace
from bridge.targets.cpu.product.thin import is_thin, write_thin
from bridge.targets.cpu.product.tiling import Tiling
from bridge.targets.cpu.recurrence import write_recurrence
from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.cpu.vector.processor import Processor
from bridge.targets.cpu.vector.writer import CpuWriter, reads_vectors
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.patterns import Pattern, half_of
from bridge.targets.kernel.problems import Convolution, problem_of
from bridge.targets.kernel.terms import Term
from bridge.targets.portable.loops import index_check, put, schedule_for_cpu
from bridge.targets.portable.sorting import sort

_KERNELS = {
    Pattern.ATTENTION: write_attention,
    Pattern.SOFTMAX: normalize.write_softmax,
    Pattern.LAYER_NORM: normalize.write_layer_norm,
    Pattern.CHOOSE_PARAMS: normalize.write_choose_params,
    Pattern.ROW_REDUCTION: normalize.write_row_reduction,
    Pattern.POOL: pool.write_pool,
    Pattern.CONCAT: elementwise.write_concat,
    Pattern.RESIZE: resize.write_resize,
    Pattern.GRID_SAMPLE: grid_sample.write_grid_sample,
    Pattern.BAG: write_bag,
    Pattern.RECURRENCE: write_recurrence,
    Pattern.PAD: elementwise.write_pad,
    Pattern.TAKE: elementwise.write_take,
}


class CpuBackend(KernelBackend[CpuWriter]):
    wants_2d_convolutions = True
    wants_short_gates = True
    kernels = _KERNELS

    def __init__(self, target: Target, isa: Isa) -> None:
        super().__init__(target)
        self.processor = Processor.of(target, isa)
        self.rank = (isa.has_byte_dot, isa.lanes, isa.has_byte_permutes, isa.has_tiles, isa.has_matrix_dot)

    def anchors(self, node: Node) -> bool:
        return (
            super().anchors(node)
            and not half_of(node)
            and (node.dtype == "float32" or not node.has(Trait.REDUCTION))
        )

    def inlines(self, node: Node) -> bool:
        # An unused lane holds zero, which an integer division would trap on.
        return super().inlines(node) and not divides_integers(node)

    def reads(self, anchor: Node, position: int, operand: Term) -> bool:
        if anchor.op == "concat":
            shape = anchor.inputs[position].shape
            rows = math.prod(shape[: int(anchor.attrs.axis)])
            return reads_vectors(operand, (rows, math.prod(shape) // rows))
        return (anchor.op, position) == ("image.grid_sample", 1) or super().reads(anchor, position, operand)

    def writer(self, group: Group) -> CpuWriter:
        return CpuWriter(self.processor, group)

    def write_elementwise(self, writer: CpuWriter) -> str:
        return elementwise.write_elementwise(writer)

    def product_reads(self, product: Node, position: int, operand: Term) -> bool:
        return algorithms.product_reads(problem_of(product), position, operand)

    def search_space(self, product: Node, group: Group) -> CpuSearchSpace | None:
        problem = problem_of(product)
        if (isinstance(problem, Convolution) and problem.is_depthwise) or is_thin(product, group.operands[0]):
            return None
        return CpuSearchSpace(self.processor, product, group.operands[0])

    def write_product(self, writer: CpuWriter, product: Node, plan: Plan) -> str:
        if plan.space is None:
            return (write_thin if is_thin(product, plan.group.operands[0]) else write_depthwise)(
                writer, product
            )
        assert isinstance(plan.space, CpuSearchSpace) and isinstance(plan.tiling, Tiling)
        space = plan.space

        def write(tiling: Tiling) -> str:
            return algorithms.write_product(writer, product, space.shape_for(tiling), tiling)

        if (other := space.for_small_calls(plan.tiling)) is None:
            return write(plan.tiling)
        is_small, small_tiling = other
        with writer.code.when(is_small):
            write(small_tiling)
        with writer.code.when(tirx.Not(is_small)):
            is_same = small_tiling.algorithm == plan.tiling.algorithm
            return f"{write(plan.tiling)}, {'streamed' if is_same else small_tiling.algorithm} if small"

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_cpu(function)

    def index_check(self, indices: Node, check: Check) -> tirx.PrimFunc:
        return index_check(indices, check)

    def put(self, operands: Sequence[Node], axis: int) -> tirx.PrimFunc:
        return put(operands, axis)

    def sort(self, node: Node) -> tirx.PrimFunc:
        return sort(node)
