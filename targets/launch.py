"""What a target's compiler hands back."""

from dataclasses import dataclass

import tvm


@dataclass(frozen=True)
class Launch:
    """One call that the compiled `main` makes."""

    symbol: str
    """The function's name in the library. Identical layers share one."""
    layers: tuple[str, ...]
    """The module paths of the fused ops; the first is that of the main op."""
    ops: tuple[str, ...]
    kernel: str
    """The kernel that was chosen, in a few words."""
    multiply_adds: int = 0


@dataclass(frozen=True)
class Build:
    executable: tvm.runtime.Executable
    launches: tuple[Launch, ...]
    """In the order of execution."""
    lowered: tvm.IRModule
    """The Relax function of `call_tir`s, with the TIR that it calls."""
