"""What a target gives to `targets.build`."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import tvm
from tvm import tirx

from targets.fusion import Abilities, Group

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
