"""NVIDIA cards, from Turing on."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.target import Target

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import input_zero_points
from bridge.relay_ops.sizes import is_open
from bridge.targets import spec
from bridge.targets.backend import Assemble, KernelBackend, Plan
from bridge.targets.cuda import nvrtc
from bridge.targets.cuda.attention import write_attention
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.kernels import elementwise, indexing, normalize, pool, scan, sorting
from bridge.targets.cuda.kernels.bag import write_bag
from bridge.targets.cuda.kernels.loops import schedule_for_gpu
from bridge.targets.cuda.kernels.recurrence import write_recurrence
from bridge.targets.cuda.kernels.resize import write_resize
from bridge.targets.cuda.product import algorithms
from bridge.targets.cuda.product.depthwise import is_depthwise, write_depthwise
from bridge.targets.cuda.product.space import CudaSearchSpace
from bridge.targets.cuda.product.thin import thin_side
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, Tiling
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.patterns import Pattern
from bridge.targets.kernel.terms import Term

_KERNELS = {
    Pattern.ATTENTION: write_attention,
    Pattern.SOFTMAX: normalize.write_softmax,
    Pattern.LAYER_NORM: normalize.write_layer_norm,
    Pattern.CHOOSE_PARAMS: normalize.write_choose_params,
    Pattern.ROW_REDUCTION: normalize.write_row_reduction,
    Pattern.POOL: pool.write_pool,
    Pattern.SCAN: scan.write_scan,
    Pattern.CONCAT: elementwise.write_concat,
    Pattern.TAKE: indexing.write_take,
    Pattern.PAD: elementwise.write_pad,
    Pattern.RESIZE: write_resize,
    Pattern.BAG: write_bag,
    Pattern.RECURRENCE: write_recurrence,
}
_KEEP_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"


class CudaBackend(KernelBackend[CudaWriter]):
    kernels = _KERNELS
    runs_loops = False

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.arch = spec.cuda_arch(target)
        self.rank, self.wants_half_products = (self.arch,), self.arch >= TENSOR_CORE_ARCH

    def anchors(self, node: Node) -> bool:
        # Only the depthwise kernel takes a zero point for each channel.
        return super().anchors(node) and (input_zero_points(node).ndim == 0 or is_depthwise(node))

    def writer(self, group: Group) -> CudaWriter:
        return CudaWriter(group, self.arch)

    def write_body(self, writer: CudaWriter, plan: Plan) -> str:
        with writer.code.taking_sizes():
            return super().write_body(writer, plan)

    def write_elementwise(self, writer: CudaWriter) -> str:
        return elementwise.write_elementwise(writer)

    def product_reads(self, product: Node, position: int, operand: Term) -> bool:
        return algorithms.product_reads(product, position, operand)

    def search_space(self, product: Node, group: Group) -> CudaSearchSpace | None:
        extent = thin_side(product, group.operands[0])
        if is_depthwise(product) or not (extent is None or is_open(extent)):
            return None
        return CudaSearchSpace(self.arch, product, group.operands[0])

    def write_product(self, writer: CudaWriter, product: Node, plan: Plan) -> str:
        if is_depthwise(product):
            return write_depthwise(writer, product)
        assert isinstance(plan.space, CudaSearchSpace | None) and isinstance(plan.tiling, Tiling | None)
        return algorithms.write_product(writer, product, plan.space, plan.tiling)

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_gpu(function, self.target)

    def index_check(self, indices: Node, check: Check) -> tirx.PrimFunc:
        return indexing.index_check(indices, check)

    def put(self, operands: Sequence[Node], axis: int) -> tirx.PrimFunc:
        return indexing.put(operands, axis)

    def sort(self, node: Node) -> tirx.PrimFunc:
        return sorting.sort(node)

    @contextmanager
    def generating_code(self) -> Iterator[Assemble]:
        """TVM must keep the kernels as source. With a driver, it would assemble them itself, for the local card."""
        bindings, earlier = nvrtc.find_nvrtc(), os.environ.get(_KEEP_SOURCE)
        os.environ[_KEEP_SOURCE] = "1"
        try:
            yield lambda source, kernels: nvrtc.assemble(bindings, source, kernels, self.arch)
        finally:
            if earlier is None:
                os.environ.pop(_KEEP_SOURCE, None)
            else:
                os.environ[_KEEP_SOURCE] = earlier
