"""From a QNN module to an artifact: build it, link it and describe it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm.target import Target

from bridge import pipeline, terminal
from bridge.linker import find_linker
from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import InputError, UnsupportedModelError
from bridge.relay_ops.ir import attributes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import Manifest, TensorSpec
from bridge.runtime.model import CompiledModel
from bridge.targets import spec
from bridge.targets.launch import Build
from bridge.targets.registry import backend_for
from bridge.targets.tuning.apply import RecordedTilings, for_target
from bridge.targets.tuning.records import Record
from bridge.targets.tuning.result import Records, records_in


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
    records = None if tuning_records is None else records_in(tuning_records)
    built = build_model(mod, parsed, records, terminal.say)
    return CompiledModel(package(mod, parsed, built, linker), threads)


def build_model(
    mod: tvm.IRModule, target: Target, records: Sequence[Record] | None, report: Callable[[str], None]
) -> Build:
    """With records, `report` is told how many layers they cover."""
    backend = backend_for(target)
    tilings = None if records is None else RecordedTilings(for_target(records, target))
    lowered = pipeline.lower(mod, backend, tilings)
    if tilings is not None:
        report(tilings.coverage)
    return pipeline.build(lowered, backend)


def check_module(mod: object, function: str) -> None:
    if not isinstance(mod, tvm.IRModule) or "main" not in mod:
        raise InputError(
            f"bridge.{function} takes the IRModule that from_pytorch_quantized or from_onnx_quantized returns, "
            f"not this {type(mod).__name__}."
        )


def package(
    mod: tvm.IRModule, target: Target, built: Build, linker: Sequence[str], linker_options: Sequence[str] = ()
) -> Artifact:
    return Artifact(_describe(mod, target, built), pipeline.LINK(built, linker, linker_options))


def _describe(mod: tvm.IRModule, target: Target, built: Build) -> Manifest:
    graph, cpu = Graph(mod), target.host or target
    flat = {"tuple": list(range(len(graph.outputs)))} if graph.returns_tuple else 0
    return Manifest(
        inputs=tuple(_spec(node.layer, node) for node in graph.parameters),
        outputs=tuple(_spec(f"output_{index}", node) for index, node in enumerate(graph.outputs)),
        structure=attributes.OUTPUTS.get(mod, flat),
        target=spec.describe(target),
        architecture=spec.architecture(cpu),
        cpu_features=tuple(spec.required_features(cpu)),
        cuda_arch=int(target.attrs["arch"].removeprefix("sm_")) if target.kind.name == "cuda" else 0,
        tvm_version=tvm.__version__,
        launches=built.launches,
        arguments=attributes.ARGUMENTS.get(mod),
    )


def _spec(name: str, node: Node) -> TensorSpec:
    if node.dtype not in DTYPES:
        raise UnsupportedModelError(
            f"{name!r} has the dtype {node.dtype}. A model's inputs and outputs may be {', '.join(DTYPES)}."
        )
    return TensorSpec(name, node.shape, node.dtype)
