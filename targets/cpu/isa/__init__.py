"""The instruction sets, each an implementation of `vector.isa.Isa`."""

from tvm.target import Target

from bridge.targets import spec
from bridge.targets.cpu.isa import arm, x86
from bridge.targets.cpu.vector.isa import Isa


def isa_of(target: Target) -> Isa | None:
    """The best instruction set that an llvm target has, or None if it has none of ours."""
    return {"x86_64": x86, "aarch64": arm}[spec.architecture(target)].best_for(target)
