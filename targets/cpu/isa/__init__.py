"""The instruction sets, each an implementation of `vector.isa.Isa`."""

from tvm.target import Target

from bridge.targets import spec
from bridge.targets.cpu.isa import x86
from bridge.targets.cpu.vector.isa import Isa


def isa_of(target: Target) -> Isa | None:
    """The best instruction set that an llvm target has, or None if it has none of ours."""
    return x86.best_for(target) if spec.architecture(target) == "x86_64" else None
