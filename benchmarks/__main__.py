"""Time the workloads against their peers, in turns within one run, after checking the outputs."""

import argparse
import json
import logging
import os
import statistics
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any

from bridge import BridgeError
from bridge.files import check_writable, replacing
from bridge.targets import host

MAIN = ["linear3d", "siren", "scores", "encoder", "resnet18", "resnet50", "mobilenet_v2"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tvm-qnn-bridge")
EXTRA = ["axis1", "distilbert"]
PEERS = {
    "torch-fp32": ["torch"],
    "torch-int8": ["torch"],
    "onnxruntime": ["onnxruntime"],
    "openvino": ["openvino", "onnxruntime"],
}
"""Each peer, and the packages that it needs."""
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"default: {' '.join(MAIN)}; also {' '.join(EXTRA)}")
    add("--threads", type=int, nargs="+", default=sorted({1, host.physical_cores()}))
    add("--target", default="llvm")
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed; leave empty for none")
    add("--source", choices=["fx", "pt2e", "onnx"], default="fx", help="the flow that quantizes our model")
    add("--avx2", action="store_true", help="compile for haswell, against PyTorch held to AVX2")
    add("--batch", type=int, default=1, help="multiplies each input's first dimension")
    add("--seconds", type=float, default=0.6, help="timed seconds for each runtime in each row")
    add("--json", type=Path, help="also write the results here, for `python -m benchmarks.chart`")
    add("--cache", type=Path, default=CACHE, help="where the peers' ONNX files are kept (%(default)s)")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - {*MAIN, *EXTRA}:
        parser.error(f"no workload is named {unknown.pop()!r}: choose from {', '.join(MAIN + EXTRA)}")
    installed = [name for name, packages in PEERS.items() if all(map(util.find_spec, packages))]
    if args.peers is None:
        args.peers = ["torch-fp32", "torch-int8"] if args.avx2 else installed
    if missing := set(args.peers) - set(installed):
        parser.error(f'{missing.pop()} is not installed: pip install ".[benchmark]"')
    return args


def print_row(first: str, cells: list[str]) -> None:
    print(f"{first:<14}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def print_result(row: dict[str, Any], runtimes: list[str]) -> None:
    times = [f"{row['median_ms'][name]:.4g}" if name in row["median_ms"] else "-" for name in runtimes]
    ratio = f"{row['ratio']:.2f}" if row["ratio"] else "-"
    seconds = f"{row['import_seconds']:.1f}+{row['compile_seconds']:.1f}"
    print_row(row["workload"], [str(row["threads"]), *times, ratio, f"{row['error']['ours']:.4f}", seconds])


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    if args.json:
        check_writable(args.json)
    if args.avx2:
        os.environ.update(_AVX2)  # Read when PyTorch loads.
        args.target = "llvm -mcpu=haswell"
    import torch

    from benchmarks.contest import Contest, WrongAnswerError
    from bridge.targets.spec import describe, parse_target

    if args.avx2:
        torch.backends.quantized.engine = "fbgemm"  # What the x86 engine picks on a CPU without VNNI.
    target = describe(parse_target(args.target))
    runtimes, rows, failed = [*args.peers, "ours"], [], False
    print(f"Median ms for {target}. Ratio is fastest peer / ours; error is our relative L2 from float.")
    print_row("workload", ["threads", *runtimes, "ratio", "error", "build (s)"])
    for name in args.names or MAIN:
        try:
            contest = Contest(name, args.source, target, args.batch, args.cache)
            for threads in args.threads:
                rows.append(contest.run(args.peers, threads, args.seconds))
                print_result(rows[-1], runtimes)
        except (BridgeError, WrongAnswerError) as error:
            failed = True
            print(f"{name:<14}FAILED: {error}", flush=True)

    notes = (f"{row['workload']}: {peer} {note}" for row in rows for peer, note in row["notes"].items())
    for note in dict.fromkeys(notes):
        print(note)
    means = {}
    for threads in sorted({row["threads"] for row in rows}):
        counted = [row for row in rows if row["threads"] == threads and row["workload"] in MAIN]
        if ratios := [row["ratio"] for row in counted if row["ratio"]]:
            means[threads] = statistics.geometric_mean(ratios)
            print(f"Geometric mean of {len(ratios)} ratios at {threads} thread(s): {means[threads]:.2f}")
    if args.json:
        packages = {"apache-tvm", "torch", *(package for name in args.peers for package in PEERS[name])}
        report = {
            "target": target,
            "source": args.source,
            "batch": args.batch,
            "versions": {name: metadata.version(name) for name in sorted(packages)},
            "geometric_mean": means,
            "rows": rows,
        }
        with replacing(args.json) as file:
            file.write(json.dumps(report, indent=1).encode())
    return int(failed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        sys.exit(main())
    except BridgeError as error:
        sys.exit(f"Error: {error}")
