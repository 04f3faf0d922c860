"""NVIDIA cards, from Turing on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.target import Target

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import input_zero_points
from bridge.targets.backend import KernelBackend, Plan
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.kernels import elementwise, normalize, pool, scan
from bridge.targets.cuda.kernels.bag import write_bag
from bridge.targets.cuda.kernels.loops import index_check_on_gpu, schedule_for_gpu
from bridge.targets.cuda.product import algorithms
from bridge.targets.cuda.product.blocks import write_blocks
from bridge.targets.cuda.product.depthwise import is_depthwise, write_depthwise
from bridge.targets.cuda.product.space import CudaSearchSpace
from bridge.targets.cuda.product.thin import is_thin, write_thin
from bridge.targets.cuda.product.tiling import Tiling
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.patterns import Pattern
from bridge.targets.kernel.terms import Load, Term

_KERNELS = {
    Pattern.SOFTMAX: normalize.write_softmax,
    Pattern.LAYER_NORM: normalize.write_layer_norm,
    Pattern.CHOOSE_PARAMS: normalize.write_choose_params,
    Pattern.ROW_REDUCTION: normalize.write_row_reduction,
    Pattern.POOL: pool.write_pool,
    Pattern.SCAN: scan.write_scan,
    Pattern.CONCAT: elementwise.write_concat,
    Pattern.TAKE: elementwise.write_take,
    Pattern.BAG: write_bag,
}
_KEEP_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"


class CudaBackend(KernelBackend[CudaWriter]):
    kernels = _KERNELS
    takes_open_axes = False
    keeps_state = False
    runs_loops = False

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.arch = int(target.attrs["arch"].removeprefix("sm_"))

    def anchors(self, node: Node) -> bool:
        # Only the depthwise kernel takes a zero point for each channel.
        return super().anchors(node) and (input_zero_points(node).ndim == 0 or is_depthwise(node))

    def writer(self, group: Group) -> CudaWriter:
        return CudaWriter(group)

    def write_elementwise(self, writer: CudaWriter) -> str:
        return elementwise.write_elementwise(writer)

    def product_reads(self, product: Node, position: int, operand: Term) -> bool:
        if isinstance(product.qnn, qnn.BlockDense):  # It would compute its input again for each column.
            return isinstance(operand, Load)
        return algorithms.product_reads(product, position, operand)

    def search_space(self, product: Node, group: Group) -> CudaSearchSpace | None:
        if (
            isinstance(product.qnn, qnn.BlockDense)
            or is_depthwise(product)
            or is_thin(product, group.operands[0])
        ):
            return None
        return CudaSearchSpace(self.arch, product, group.operands[0])

    def write_product(self, writer: CudaWriter, product: Node, plan: Plan) -> str:
        if isinstance(product.qnn, qnn.BlockDense):
            return write_blocks(writer, product)
        if plan.space is None:
            return (write_depthwise if is_depthwise(product) else write_thin)(writer, product)
        assert isinstance(plan.space, CudaSearchSpace) and isinstance(plan.tiling, Tiling)
        return algorithms.write_product(writer, product, plan.space.shape, plan.tiling)

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_gpu(function, self.target)

    def index_check(self, indices: Node, check: Check) -> tirx.PrimFunc:
        return index_check_on_gpu(indices, check)

    @contextmanager
    def generating_code(self) -> Iterator[None]:
        """Keep the kernels as source. With a driver, TVM would assemble them for the local card, not the target."""
        earlier = os.environ.get(_KEEP_SOURCE)
        os.environ[_KEEP_SOURCE] = "1"
        try:
            yield
        finally:
            if earlier is None:
                os.environ.pop(_KEEP_SOURCE, None)
            else:
                os.environ[_KEEP_SOURCE] = earlier
