"""Which kernel serves which op on x86."""

import functools

import tvm
from tvm import tirx

from bridge.relay_ops.ir.elementwise import divides_integers
from bridge.relay_ops.ir.graph import Node
from bridge.targets.backend import KernelTable
from bridge.targets.cpu.kernels import elementwise, normalize, pool
from bridge.targets.cpu.product import algorithms as products
from bridge.targets.cpu.product.tiling import USUAL_CORES, ChooseTiling, default_tiling
from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel import patterns as anchors
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.terms import Term, is_gathered
from bridge.targets.kernel.writer import Kernel
from bridge.targets.portable.loops import schedule_for_cpu


class CpuBackend(KernelTable[CpuWriter]):
    def __init__(self, target: tvm.target.Target, isa: Isa, choose: ChooseTiling = default_tiling) -> None:
        self.target = target
        self.isa = isa
        self.elementwise = elementwise.write_elementwise
        self.kernels = [
            (anchors.is_matmul, functools.partial(products.write_matmul, choose=choose)),
            (anchors.is_conv, functools.partial(products.write_conv, choose=choose)),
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
        # An unused lane holds zero, which an integer division would trap on.
        return anchors.is_elementwise(node) and not divides_integers(node)

    def reads(self, anchor: Node, position: int, operand: Term) -> bool:
        if anchors.is_matmul(anchor) or anchors.is_conv(anchor):
            return products.product_reads(anchor, position, operand)
        return not is_gathered(operand)

    def kernel(self, group: Group) -> Kernel:
        writer = CpuWriter(self.isa, int(self.target.attrs.get("num-cores", USUAL_CORES)), group)
        return writer.finish(self.write(writer, group.anchor))

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_cpu(function)
