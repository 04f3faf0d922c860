"""Measure what a model costs a server, beside ONNX Runtime, and say whether each figure meets its bound."""

import argparse
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.fresh import Figures, measure
from benchmarks.serving import models, probes
from bridge.tables import format_table

LAYERS = 60
WEIGHTS = LAYERS * models.LAYER_BYTES / 1e6
"""Megabytes in the large model."""


class Row(NamedTuple):
    what: str
    cells: Sequence[str]
    """Ours, ONNX Runtime's and the bound."""
    holds: bool


class Serving:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rows(self) -> Iterator[Row]:
        for name, layers in (("large", LAYERS), ("small", 1)):
            models.write_onnx_stack(self.folder / f"{name}.onnx", layers)
        measure(probes.compiling, self.folder / "small.onnx")
        for name in ("linear3d", "resnet18", "resnet50"):
            models.write_workload(name, self.folder)
        yield from self._compiling()
        yield from self._loading()
        yield from self._calling()

    def _both(self, probe: Callable[..., Figures], model: str, *counts: int) -> list[Figures]:
        print(f"Measuring {probe.__name__}", file=sys.stderr)
        return [measure(probe, self.folder / f"{model}.{kind}", *counts) for kind in ("tar", "onnx")]

    def _compiling(self) -> Iterator[Row]:
        bound = 3000
        for source, layers in (("PyTorch", LAYERS), ("ONNX", 0)):
            peak = measure(probes.compiling, self.folder / "large.onnx", layers)["peak"]
            what = f"Compiling {WEIGHTS:,.0f} MB from {source}: peak"
            yield Row(what, [f"{peak:,.0f} MB", "-", f"{bound:,.0f} MB"], peak <= bound)

    def _loading(self) -> Iterator[Row]:
        ours, peer = (each["peak"] for each in self._both(probes.memory, "large"))
        bound = 1.15 * WEIGHTS + 150
        yield Row(
            "Loading and calling it: peak", [f"{x:,.0f} MB" for x in (ours, peer, bound)], ours <= bound
        )
        ours, peer = (each["megabytes"] for each in self._both(probes.reloading, "small", 300))
        yield Row("300 loads of 17 MB: growth", [f"{ours:.1f} MB", f"{peer:.1f} MB", "4 MB"], ours <= 4)
        ours, peer = self._both(probes.loading, "resnet50")
        times = (f"{each['seconds']:.2f} s" for each in (ours, peer))
        yield Row("Importing, and loading resnet50", [*times, "0.5 s"], ours["seconds"] < 0.5)
        imports = (", ".join(each["imports"]) or "neither" for each in (ours, peer))
        yield Row("Which of torch and TVM that imports", [*imports, "neither"], not ours["imports"])

    def _calling(self) -> Iterator[Row]:
        ours, peer = self._both(probes.contention, "resnet18", 15)
        for name in ("median", "p99"):
            times = ("{:.1f} / {:.1f} ms".format(*each[name]) for each in (ours, peer))
            what = f"resnet18 beside two busy processes, default / one thread: {name}"
            yield Row(what, [*times, "1.5 times"], ours[name][0] <= 1.5 * ours[name][1])
        ours, peer = (
            each["request"] - each["call"] for each in self._both(probes.new_threads, "linear3d", 1000)
        )
        yield Row(
            "A new thread for each request: more CPU", [f"{ours:.2f} ms", f"{peer:.2f} ms", "1 ms"], ours < 1
        )
        ours, peer = self._both(probes.forking, "linear3d", 1000)
        counts = (f"{each['failures']} of {each['forks']:,}" for each in (ours, peer))
        yield Row("Forked children that hang or abort", [*counts, "0"], not ours["failures"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = list(Serving(Path(folder)).rows())
    cells = [[row.what, *row.cells, "yes" if row.holds else "NO"] for row in rows]
    print(format_table(["", "ours", "ONNX Runtime", "bound", "holds"], cells, (1, 2, 3)))
    return int(not all(row.holds for row in rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(main())
