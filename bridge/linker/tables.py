"""The model as C tables, for the code in bridge/runtime/c/library to run."""

import functools
from collections.abc import Sequence

import tvm_ffi

from bridge.linker.arithmetic import Program, Slot
from bridge.linker.build import Build
from bridge.linker.c_text import array, text
from bridge.relay_ops import sizes
from bridge.relay_ops.ir.axes import conditions_of, example_sizes
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.sizes import Extent
from bridge.runtime.formats.manifest import Manifest, TargetBuild
from bridge.targets.passes.plan_memory import Argument, Buffer, Call, Memory, MemoryPlan


def tables(manifest: Manifest, builds: Sequence[Build]) -> str:
    symbols = {_symbol(call, build): None for build in builds for call in build.memory.calls}
    ports = [
        f"{{{text(spec.name)}, {_type(spec.dtype, spec.shape)}}}"
        for spec in (*manifest.inputs, *manifest.outputs)
    ]
    device = "kDLCUDA" if manifest.cuda_arch else "kDLCPU"
    interface = f"{device}, {len(manifest.inputs)}, {len(manifest.outputs)}, {array('Port', ports)}"
    axes = list(example_sizes(builds[0].lowered.mod))
    return "\n".join(
        [
            '#include "library.h"',
            *(f"Kernel {symbol};" for symbol in symbols),
            f"const Interface bridge_library_interface = {{{interface}}};",
            f"const OpenAxes open_axes = {_open_axes(builds, axes) if axes else '{0}'};",
            "const TargetBuild builds[] = {",
            *(
                _build(described, build, axes)
                for described, build in zip(manifest.builds, builds, strict=True)
            ),
            "{0}};\n",
        ]
    )


def _open_axes(builds: Sequence[Build], axes: list[str]) -> str:
    graph, program = Graph(builds[0].lowered.mod), Program(axes)
    extents = [
        f"{{{program.reference(extent)}, {text(str(extent)) if sizes.is_open(extent) else 0}}}"
        for node in (*graph.parameters, *graph.outputs)
        for extent in node.shape
    ]
    found = {each.violation: each for build in builds for each in conditions_of(build.lowered.mod)}
    conditions = [
        f"{{{text(f'{each.reason} needs {each.text}')}, {program.reference(each.violation)}, "
        f"{array('int32_t', (str(~axes.index(name)) for name in sorted(sizes.axes_in(each.violation))))}}}"
        for each in found.values()
    ]
    names = array("char* const", map(text, axes))
    return f"{{{len(axes)}, {names}, {array('Extent', extents)}, {array('Condition', conditions)}, {_steps(program)}}}"


def _build(described: TargetBuild, build: Build, axes: list[str]) -> str:
    program = Program(axes)
    offsets, arena_size = _place(build.memory, program)

    def argument(given: Argument) -> str:
        offset = program.reference(offsets.get(given.buffer, given.buffer.offset))
        shape = list(map(program.reference, given.shape))
        return f"{{{int(given.buffer.memory)}, {offset}, {_type(given.dtype, shape)}}}"

    def launch(call: Call) -> str:
        arguments = [
            *map(argument, call.inputs),
            *(f"{{SIZE, {program.reference(size)}}}" for size in call.sizes),
            *map(argument, call.outputs),
        ]
        return f"\n{{{_symbol(call, build)}, {len(arguments)}, {len(call.outputs)}, {array('Argument', arguments)}}}"

    features = array("char* const", map(text, described.cpu_features))
    launches = array("Launch", map(launch, build.memory.calls))
    return f"{{{text(described.target)}, {features}, {program.reference(arena_size)}, {launches}, {_steps(program)}}},"


def _place(plan: MemoryPlan, program: Program) -> tuple[dict[Buffer, Slot], Extent | Slot]:
    """The offsets that depend on the call, and the arena's size."""
    results = (argument.buffer for call in plan.calls for argument in call.outputs)
    buffers = sorted((each for each in results if each.memory == Memory.ARENA), key=lambda each: each.offset)
    if not any(sizes.is_open(buffer.open_size) for buffer in buffers):
        return {}, plan.arena_size
    starts, ends = {}, dict[Buffer, Slot]()

    def end_of(some: Sequence[Buffer]) -> Slot:
        found = dict.fromkeys(ends[buffer] for buffer in some) or [program.slot(0)]
        return functools.reduce(functools.partial(program.apply, "larger"), found)

    for buffer in buffers:
        starts[buffer] = end_of(buffer.below)
        ends[buffer] = starts[buffer] + program.slot(buffer.open_size)
    return starts, end_of(buffers)


def _steps(program: Program) -> str:
    return f"{{{len(program.steps)}, {array('Step', program.steps)}}}"


def _symbol(call: Call, build: Build) -> str:
    return f"__tvm_ffi_{build.prefix}{call.symbol}"


def _type(dtype: str, shape: Sequence[int]) -> str:
    element = tvm_ffi.dtype(dtype)
    return (
        f"{{{int(element.type_code)}, {element.bits}, 1}}, {len(shape)}, {array('int64_t', map(str, shape))}"
    )
