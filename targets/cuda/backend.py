"""Which kernel serves which op on a GPU."""

import functools

import tvm
from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.backend import KernelTable
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.kernels import elementwise, normalize, pool
from bridge.targets.cuda.kernels.loops import schedule_for_gpu
from bridge.targets.cuda.product import algorithms as products
from bridge.targets.cuda.product.tiling import ChooseTiling, default_tiling
from bridge.targets.kernel import patterns as anchors
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.terms import Term, is_gathered
from bridge.targets.kernel.writer import Kernel


class CudaBackend(KernelTable[CudaWriter]):
    def __init__(self, target: tvm.target.Target, choose: ChooseTiling = default_tiling) -> None:
        self.target = target
        arch = int(target.attrs["arch"].removeprefix("sm_"))
        self.elementwise = elementwise.write_elementwise
        self.kernels = [
            (anchors.is_matmul, functools.partial(products.write_matmul, arch=arch, choose=choose)),
            (products.is_conv, functools.partial(products.write_conv, arch=arch, choose=choose)),
            (anchors.is_softmax, normalize.write_softmax),
            (anchors.is_layer_norm, normalize.write_layer_norm),
            (lambda node: node.op == "qnn.choose_params", normalize.write_choose_params),
            (anchors.is_pool, pool.write_pool),
            (anchors.is_row_reduction, normalize.write_row_reduction),
            (anchors.is_reduction, pool.write_pool),
            (lambda node: node.op == "concat", elementwise.write_concat),
            (anchors.is_take, elementwise.write_take),
        ]

    def computes(self, node: Node) -> bool:
        return anchors.is_elementwise(node)

    def reads(self, anchor: Node, position: int, operand: Term) -> bool:
        if anchors.is_matmul(anchor) or products.is_conv(anchor):
            return products.product_reads(anchor, position, operand)
        return not is_gathered(operand)

    def kernel(self, group: Group) -> Kernel:
        writer = CudaWriter(group)
        return writer.finish(self.write(writer, group.anchor))

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_gpu(function, self.target)
