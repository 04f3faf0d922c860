"""List a model's layers: integer or float and why, scales and kernels. Or describe an artifact."""

import argparse
import collections
import dataclasses
import json

from bridge import terminal
from bridge.cli import models
from bridge.tables import format_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    models.add_target_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> int:
    if args.FILE.lower().endswith((".tar", ".tar.gz")) and not args.model_format:
        _print_artifact(args.FILE, args.json)
    else:
        _print_model(args)
    return 0


def _print_model(args: argparse.Namespace) -> None:
    with terminal.progress(args.verbose) as step:
        step("Loading TVM")
        target = models.chosen_target(args)
        from bridge.layers import describe_layers
        from bridge.targets.passes.generate_code import plan

        step(f"Importing {args.FILE}")
        mod = models.import_model(args)
        step("Choosing kernels")
        layers = describe_layers(mod, plan(mod, target))
    if args.json:
        print(json.dumps([dataclasses.asdict(each) for each in layers], indent=1))
        return
    rows = [
        [
            each.path or "-",
            each.arithmetic,
            " ".join(each.ops),
            "; ".join(each.scales) or "-",
            "; ".join(each.kernels) or "-",
            each.why_float or "",
        ]
        for each in layers
    ]
    print(format_table(["layer", "arithmetic", "ops", "scales", "kernel", "why float"], rows))
    counts = collections.Counter(each.arithmetic for each in layers)
    print(f"\nLayers: {counts['integer']} in integers, {counts['float']} in float.")


def _print_artifact(path: str, as_json: bool) -> None:
    """It is only read, so it may be for another machine."""
    from bridge.runtime.formats.artifact import Artifact

    manifest = Artifact.read(path).manifest
    if as_json:
        print(manifest.to_json().decode())
        return
    facts = {
        "inputs": ", ".join(map(str, manifest.inputs)),
        "outputs": ", ".join(map(str, manifest.outputs)),
        "target": manifest.target,
        "CPU needs": " ".join([manifest.architecture, *manifest.cpu_features]),
        "TVM": manifest.tvm_version,
    }
    for name, value in facts.items():
        print(f"{name:<11}{printable(value)}")
    print()
    rows = [[", ".join(each.layers) or "-", " ".join(each.ops), each.kernel] for each in manifest.launches]
    print(format_table(["layers", "ops", "kernel"], rows))
