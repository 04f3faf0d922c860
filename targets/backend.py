"""What a target gives to `targets.build`."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import tvm
from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.patterns import is_plain
from bridge.targets.kernel.writer import Kernel
from bridge.targets.passes.fuse import Abilities


class Backend(Abilities, Protocol):
    target: tvm.target.Target

    def kernel(self, group: Group) -> Kernel: ...

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """Make TVM's own loops for an op fit to run on the target."""


Writer = TypeVar("Writer")


class KernelTable(Generic[Writer]):
    """A backend's kernels. Each writes its code and returns its description; the first that takes an op has it."""

    kernels: Sequence[tuple[Callable[[Node], bool], Callable[[Writer, Node], str]]]
    elementwise: Callable[[Writer], str]

    def anchors(self, node: Node) -> bool:
        return is_plain(node) and any(takes(node) for takes, _ in self.kernels)

    def write(self, writer: Writer, anchor: Node | None) -> str:
        if anchor is None:
            return self.elementwise(writer)
        return next(write for takes, write in self.kernels if takes(anchor))(writer, anchor)
