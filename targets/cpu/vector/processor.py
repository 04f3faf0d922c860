"""What the kernels' rules know of the CPU that they are for."""

from __future__ import annotations

from dataclasses import dataclass

from tvm.target import Target

from bridge.targets.cpu.vector.isa import Isa

USUAL_CORES = 4
"""Unless the target has -num-cores. Fewer threads than this lose next to nothing."""
_USUAL_L2_KIB = 1024
_L2_KIB = {
    **dict.fromkeys(("haswell", "core-avx2", "broadwell", "skylake", "cannonlake"), 256),
    **dict.fromkeys(("bdver4", "znver1", "znver2", "znver3", "icelake-client", "rocketlake"), 512),
    **dict.fromkeys(("icelake-server", "tigerlake", "alderlake"), 1280),
    **dict.fromkeys(("sapphirerapids", "emeraldrapids", "graniterapids", "raptorlake", "meteorlake"), 2048),
    **dict.fromkeys(("cortex-a53", "cortex-a55", "cortex-a57", "cortex-a72", "cortex-a73"), 256),
    **dict.fromkeys(("cortex-a76", "cortex-a77", "cortex-a78"), 512),
    **dict.fromkeys(("neoverse-v2", "neoverse-v3", "ampere1", "ampere1a", "ampere1b"), 2048),
}
"""For each core, by LLVM's name for the CPU. Only speed depends on it."""


@dataclass(frozen=True)
class Processor:
    isa: Isa
    cores: int = USUAL_CORES
    """How many threads there should be work for."""
    l2_size: int = _USUAL_L2_KIB << 10
    """In bytes."""

    @staticmethod
    def of(target: Target, isa: Isa) -> Processor:
        l2_kib = _L2_KIB.get(str(target.attrs.get("mcpu", "")), _USUAL_L2_KIB)
        return Processor(isa, int(target.attrs.get("num-cores", USUAL_CORES)), l2_kib << 10)
