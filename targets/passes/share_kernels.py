"""Give the phases of a model one set of kernels, so that a layer which they have in common is compiled once."""

from collections.abc import Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import relax, tirx

from bridge.targets.passes.legalize import Lowered


def share_kernels(phases: Sequence[Lowered]) -> tuple[tvm.IRModule, list[Lowered]]:
    """A module of all the kernels, and the phases, which then call them by their names in it."""
    if len(phases) == 1:
        return phases[0].mod, list(phases)
    kernels, renamed = relax.BlockBuilder(), []
    for phase in phases:
        functions = {
            name: each for name, each in phase.mod.functions_items() if isinstance(each, tirx.PrimFunc)
        }
        new = {name.name_hint: kernels.add_func(each, name.name_hint) for name, each in functions.items()}
        main = tvm_ffi.structural_map(
            phase.mod["main"], (tvm.ir.GlobalVar, lambda name, new=new: new[name.name_hint])
        )
        mod = tvm.IRModule({"main": main} | {new[name.name_hint]: each for name, each in functions.items()})
        launches = tuple(replace(launch, symbol=new[launch.symbol].name_hint) for launch in phase.launches)
        renamed.append(replace(phase, mod=mod, launches=launches))
    return kernels.get(), renamed
