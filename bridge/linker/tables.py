"""The model as C tables, for the code in bridge/runtime/c/library to run."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import tvm_ffi

from bridge.linker.arithmetic import Program, Slot
from bridge.linker.build import Build
from bridge.linker.c_text import array, text
from bridge.relay_ops import sizes
from bridge.relay_ops.ir.axes import conditions_of, example_sizes
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.state import NO_STATE, State
from bridge.relay_ops.sizes import Extent
from bridge.runtime.formats.manifest import Manifest, TargetBuild
from bridge.targets.passes.legalize import Lowered
from bridge.targets.passes.plan_memory import Argument, Buffer, Call, Memory, MemoryPlan, ports_of
from bridge.targets.spec import CUDA_ARCHS, cuda_arch


def tables(manifest: Manifest, builds: Sequence[Build]) -> str:
    symbols = {
        _symbol(call, build): None for build in builds for _, plan in build.phases for call in plan.calls
    }
    ports = [_port(spec.name, spec.dtype, spec.shape) for spec in (*manifest.inputs, *manifest.outputs)]
    device = "kDLCUDA" if manifest.cuda_arch else "kDLCPU"
    interface = f"{device}, {len(manifest.inputs)}, {len(manifest.outputs)}, {array('Port', ports)}"
    return "\n".join(
        [
            '#include "library.h"',
            *(f"Kernel {symbol};" for symbol in symbols),
            f"const Interface bridge_library_interface = {{{interface}}};",
            f"const int bridge_library_keeps_state = {int(manifest.phases > 0)};",
            "const Phase phases[] = {",
            *map(_phase, zip(*(build.phases for build in builds), strict=True)),
            "{0}};",
            *(line for build in builds for line in _cubins(build)),
            "const TargetBuild builds[] = {",
            *(
                _build(described, build, builds)
                for described, build in zip(manifest.builds, builds, strict=True)
            ),
            "{0}};\n",
        ]
    )


def _port(name: str, dtype: str, shape: Sequence[int]) -> str:
    return f"{{{text(name)}, {_type(dtype, shape)}}}"


def _phase(for_targets: Sequence[tuple[Lowered, MemoryPlan]]) -> str:
    (lowered, plan), mods = for_targets[0], [lowered.mod for lowered, _ in for_targets]
    examples, state = example_sizes(lowered.mod), State.of(lowered.mod) or NO_STATE
    nodes, axes = ports_of(Graph(lowered.mod)), list(examples)
    program = Program(axes)
    ports = (
        _port(node.layer, node.dtype, [max(sizes.substitute(extent, examples), 0) for extent in node.shape])
        for node in nodes
    )
    extents = [
        f"{{{program.reference(extent)}, {text(str(extent)) if sizes.is_open(extent) else 0}}}"
        for node in nodes
        for extent in node.shape
    ]
    found = {each.violation: each for mod in mods for each in conditions_of(mod)}
    conditions = [
        f"{{{text(f'{each.reason} needs {each.text}')}, {program.reference(each.violation)}, "
        f"{array('int32_t', (str(~axes.index(name)) for name in sorted(sizes.axes_in(each.violation))))}}}"
        for each in found.values()
    ]
    names, stays = (
        _texts(axes),
        array("bool", (str(int(each)) for each in plan.stays)),
    )
    assert all(other.stays == plan.stays for _, other in for_targets)
    open_axes = f"{len(axes)}, {names}, {array('Extent', extents)}, {array('Condition', conditions)}, {_steps(program)}"
    flow = f"{state.reads}, {len(state.leaves)}, {stays}, {state.stage}"
    return f"{{{array('Port', ports)}, {flow}, {{{open_axes}}}}},"


def _build(described: TargetBuild, build: Build, every: Sequence[Build]) -> str:
    schedules = (_schedule(plan, build, list(example_sizes(lowered.mod))) for lowered, plan in build.phases)
    arch, archs = cuda_arch(build.target), [cuda_arch(each.target) for each in every]
    # A card takes the newest build that is not newer than itself, and the PTX unless they are of one generation.
    until = min((other for other in archs if other > arch), default=math.inf)
    needs_ptx = until == math.inf or any(arch // 10 < card // 10 and card < until for card in CUDA_ARCHS)
    codes = []
    for number, code in enumerate(build.code.device):
        cubin = f"{build.prefix}cubin{number}" if code.cubin else 0
        ptx = text(code.ptx) if code.ptx and needs_ptx else 0
        codes.append(
            f"{{{text(code.source)}, {_texts(code.options)}, {cubin}, {ptx}, {_texts(code.kernels)}}}"
        )
    names = f"{text(described.target)}, {_texts(described.cpu_features)}"
    return f"{{{names}, {array('Schedule', schedules)}, {arch}, {array('DeviceCode', codes)}}},"


def _cubins(build: Build) -> Iterator[str]:
    for number, code in enumerate(build.code.device):
        if code.cubin:
            yield f"static _Alignas(64) const char {build.prefix}cubin{number}[] = {text(code.cubin)};"


def _texts(values: Iterable[str]) -> str:
    return array("char* const", map(text, values))


def _schedule(plan: MemoryPlan, build: Build, axes: list[str]) -> str:
    program = Program(axes)
    offsets, arena_size = _place(plan, program)

    def argument(given: Argument) -> str:
        offset = program.reference(offsets.get(given.buffer, given.buffer.offset))
        shape = list(map(program.reference, given.shape))
        return f"{{{int(given.buffer.memory)}, {offset}, {_type(given.dtype, shape)}}}"

    def arguments(call: Call, inputs: Sequence[Argument]) -> str:
        extents = (f"{{SIZE, {program.reference(size)}}}" for size in call.sizes)
        return array("Argument", [*map(argument, inputs), *extents, *map(argument, call.outputs)])

    def launch(call: Call) -> str:
        counts = f"{len(call.inputs) + len(call.sizes) + len(call.outputs)}, {len(call.outputs)}"
        undoing = arguments(call, call.undoing) if call.undoing else 0
        return f"\n{{{_symbol(call, build)}, {counts}, {arguments(call, call.inputs)}, {undoing}}}"

    launches = array("Launch", map(launch, plan.calls))
    return f"{{{program.reference(arena_size)}, {launches}, {_steps(program)}}}"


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
