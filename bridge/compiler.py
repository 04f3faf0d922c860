"""From a QNN module to an artifact: build it, link it and describe it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tvm
from tvm.target import Target

from bridge import pipeline, terminal
from bridge.linker.build import Build
from bridge.linker.toolchain import Linkers, find_linkers
from bridge.relay_ops import sizes
from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import InputError, UnsupportedModelError
from bridge.relay_ops.ir import attributes
from bridge.relay_ops.ir.axes import conditions_of, example_sizes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.state import State, ends_of, phases_of
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import FORMAT_VERSION, Manifest, TargetBuild, TensorSpec
from bridge.runtime.model import CompiledModel
from bridge.targets import host, spec
from bridge.targets.launch import Launch
from bridge.targets.passes.write_kernels import SIZE_LIMIT
from bridge.targets.registry import backend_for
from bridge.targets.spec import TargetLike
from bridge.targets.tuning.apply import RecordedTilings, for_targets
from bridge.targets.tuning.records import Record
from bridge.targets.tuning.result import Records, records_in
from bridge.targets.weights import WeightStore


def compile(
    mod: tvm.IRModule,
    target: TargetLike | Sequence[TargetLike] = "llvm",
    *,
    tuning_records: Records | None = None,
    threads: int | None = None,
) -> CompiledModel:
    """Compile a module from `from_pytorch_quantized` or `from_onnx_quantized`.

    The target need not be this machine: that is checked at the first call. With a list of CPUs or of cards, each
    machine takes the best that it can run. `tuning_records` is the file that `tune` wrote, or its result.
    """
    check_module(mod, "compile")
    targets = spec.parse_targets(target)
    linkers = find_linkers(*targets)
    records = None if tuning_records is None else records_in(tuning_records)
    return CompiledModel(package(mod, build_model(mod, targets, records, terminal.say), linkers), threads)


def build_model(
    mod: tvm.IRModule,
    targets: Sequence[Target],
    records: Sequence[Record] | None,
    report: Callable[[str], None],
) -> list[Build]:
    """By architecture, and the best target of each first. With records, `report` is told how many layers they cover."""
    backends = [backend_for(target) for target in targets]
    backends.sort(key=lambda each: (each.rank, len(_features(each.target))), reverse=True)
    order = list(map(_architecture, targets))
    backends.sort(key=lambda each: order.index(_architecture(each.target)))
    own_records = for_targets(records or (), [backend.target for backend in backends])
    builds, weights = [], WeightStore()
    for number, backend in enumerate(backends):
        tilings = None if records is None else RecordedTilings(own_records[number])
        first, *later = (
            pipeline.lower(each, backend, tilings, weights) for each in pipeline.phases(mod, backend)
        )
        if tilings is not None:
            report(f"{spec.describe(backend.target)}: " * (len(targets) > 1) + tilings.coverage)
        builds.append(pipeline.build(first, backend, f"target{number}_" if number else "", later))
    return builds


def check_module(mod: object, function: str) -> None:
    if not isinstance(mod, tvm.IRModule) or "main" not in mod:
        raise InputError(
            f"bridge.{function} takes the IRModule that from_pytorch_quantized or from_onnx_quantized returns, "
            f"not this {type(mod).__name__}."
        )


def package(
    mod: tvm.IRModule, builds: Sequence[Build], linkers: Linkers, linker_options: Sequence[str] = ()
) -> Artifact:
    """With two architectures, the options are for the one that is not this machine's."""
    manifest, libraries = _describe(mod, builds), []
    for architecture in manifest.architectures:
        own = [build for build in builds if _architecture(build.target) == architecture]
        options = () if len(linkers) > 1 and architecture == host.architecture() else linker_options
        libraries.append(pipeline.LINK(manifest.only(architecture), own, linkers[architecture], options))
    return Artifact.of(manifest, libraries, builds[0].lowered.weights.region)


def _describe(mod: tvm.IRModule, builds: Sequence[Build]) -> Manifest:
    state, phases = _state(mod), [lowered.mod for lowered, _ in builds[0].phases]
    if example_sizes(mod):  # Lowering may add conditions, or fix the axes.
        mod = phases[0]
    graph, examples = Graph(mod), example_sizes(mod)
    inputs, _, outputs, _ = ends_of(graph)
    flat = {"tuple": list(range(len(outputs)))} if graph.returns_tuple else 0
    conditions = (each.text for phase in phases for each in conditions_of(phase) if each.reason != SIZE_LIMIT)
    best, *others = (
        TargetBuild(
            spec.describe(build.target),
            _features(build.target),
            _launches(build),
            _architecture(build.target),
        )
        for build in builds
    )
    return Manifest(
        inputs=tuple(_spec(node.layer, node, examples) for node in inputs),
        outputs=tuple(_spec(f"output_{index}", node, examples) for index, node in enumerate(outputs)),
        structure=attributes.OUTPUTS.get(mod, flat),
        cuda_arch=min(spec.cuda_arch(build.target) for build in builds),
        cuda_code=next(("machine" if code.cubin else "source" for code in builds[0].code.device), ""),
        tvm_version=tvm.__version__,
        arguments=attributes.ARGUMENTS.get(mod),
        format_version=FORMAT_VERSION,
        alternatives=tuple(others),
        conditions=tuple(dict.fromkeys(conditions)),
        phases=0 if State.of(mod) is None else len(phases),
        state=state,
        **vars(best),
    )


def _state(mod: tvm.IRModule) -> tuple[TensorSpec, ...]:
    if State.of(mod) is None:
        return ()
    last = phases_of(mod)[-1]
    return tuple(_spec(node.layer, node, example_sizes(last)) for node in ends_of(Graph(last))[1])


def _launches(build: Build) -> tuple[Launch, ...]:
    return tuple(
        dataclasses.replace(launch, phase=number)
        for number, (lowered, _) in enumerate(build.phases)
        for launch in lowered.launches
    )


def _architecture(target: Target) -> str:
    return spec.architecture(target.host or target)


def _features(target: Target) -> tuple[str, ...]:
    return tuple(spec.required_features(target.host or target))


def _spec(name: str, node: Node, examples: Mapping[str, int]) -> TensorSpec:
    if node.dtype not in DTYPES:
        raise UnsupportedModelError(
            f"{name!r} has the dtype {node.dtype}. A model's inputs and outputs may be {', '.join(DTYPES)}."
        )
    shape = tuple(max(sizes.substitute(extent, examples), 0) for extent in node.shape)
    axes = tuple(str(extent) if sizes.is_open(extent) else "" for extent in node.shape)
    return TensorSpec(name, shape, node.dtype, axes if any(axes) else ())
