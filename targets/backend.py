"""What a target gives to `targets.build`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import tvm
from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.kernel.patterns import is_plain
from bridge.targets.passes.fuse import Abilities, Group

FINISHED = "bridge.finished"
"""Marks a TIR function that is already flat and vectorized, and calls only LLVM's intrinsics.

It skips TVM's lowering, which would take most of the compile time to change nothing.
"""


@dataclass(frozen=True)
class Kernel:
    function: tirx.PrimFunc
    """Its parameters are the group's inputs, the constants, and the group's root."""
    constants: list[np.ndarray]
    description: str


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
