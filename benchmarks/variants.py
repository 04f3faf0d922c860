"""Our time for each workload from PT2E, from ONNX and at batch 10, over that from FX, at one thread."""

import argparse
import logging
import warnings
from pathlib import Path

from benchmarks.__main__ import CACHE, MAIN, print_row
from benchmarks.contest import Contest
from bridge.runtime import timing

VARIANTS = {"fx": ("fx", 1), "pt2e": ("pt2e", 1), "onnx": ("onnx", 1), "batch-10": ("fx", 10)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MAIN)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS)[1:], default=list(VARIANTS)[1:])
    parser.add_argument("--seconds", type=float, default=1.0, help="timed seconds for each variant")
    parser.add_argument("--cache", type=Path, default=CACHE)
    args = parser.parse_args()
    print_row("workload", ["fx (ms)", *args.variants])
    for name in args.names:
        settings = (VARIANTS[name] for name in ["fx", *args.variants])
        calls = [
            Contest(name, source, "llvm", batch, args.cache).ours(threads=1) for source, batch in settings
        ]
        base, *others = (
            times.median_ms for times in timing.interleave(calls, args.seconds, args.seconds / 3)
        )
        print_row(name, [f"{base:.4g}", *(f"{ms / base:.2f}" for ms in others)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
