"""Which kernel serves which op on a GPU."""

import functools
from collections.abc import Callable

import tvm
from tvm import tirx

from relay_ops.graph import Node
from targets import anchors
from targets.backend import Kernel
from targets.cuda import arithmetic, elementwise, normalize, pool, products
from targets.cuda.fallback import schedule_for_gpu
from targets.cuda.tiling import ChooseTiling, default_tiling
from targets.cuda.writer import Writer
from targets.fusion import Group
from targets.terms import Term, is_gathered

Write = Callable[[Writer, Node], str]


class Cuda:
    def __init__(self, target: tvm.target.Target, choose: ChooseTiling = default_tiling) -> None:
        self.target = target
        arch = int(target.attrs["arch"].removeprefix("sm_"))
        self._kernels: list[tuple[Callable[[Node], bool], Write]] = [
            (anchors.is_matmul, functools.partial(products.write_matmul, arch=arch, choose=choose)),
            (products.is_conv, functools.partial(products.write_conv, arch=arch, choose=choose)),
            (anchors.is_softmax, normalize.write_softmax),
            (anchors.is_layer_norm, normalize.write_layer_norm),
            (lambda node: node.op == "qnn.choose_params", normalize.write_choose_params),
            (anchors.is_pool, pool.write_pool),
            (anchors.is_reduction, pool.write_reduction),
            (lambda node: node.op == "concat", elementwise.write_concat),
            (anchors.is_take, elementwise.write_take),
        ]

    def _writer_of(self, node: Node) -> Write | None:
        return next((write for takes, write in self._kernels if anchors.is_plain(node) and takes(node)), None)

    def anchors(self, node: Node) -> bool:
        return self._writer_of(node) is not None

    def computes(self, node: Node) -> bool:
        return arithmetic.computes(node)

    def reads(self, anchor: Node, position: int, operand: Term) -> bool:
        if anchors.is_matmul(anchor) or products.is_conv(anchor):
            return products.product_reads(anchor, position, operand)
        return not is_gathered(operand)

    def kernel(self, group: Group) -> Kernel:
        writer = Writer(group)
        if group.anchor is None:
            return writer.finish(elementwise.write_elementwise(writer))
        write = self._writer_of(group.anchor)
        assert write is not None
        return writer.finish(write(writer, group.anchor))

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_gpu(function, self.target)
