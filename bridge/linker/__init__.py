"""Link the kernels of each target, the tables that order them and the code that runs those into one library."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tvm_ffi import libinfo

from bridge import runtime
from bridge.linker import toolchain
from bridge.linker.build import Build
from bridge.linker.tables import tables
from bridge.linker.wrapper import wrapper
from bridge.runtime.formats.manifest import Manifest
from bridge.targets.passes.generate_code import on_all_cores
from bridge.targets.weights import in_temporary_folder

_SOURCES = Path(runtime.__file__).with_name("c") / "library"
_STANDARD = "-std=gnu11"
"""It comes after the user's options, which may name a standard of C++."""
_ROOM_FOR_KERNEL, _ROOM_FOR_CALL = 2**18, 2**12
"""Bytes allowed for object code."""


def link(manifest: Manifest, builds: Sequence[Build], linker: Sequence[str], options: Sequence[str]) -> bytes:
    """The library's code. Its weights are not in it."""
    room = sum(
        len(lowered.mod.functions) * _ROOM_FOR_KERNEL + len(memory.calls) * _ROOM_FOR_CALL
        for build in builds
        for lowered, memory in build.phases
    )
    with (
        in_temporary_folder(f"{room // 2**20 + 1} MiB of code"),
        tempfile.TemporaryDirectory(prefix="bridge-") as folder,
    ):
        with tempfile.TemporaryFile(dir=folder) as trial:  # LLVM ends the process if a write fails.
            os.posix_fallocate(trial.fileno(), 0, room)
        source, runner, library = (Path(folder, name) for name in ("tables.c", "runner.o", "library.so"))
        source.write_text(tables(manifest, builds))
        # Each has TVM's helper functions, and the first one's are kept. Those must suit the oldest CPU.
        first, *modules = (module for build in reversed(builds) for module in build.code.modules)
        kernels = [str(Path(folder, f"kernels{number}.o")) for number in range(len(modules))]
        jobs: list[Callable[[], object]] = [
            lambda: runner.write_bytes(
                _runner("cuda" if manifest.cuda_arch else "cpu", tuple(linker), tuple(options))
            ),
            *(
                functools.partial(module.write_to_file, path)
                for module, path in zip(modules, kernels, strict=True)
            ),
        ]
        on_all_cores(lambda job: job(), jobs)

        def run(output: str, files: list[str], **_: Any) -> None:
            objects = [name for name in files if name.endswith(".o")]  # TVM adds an empty C file.
            # The library's own symbols must not give way to those of another model in the process.
            linking = ["-shared", "-Wl,-Bsymbolic,--as-needed", "-o", output, str(runner), *objects, *kernels]
            toolchain.run(
                linker, [*_compiling(source), *linking, *options, _STANDARD, "-lm", "-lpthread", "-ldl"]
            )

        wrapper(manifest, builds, first).export_library(str(library), fcompile=run, workspace_dir=folder)
        return library.read_bytes()


@functools.cache
def _runner(device: str, linker: tuple[str, ...], options: tuple[str, ...]) -> bytes:
    """The object code that is the same in every library for a kind of device."""
    with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
        source, compiled = Path(folder, "runner.c"), Path(folder, "runner.o")
        paths = sorted([*_SOURCES.glob("*.c"), *_SOURCES.glob(f"{device}/*.c")])
        source.write_text("".join(f'#include "{path.relative_to(_SOURCES)}"\n' for path in paths))
        toolchain.run(linker, [*_compiling(source), "-O2", "-c", "-o", str(compiled), *options, _STANDARD])
        return compiled.read_bytes()


def _compiling(source: Path) -> list[str]:
    """The linker may be a C++ compiler, so the language is named."""
    folders = (_SOURCES, libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    flags = ["-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", *(f"-I{folder}" for folder in folders)]
    return [*flags, "-x", "c", str(source), "-x", "none"]
