"""Judge the Arm kernels with no Arm machine: their loops by llvm-mca, and whole models under QEMU. Nothing is timed."""

import argparse
import shutil
import sys
import warnings

import numpy as np
import torch

import bridge
from benchmarks.arm import emulator, loops, models, products
from benchmarks.arm.emulator import CORES, EmulatedSession
from benchmarks.contest import BOUND
from benchmarks.gpu.cases import distance


def report_loops() -> None:
    print("Multiply-adds a cycle in each main loop, its share of the dot product's peak, and any spills.")
    print(f"{'':<30}", *(f"{core.name:>20}" for core in CORES.values()))
    for name in products.PRODUCTS:
        found = (
            products.judge(products.main_loop(products.assembly_of(name, core)), core)
            for core in CORES.values()
        )
        cells = (
            f"{each.rate:.1f} {each.share:.0%}{f' ({each.loop.spills})' * bool(each.loop.spills)}"
            for each in found
        )
        print(f"{name:<30}", *(f"{cell:>20}" for cell in cells), flush=True)


def report_model(name: str) -> bool:
    """Returns whether every core meets the bound for whole networks, and is nearer to this machine than to float."""
    with torch.no_grad():
        model = models.MODELS[name]()
    compiled = bridge.compile(model.mod, ["llvm", *(core.target for core in CORES.values())])
    here = models.last_output(compiled.session(), model.calls)

    def distances(found: np.ndarray) -> str:
        apart = "identical to" if np.array_equal(found, here) else f"{distance(found, here):.2g} from"
        return f"{apart} this machine, {distance(found, model.truth):.3g} from float"

    print(f"{name}\n  {'PyTorch':<14}{distances(model.source)}", flush=True)
    agrees = True
    for core in CORES.values():
        found = models.last_output(EmulatedSession(compiled._artifact, core), model.calls)
        agrees &= (
            distance(found, here)
            < distance(found, model.truth)
            <= BOUND * distance(model.source, model.truth)
        )
        count = models.instructions(compiled._artifact, core, model.calls)
        print(f"  {core.name:<14}{distances(found)}; {count / 1e6:.1f} million instructions", flush=True)
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm", description=__doc__)
    known = ["loops", *models.MODELS]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)} (default: all)")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"nothing is named {unknown.pop()!r}: choose from {', '.join(known)}")
    if not emulator.is_installed() or not shutil.which(loops.MCA):
        parser.error("it needs QEMU, a cross compiler and llvm-mca: run scripts/install-arm-tools")
    warnings.simplefilter("ignore")
    if "loops" in names:
        report_loops()
    apart = [name for name in names if name != "loops" and not report_model(name)]
    return int(bool(apart))


if __name__ == "__main__":
    sys.exit(main())
