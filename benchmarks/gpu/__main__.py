"""Pack the workloads, their x86 results and TVM's runtime into one archive for a machine with a CUDA card."""

import argparse
import importlib.metadata
import json
import math
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import bridge
from benchmarks import workloads
from benchmarks.gpu import check
from bridge.files import replacing
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph

NAMES = ("linear3d", "siren", "scores", "encoder", "resnet18", "resnet50", "mobilenet_v2")
MAX_BYTES = 60 * 2**20
_ROOT = Path(__file__).parents[2]
_PROJECT = [
    "benchmarks/*.py",
    "benchmarks/gpu/*.py",
    "bridge/*.py",
    "bridge/runtime/**/*.py",
    "bridge/relay_ops/*.py",
    "bridge/targets/*.py",
]
_UNUSED = ("libtvm_compiler", "tvm/relax/", "tvm/contrib/", "/3rdparty/")
_FLOAT_SUMS = ("softmax", "layer_norm", "avg_pool", "mean", "sum")


def _case(name: str, batch: int, arch: str, artifact: Path) -> dict[str, Any]:
    # The encoder's reshapes name its batch. The others can be calibrated on a small one.
    network, examples = workloads.workload(name, batch if name == "encoder" else 1)
    quantized = workloads.best_pytorch_int8(name, network, examples)
    shapes = [
        (len(example) * (1 if name == "encoder" else batch), *example.shape[1:]) for example in examples
    ]
    inputs = check.make_inputs(name, shapes)
    tensors = tuple(map(torch.from_numpy, inputs))
    mod = bridge.from_pytorch_quantized(quantized, tensors)
    bridge.compile(mod, f"cuda -arch={arch}").save(artifact)
    output, nodes = bridge.compile(mod)(*inputs), Graph(mod).nodes
    tolerance = 0.0
    if any(word in node.op for node in nodes for word in _FLOAT_SUMS):
        with torch.no_grad():  # The two targets must be nearer to each other than to the float network.
            tolerance = check.distance(check.sample(network(*tensors).numpy()), check.sample(output))
    products = [
        (node.size // len(node.inputs[1].data), math.prod(node.inputs[1].shape[1:]), len(node.inputs[1].data))
        for node in nodes
        if isinstance(node.qnn, qnn.Dense) or (isinstance(node.qnn, qnn.Conv) and node.qnn.groups == 1)
    ]
    return {
        "batch": batch,
        "inputs": check.digest(*inputs),
        "output": check.digest(output),
        "sample": check.sample(output).tolist(),
        "tolerance": tolerance,
        "products": products,
    }


def _installed(distribution: str) -> Iterator[tuple[str, bytes]]:
    for file in importlib.metadata.files(distribution) or ():
        if _is_needed(str(file)):
            yield str(file), Path(str(file.locate())).read_bytes()


def _is_needed(name: str) -> bool:
    is_kind = (
        name.endswith((".py", ".so")) or ".dist-info/" in name or Path(name).name in ("LICENSE", "NOTICE")
    )
    return is_kind and not name.endswith("/") and not any(part in name for part in _UNUSED)


def _ffi_for(python: str, folder: Path) -> Iterator[tuple[str, bytes]]:
    """tvm-ffi has an extension module, so another Python needs another wheel."""
    if python == "{}.{}".format(*sys.version_info):
        yield from _installed("apache-tvm-ffi")
        return
    wanted = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    options = [
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
        f"--python-version={python}",
        f"--dest={folder}",
    ]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options, wanted], check=False).returncode:
        raise bridge.TargetError(f"pip could not get {wanted} for Python {python}.")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield from ((name, wheel.read(name)) for name in wheel.namelist() if _is_needed(name))


def pack(path: Path, names: Sequence[str], batch: int, arch: str, python: str) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, data in (*_ffi_for(python, Path(scratch)), *_installed("apache-tvm")):
            archive.writestr(name, data)
        for source in (path for pattern in _PROJECT for path in _ROOT.glob(pattern)):
            archive.write(source, source.relative_to(_ROOT))
        cases = {}
        for name in names:
            print(f"compiling {name}", file=sys.stderr)
            cases[name] = _case(name, batch, arch, Path(scratch, "model.tar"))
            archive.write(Path(scratch, "model.tar"), f"workloads/{name}.tar")
        archive.writestr("workloads/cases.json", json.dumps(cases))
        archive.close()
        if file.tell() > MAX_BYTES:
            raise bridge.ArtifactError(
                f"The check takes {file.tell():,} bytes, over {MAX_BYTES:,}. Name fewer workloads."
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.zip"))
    parser.add_argument("--batch", type=int, default=32, help="multiplies the first dimension (default: 32)")
    parser.add_argument("--arch", default="sm_90", help="the card's (default: sm_90)")
    parser.add_argument("--python", default="3.12", help="the GPU machine's (default: 3.12)")
    options = parser.parse_args()
    if set(options.names) - set(NAMES) or options.batch < 1:
        parser.error(f"give a positive batch, and names from {', '.join(NAMES)}")
    warnings.filterwarnings("ignore", module="torch|benchmarks.workloads")  # Of PyTorch's deprecated flows.
    try:
        pack(options.output, options.names or NAMES, options.batch, options.arch, options.python)
    except bridge.BridgeError as error:
        sys.exit(f"error: {error}")
    print(f"{options.output}: {options.output.stat().st_size / 2**20:.1f} MiB. On the GPU machine, run")
    print(f"  python -m zipfile -e {options.output.name} check && cd check && python -m benchmarks.gpu.check")


if __name__ == "__main__":
    main()
