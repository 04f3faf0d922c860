"""Pack compiled workloads, kernel tests and tilings, with their results, for a machine with a CUDA card."""

import argparse
import json
import lzma
import math
import os
import subprocess
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import bridge
from benchmarks import workloads
from benchmarks.gpu import cases, products
from bridge.files import check_writable, replacing
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph
from bridge.runtime.formats.manifest import TensorSpec

NAMES = ("linear3d", "siren", "scores", "encoder", "resnet18", "resnet50", "mobilenet_v2")
MAX_BYTES = 60 * 2**20
_XZ = {"id": lzma.FILTER_LZMA2, "preset": 4, "dict_size": 2**28}
"""Artifacts that lie far apart share much, so the dictionary holds them all."""
_ROOT = Path(__file__).parents[2]
_PROJECT = [
    "benchmarks/*.py",
    "benchmarks/gpu/*.py",
    "bridge/*.py",
    "bridge/runtime/**/*.py",
    "bridge/relay_ops/*.py",
    "bridge/targets/*.py",
]
_FLOAT_SUMS = ("softmax", "layer_norm", "avg_pool", "mean", "sum")


def _pack_workload(name: str, batch: int, arch: str, path: Path) -> dict[str, Any]:
    # The encoder's reshapes name its batch. The others can be calibrated on a small one.
    network, examples = workloads.workload(name, batch if name == "encoder" else 1)
    quantized = workloads.best_pytorch_int8(name, network, examples)
    shapes = [(len(each) * (1 if name == "encoder" else batch), *each.shape[1:]) for each in examples]
    inputs = cases.make_inputs(name, [TensorSpec("", shape, "float32") for shape in shapes])
    tensors = tuple(map(torch.from_numpy, inputs))
    mod = bridge.from_pytorch_quantized(quantized, tensors)
    bridge.compile(mod, f"cuda -arch={arch}").save(path)
    output, nodes = bridge.compile(mod)(*inputs), Graph(mod).nodes
    tolerance = 0.0
    if any(word in node.op for node in nodes for word in _FLOAT_SUMS):
        with torch.no_grad():  # The two targets must be nearer to each other than to the float network.
            tolerance = cases.distance(cases.sample(network(*tensors).numpy()), cases.sample(output))
    shapes = [
        (node.size // len(node.inputs[1].data), math.prod(node.inputs[1].shape[1:]), len(node.inputs[1].data))
        for node in nodes
        if isinstance(node.qnn, qnn.Dense) or (isinstance(node.qnn, qnn.Conv) and node.qnn.groups == 1)
    ]
    return {"batch": batch, "output": cases.expecting(output, tolerance), "products": shapes}


def _pack_tests(tests: Sequence[str], folder: Path) -> list[dict[str, Any]]:
    """Run them under the shim, while tests/cuda/recording.py writes down their calls."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "not gpu and not slow",
        "-k",
        "shim",
        *tests,
    ]
    if tests and subprocess.run(command, cwd=_ROOT, env=os.environ | {"CUDA_CASES": str(folder)}).returncode:
        raise bridge.TargetError("The CUDA tests fail under the shim. Mend that first.")
    return [json.loads(path.read_text()) for path in sorted(folder.glob("test*.json"))]


def pack(
    path: Path, names: Sequence[str], tests: Sequence[str], grid: Mapping[str, Any], batch: int, arch: str
) -> None:
    check_writable(path)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        packed = {"tests": _pack_tests(tests, folder), "workloads": [], "products": []}
        for number, name in enumerate([*names, *grid]):
            print(f"compiling {name}", file=sys.stderr)
            artifact = folder / f"{number}.tar"
            if name in grid:
                case = products.pack_product(name, grid[name][0](*grid[name][1]), arch, artifact)
            else:
                case = _pack_workload(name, batch, arch, artifact)
            packed["products" if name in grid else "workloads"].append(
                {"name": name, "file": artifact.name, **case}
            )
        (folder / "cases.json").write_text(json.dumps(packed))
        with replacing(path) as file:
            with (
                lzma.open(file, "w", filters=[_XZ]) as packing,
                tarfile.open(fileobj=packing, mode="w") as archive,
            ):
                for source in (each for pattern in _PROJECT for each in _ROOT.glob(pattern)):
                    archive.add(source.resolve(), source.relative_to(_ROOT))
                archive.add(
                    folder, "cases", filter=lambda each: None if each.name.endswith("case.json") else each
                )
            if file.tell() > MAX_BYTES:
                raise bridge.ArtifactError(
                    f"The check takes {file.tell():,} bytes, over {MAX_BYTES:,}. Name fewer workloads."
                )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}, tests, products (default: all)")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.tar.xz"))
    parser.add_argument("--batch", type=int, default=32, help="multiplies the first dimension (default: 32)")
    parser.add_argument("--arch", default="sm_90", help="the card's (default: sm_90)")
    options = parser.parse_args()
    names = options.names or [*NAMES, "tests", "products"]
    if set(names) - {*NAMES, "tests", "products"} or options.batch < 1:
        parser.error(f"give a positive batch, and names from {', '.join(NAMES)}, tests, products")
    warnings.filterwarnings("ignore", module="torch|benchmarks.workloads")  # Of PyTorch's deprecated flows.
    tests, grid = (
        ["tests/cuda", "tests/pinned"] * ("tests" in names),
        products.GRID if "products" in names else {},
    )
    try:
        pack(
            options.output,
            [name for name in NAMES if name in names],
            tests,
            grid,
            options.batch,
            options.arch,
        )
    except bridge.BridgeError as error:
        sys.exit(f"error: {error}")
    print(f"{options.output}: {options.output.stat().st_size / 2**20:.1f} MiB. On the GPU machine, run")
    print(
        f"  mkdir check && tar -xf {options.output.name} -C check && cd check && python -m benchmarks.gpu.check"
    )


if __name__ == "__main__":
    main()
