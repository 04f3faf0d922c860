"""Find the system's C compiler, and run it."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from tvm.support import cc
from tvm.target import Target

from bridge.relay_ops.errors import TargetError
from bridge.targets import host, spec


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


def run(linker: Sequence[str], arguments: Sequence[str]) -> None:
    try:
        subprocess.run([*linker, *arguments], check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = " ".join(getattr(error, "output", b"").decode(errors="replace").split()) or str(error)
        raise TargetError(f"Linking with {shlex.join(linker)} failed: {reason:.600}") from error
