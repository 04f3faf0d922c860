"""List a model's layers: integer or float and why, scales and kernels. Or describe an artifact."""

import argparse
import collections
import dataclasses
import json
import math

from bridge import terminal
from bridge.cli import models
from bridge.tables import fitted_table, wrapped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser, takes_state=True)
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
        from bridge.layers import describe_layers, integer_share
        from bridge.pipeline import lower
        from bridge.relay_ops.ir.axes import example_sizes
        from bridge.relay_ops.ir.state import phases_of
        from bridge.targets.registry import backend_for

        step(f"Importing {args.FILE}")
        mod = phases_of(models.import_model(args))[0]
        step("Choosing kernels")
        layers = describe_layers(mod, lower(mod, backend_for(target)).launches)
    if args.json:
        print(json.dumps([dataclasses.asdict(layer) for layer in layers], indent=1))
        return
    rows = [
        [
            layer.path or "-",
            layer.arithmetic,
            f"{layer.multiply_adds:,}" if layer.multiply_adds else "-",
            "; ".join(layer.kernels) or "-",
        ]
        for layer in layers
    ]
    notes = [
        [f"ops: {' '.join(layer.ops)}"]
        + [f"scales: {'; '.join(layer.scales)}"] * bool(layer.scales)
        + [f"float because {layer.why_float}"] * bool(layer.why_float)
        for layer in layers
    ]
    print(fitted_table(["layer", "arithmetic", "multiply-adds", "kernel"], rows, [2], notes))
    counts = collections.Counter(layer.arithmetic for layer in layers)
    print(f"\nLayers: {counts['integer']} in integers, {counts['float']} in float.")
    if (share := integer_share(layers)) is not None:
        # Rounded down, so that 100% means all.
        print(f"Multiply-adds: {math.floor(1000 * share) / 10:g}% in integers.")
    if examples := example_sizes(mod):
        print(f"Open axes, counted at: {', '.join(f'{name} = {size}' for name, size in examples.items())}.")


def _print_artifact(path: str, as_json: bool) -> None:
    """Nothing is loaded, so the artifact may be for another machine."""
    from bridge.runtime.formats.artifact import Artifact

    manifest = Artifact.read(path).manifest
    if as_json:
        print(manifest.to_json().decode())
        return
    facts = [
        ("inputs", ", ".join(map(str, manifest.inputs))),
        ("outputs", ", ".join(map(str, manifest.outputs))),
        *(("state", str(spec)) for spec in manifest.state),
        *(("needs", condition) for condition in manifest.conditions),
    ]
    for build in manifest.builds:
        facts += [
            ("target", build.target),
            ("CPU needs", " ".join([build.architecture, *build.cpu_features])),
        ]
    for name, value in [*facts, ("format", str(manifest.format_version)), ("TVM", manifest.tvm_version)]:
        print(wrapped(f"{name:<11}{value}", indent=11))
    print()
    rows = [
        [", ".join(launch.layers) or "-", " ".join(launch.ops), launch.kernel] for launch in manifest.launches
    ]
    print(fitted_table(["layers", "ops", "kernel"], rows))
