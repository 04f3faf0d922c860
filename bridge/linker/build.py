"""What the compiler hands to the linker, for each target."""

from dataclasses import dataclass

from tvm.target import Target

from bridge.targets.passes.generate_code import Generated
from bridge.targets.passes.legalize import Lowered
from bridge.targets.passes.plan_memory import MemoryPlan


@dataclass(frozen=True)
class Build:
    target: Target
    lowered: Lowered
    memory: MemoryPlan
    code: Generated
    prefix: str
    """What the symbols in `code` have before the names that `memory` calls."""
    later: tuple[tuple[Lowered, MemoryPlan], ...] = ()
    """The phases after the first, of a model with state. `code` has their kernels too."""

    @property
    def phases(self) -> list[tuple[Lowered, MemoryPlan]]:
        return [(self.lowered, self.memory), *self.later]
