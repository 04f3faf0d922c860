"""The model as C tables, for the code in bridge/runtime/c/library to run."""

from collections.abc import Iterable, Sequence

import tvm_ffi

from bridge.linker.build import Build
from bridge.runtime.formats.manifest import Manifest, TargetBuild
from bridge.targets.passes.plan_memory import Argument, Call


def tables(manifest: Manifest, builds: Sequence[Build]) -> str:
    symbols = {_symbol(call, build): None for build in builds for call in build.memory.calls}
    ports = [
        f"{{{_text(spec.name)}, {_type(spec.dtype, spec.shape)}}}"
        for spec in (*manifest.inputs, *manifest.outputs)
    ]
    device = "kDLCUDA" if manifest.cuda_arch else "kDLCPU"
    interface = f"{device}, {len(manifest.inputs)}, {len(manifest.outputs)}, {_array('Port', ports)}"
    return "\n".join(
        [
            '#include "library.h"',
            *(f"Kernel {symbol};" for symbol in symbols),
            f"const Interface bridge_library_interface = {{{interface}}};",
            "const TargetBuild builds[] = {",
            *map(_build, manifest.builds, builds),
            "{0}};\n",
        ]
    )


def _build(described: TargetBuild, build: Build) -> str:
    features = _array("char* const", map(_text, described.cpu_features))
    launches = _array("Launch", (_launch(call, build) for call in build.memory.calls))
    return f"{{{_text(described.target)}, {features}, {build.memory.arena_size}, {launches}}},"


def _launch(call: Call, build: Build) -> str:
    arguments = [*map(_argument, (*call.inputs, *call.outputs))]
    return f"\n{{{_symbol(call, build)}, {len(arguments)}, {len(call.outputs)}, {_array('Argument', arguments)}}}"


def _argument(argument: Argument) -> str:
    return f"{{{int(argument.buffer.memory)}, {argument.buffer.offset}, {_type(argument.dtype, argument.shape)}}}"


def _symbol(call: Call, build: Build) -> str:
    return f"__tvm_ffi_{build.prefix}{call.symbol}"


def _type(dtype: str, shape: Sequence[int]) -> str:
    element = tvm_ffi.dtype(dtype)
    return (
        f"{{{int(element.type_code)}, {element.bits}, 1}}, {len(shape)}, {_array('int64_t', map(str, shape))}"
    )


def _array(kind: str, items: Iterable[str]) -> str:
    """With an entry of zeros at its end. The names of structs have a capital."""
    zeros = "{0}" if kind.istitle() else "0"
    return f"(const {kind}[]){{{', '.join([*items, zeros])}}}"


def _text(text: str) -> str:
    """Every byte is an escape, so that no name can end its literal."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="backslashreplace")) + '"'
