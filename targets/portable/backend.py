"""Any CPU that LLVM knows. Nothing is fused, and every op takes TVM's lowering."""

from collections.abc import Sequence

from tvm import te, tirx, topi

from bridge.relay_ops.ir.graph import Node
from bridge.targets.backend import Backend, Plan
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.writer import Kernel, any_size
from bridge.targets.portable.loops import index_check, put, schedule_for_cpu
from bridge.targets.portable.sorting import sort


class PortableBackend(Backend):
    def write(self, plan: Plan) -> Kernel:
        """With nothing fused, the only group is the copy of an input or a constant that the model returns."""
        root = plan.group.root
        given = te.placeholder(any_size(root.shape), root.dtype, "input")
        function = te.create_prim_func([given, topi.identity(given)]).without_attr("global_symbol")
        return Kernel(function, [root.data] if root.is_constant else [], "copy")

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_for_cpu(function)

    def index_check(self, indices: Node, check: Check) -> tirx.PrimFunc:
        return index_check(indices, check)

    def put(self, operands: Sequence[Node], axis: int) -> tirx.PrimFunc:
        return put(operands, axis)

    def sort(self, node: Node) -> tirx.PrimFunc:
        return sort(node)
