"""Time each quantized model against the engines that run it, in turns within one run, after checking the outputs."""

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

Row = dict[str, Any]
FLOWS = {
    "fx": "PyTorch's FX mode",
    "pt2e": "PT2E",
    "static": "ONNX Runtime's static quantizer",
    "products": "the same, on products alone",
    "dynamic": "its dynamic quantizer",
    "nncf": "NNCF",
}
_VISION, _OURS = ["static", "nncf", "pt2e"], ["fx", "pt2e", "static"]
REAL = {
    **dict.fromkeys(["efficientnet_b0", "mobilenet_v3", "shufflenet_v2", "convnext_atto"], _VISION),
    **{name: ["dynamic", *_VISION] for name in ("vit_tiny", "minilm", "whisper_encoder")},
    "lraspp": _VISION,
}
OWN = {
    "linear3d": _OURS,
    "siren": [*_OURS, "products"],  # OpenVINO cannot compile the static files of two of these.
    "scores": _OURS,
    "encoder": [*_OURS, "products"],
    **dict.fromkeys(["resnet18", "resnet50", "mobilenet_v2"], _OURS),
}
EXTRA = {"axis1": ["fx"], "distilbert": ["fx", "dynamic"]}
"""These three give each workload's usual flows."""
PEERS = {
    "torch-fp32": "torch",
    "torch-int8": "torch",
    "inductor": "torchao",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
}
"""Each peer, and the package that it needs."""
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tvm-qnn-bridge")
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"default: {' '.join(REAL | OWN)}; also {' '.join(EXTRA)}")
    add("--threads", type=int, nargs="+", default=sorted({1, host.physical_cores()}))
    add("--target", default="llvm")
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed; leave empty for none")
    add(
        "--flows", nargs="+", choices=FLOWS, help="; ".join(f"{name}: {what}" for name, what in FLOWS.items())
    )
    add("--avx2", action="store_true", help="compile for haswell, against the peers that can be held to AVX2")
    add("--batch", type=int, default=1, help="multiplies each input's first dimension, in our own workloads")
    add("--seconds", type=float, default=1.0, help="timed seconds for each engine in each row")
    add("--json", type=Path, help="also write the results here, for `python -m benchmarks.chart`")
    add("--cache", type=Path, default=CACHE, help="where the ONNX files are kept (%(default)s)")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - {*REAL, *OWN, *EXTRA}:
        parser.error(f"no workload is named {unknown.pop()!r}: choose from {', '.join(REAL | OWN | EXTRA)}")
    if args.avx2 and host.architecture() != "x86_64":
        parser.error("--avx2 needs an x86 machine")
    args.names = args.names or [*REAL, *OWN]
    if args.batch != 1 and set(args.names) & set(REAL):
        parser.error(f"--batch is for {', '.join(OWN | EXTRA)}; name some of those")
    if set(args.names) & set(REAL) and not all(map(util.find_spec, ("timm", "transformers", "nncf"))):
        parser.error('the real models need more packages: pip install ".[benchmark]"')
    installed = [name for name, package in PEERS.items() if util.find_spec(package)]
    if args.peers is None:
        args.peers = [name for name in installed if not (args.avx2 and name == "onnxruntime")]
    if missing := set(args.peers) - set(installed):
        parser.error(f'{missing.pop()} is not installed: pip install ".[benchmark]"')
    return args


def print_row(row: Row) -> None:
    cells = [f"{name} {ms:.4g} ({row['error'][name]:.1%})" for name, ms in row["median_ms"].items()]
    ratio = f"{row['ratio']:.2f}" if row["ratio"] else "-"
    seconds = f"{row['import_seconds']:.1f}+{row['compile_seconds']:.1f}"
    start = f"{row['workload']:<16}{row['flow']:<9}{row['threads']:>7}{ratio:>7}{seconds:>10}"
    print(f"{start}{row['share_by_tvm']:>7.1%}  {', '.join(cells)}", flush=True)


def worst_rows(rows: Sequence[Row]) -> list[Row]:
    """For each workload and number of threads, the flow in which we lead by least."""
    groups: dict[tuple[str, int], list[Row]] = {}
    for row in rows:
        if row["ratio"]:
            groups.setdefault((row["workload"], row["threads"]), []).append(row)
    return [min(group, key=lambda row: row["ratio"]) for group in groups.values()]


def summarize(worst: Sequence[Row]) -> dict[str, dict[int, float]]:
    """Print and return the geometric means, by group of workloads and number of threads."""
    means: dict[str, dict[int, float]] = {}
    for group, names in (("real", REAL), ("own", OWN)):
        for threads in sorted({row["threads"] for row in worst}):
            ratios = {
                row["workload"]: row["ratio"]
                for row in worst
                if row["threads"] == threads and row["workload"] in names
            }
            if ratios:
                means.setdefault(group, {})[threads] = mean = statistics.geometric_mean(ratios.values())
                each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
                print(f"At {threads} thread(s), in each one's worst flow: {each}. Geometric mean: {mean:.2f}")
    return means


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    if args.json:
        check_writable(args.json)
    if args.avx2:
        os.environ.update(_AVX2)  # Read when PyTorch and OpenVINO load.
        args.target = "llvm -mcpu=haswell"
    import torch

    from benchmarks.contest import Contest, WrongAnswerError
    from benchmarks.sources import Sources
    from bridge.targets.spec import describe, parse_target

    if args.avx2:
        torch.backends.quantized.engine = "fbgemm"  # What the x86 engine picks on a CPU without VNNI.
    target, rows, failed = describe(parse_target(args.target)), [], False
    print(
        f"For {target}. The ratio is the fastest peer's time over ours, and TVM the share of ours in TVM's own loops."
    )
    print(
        f"{'workload':<16}{'flow':<9}threads  ratio build (s)    TVM  median ms (relative L2 error from float)"
    )
    for name in args.names:
        sources = Sources(name, args.batch, args.cache)
        for flow in args.flows or (REAL | OWN | EXTRA)[name]:
            try:
                contest = Contest(sources, flow, target)
                for threads in args.threads:
                    rows.append(contest.run(args.peers, threads, args.seconds))
                    print_row(rows[-1])
            except (BridgeError, WrongAnswerError) as error:
                failed = True
                print(f"{name:<16}{flow:<9}FAILED: {error}", flush=True)

    notes = (
        f"{row['workload']}, {row['flow']}: {peer} {note}"
        for row in rows
        for peer, note in row["notes"].items()
    )
    for note in dict.fromkeys(notes):
        print(note)
    means = summarize(worst_rows(rows))
    if args.json:
        packages = {"apache-tvm", "torch", *(PEERS[name] for name in args.peers)}
        report = {
            "target": target,
            "batch": args.batch,
            "versions": {name: metadata.version(name) for name in sorted(packages)},
            "geometric_mean": means,
            "worst": worst_rows(rows),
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
