"""Link a build into a shared library, with the system's C compiler."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm.support import cc
from tvm.target import Target

from bridge.relay_ops.errors import ArtifactError, TargetError
from bridge.relay_ops.ir.graph import Graph
from bridge.runtime.formats.artifact import LIBRARY
from bridge.targets import host, spec
from bridge.targets.launch import Build

_ROOM_FOR_KERNEL, _ROOM_FOR_ARGUMENT = 2**18, 2**12
"""Bytes allowed for object code."""


def find_linker(target: Target, command: str | None = None) -> list[str]:
    """`command`, else the C compiler that CXX or CC names, else the system's for the target."""
    architecture = spec.architecture(target.host or target)
    if not command and architecture != host.architecture():
        command = os.environ.get("CXX") or os.environ.get("CC") or f"{architecture}-linux-gnu-gcc"
    command = command or cc.get_cc() or "gcc"
    try:
        words = [command] if shutil.which(command) else shlex.split(command)
    except ValueError as error:
        raise TargetError(f"Cannot read the linker's command {command!r}: {error}.") from None
    if not words or not shutil.which(words[0]):
        raise TargetError(
            f"No system linker for {architecture}: {command!r} was not found. Install gcc or clang "
            "(`apt install gcc` on Debian), or set CXX to the path of a C compiler for the target."
        )
    return words


def link(built: Build, linker: Sequence[str], options: Sequence[str]) -> bytes:
    def run(output: str, objects: list[str]) -> None:
        command = [*linker, "-shared", "-fPIC", "-o", output, *options, *objects]
        try:
            subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = " ".join(getattr(error, "output", b"").decode(errors="replace").split()) or str(error)
            raise TargetError(f"Linking with {shlex.join(linker)} failed: {reason:.600}") from error

    room = _room_for(built)
    try:
        with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
            with tempfile.TemporaryFile(dir=folder) as trial:  # LLVM ends the process if a write fails.
                os.posix_fallocate(trial.fileno(), 0, room)
            path = Path(folder, LIBRARY)
            built.executable.export_library(str(path), fcompile=run, workspace_dir=folder)
            return path.read_bytes()
    except OSError as error:
        raise ArtifactError(
            f"Cannot write to the temporary folder {tempfile.tempdir or ''}: {error.strerror or error}. Linking "
            f"needs {room // 2**20 + 1} MiB there: free some space, or name another folder with TMPDIR."
        ) from error


def _room_for(built: Build) -> int:
    """The bytes that the object files and the library need together."""
    graph = Graph(built.lowered)
    weights = sum(node.data.nbytes for node in graph.users if node.is_constant)
    arguments = sum(len(node.inputs) for node in graph.nodes)
    return 2 * weights + len(built.lowered.functions) * _ROOM_FOR_KERNEL + arguments * _ROOM_FOR_ARGUMENT
