"""From a QNN module to an artifact: build it, link it and describe it."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm.support import cc
from tvm.target import Target

from bridge.runtime.artifact import LIBRARY, Artifact
from bridge.runtime.manifest import DTYPES, Manifest, TensorSpec
from bridge.runtime.model import CompiledModel
from bridge.tuning.result import Records, records_in
from relay_ops.errors import InputError, TargetError, UnsupportedModelError
from relay_ops.graph import Graph, Node
from targets import host, spec
from targets.build import build
from targets.compiled import Build
from targets.tuning.apply import build_tuned


def compile(
    mod: tvm.IRModule,
    target: str | Mapping[str, Any] | Target = "llvm",
    *,
    tuning_records: Records | None = None,
    threads: int | None = None,
) -> CompiledModel:
    """Compile a module from `from_pytorch_quantized` or `from_onnx_quantized`.

    The target need not be this machine: that is checked at the first call.
    `tuning_records` is the file that `tune` wrote, or its result.
    """
    check_module(mod, "compile")
    parsed = spec.parse_target(target)
    linker = find_linker(parsed)
    if tuning_records is None:
        built = build(mod, parsed)
    else:
        built, coverage = build_tuned(mod, parsed, records_in(tuning_records))
        print(coverage, file=sys.stderr)
    return CompiledModel(package(mod, parsed, built, linker), threads)


def check_module(mod: object, function: str) -> None:
    if not isinstance(mod, tvm.IRModule) or "main" not in mod:
        raise InputError(
            f"bridge.{function} takes the IRModule that from_pytorch_quantized or from_onnx_quantized returns, "
            f"not this {type(mod).__name__}."
        )


def find_linker(target: Target, command: str | None = None) -> str:
    """`command`, else the C compiler that CXX or CC names, else the system's for the target."""
    architecture = spec.architecture(target.host or target)
    if not command and architecture != host.architecture():
        command = os.environ.get("CXX") or os.environ.get("CC") or f"{architecture}-linux-gnu-gcc"
    command = command or cc.get_cc() or "gcc"
    if not shutil.which(command):
        raise TargetError(
            f"No system linker for {architecture}: {command!r} was not found. Install gcc or clang "
            "(`apt install gcc` on Debian), or set CXX to the path of a C compiler for the target."
        )
    return command


def package(
    mod: tvm.IRModule, target: Target, built: Build, linker: str, linker_options: Sequence[str] = ()
) -> Artifact:
    manifest = _describe(mod, target, built)
    try:
        with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
            path = Path(folder, LIBRARY)
            built.executable.export_library(
                str(path), workspace_dir=folder, cc=linker, options=list(linker_options)
            )
            return Artifact(manifest, path.read_bytes())
    except (OSError, RuntimeError) as error:
        reason = " ".join(str(error).partition("Command line:")[0].split())
        raise TargetError(f"Linking with {linker} failed: {reason:.600}") from error


def _describe(mod: tvm.IRModule, target: Target, built: Build) -> Manifest:
    graph, cpu = Graph(mod), target.host or target
    attributes = dict((mod["main"].attrs or {}).items())
    if "bridge.outputs" in attributes:
        structure = json.loads(attributes["bridge.outputs"])
    else:
        structure = {"tuple": list(range(len(graph.outputs)))} if graph.returns_tuple else 0
    return Manifest(
        inputs=tuple(_spec(node.layer, node) for node in graph.parameters),
        outputs=tuple(_spec(f"output_{index}", node) for index, node in enumerate(graph.outputs)),
        structure=structure,
        target=spec.describe(target),
        architecture=spec.architecture(cpu),
        cpu_features=tuple(spec.required_features(cpu)),
        cuda_arch=int(target.attrs["arch"].removeprefix("sm_")) if target.kind.name == "cuda" else 0,
        tvm_version=tvm.__version__,
        launches=built.launches,
        arguments=json.loads(attributes.get("bridge.arguments", "null")),
    )


def _spec(name: str, node: Node) -> TensorSpec:
    if node.dtype not in DTYPES:
        raise UnsupportedModelError(
            f"{name!r} has the dtype {node.dtype}. A model's inputs and outputs may be {', '.join(DTYPES)}."
        )
    return TensorSpec(name, node.shape, node.dtype)
