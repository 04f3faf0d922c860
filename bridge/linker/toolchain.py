"""Find the system's C compiler, and run it."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from tvm.support import cc
from tvm.target import Target

from bridge.relay_ops.errors import TargetError
from bridge.targets import host, spec

Linkers = Mapping[str, Sequence[str]]
"""The command for each architecture."""


def find_linkers(*targets: Target, command: str | None = None) -> Linkers:
    """`command`, else the C compiler that CXX or CC names, else the system's for the architecture.

    With two architectures, the variables name this machine's compiler, and `command` the other.
    """
    architectures = list(dict.fromkeys(spec.architecture(each.host or each) for each in targets))
    is_mixed, found = len(architectures) > 1, {}
    for architecture in architectures:
        if architecture == host.architecture():
            chosen = (None if is_mixed else command) or cc.get_cc() or "gcc"
        else:
            named = None if is_mixed else os.environ.get("CXX") or os.environ.get("CC")
            chosen = command or named or f"{architecture}-linux-gnu-gcc"
        found[architecture] = _words(chosen, architecture)
    return found


def _words(command: str, architecture: str) -> list[str]:
    try:
        words = [command] if shutil.which(command) else shlex.split(command)
    except ValueError as error:
        raise TargetError(f"Cannot read the linker's command {command!r}: {error}.") from None
    if not words or not shutil.which(words[0]):
        package = (
            "gcc"
            if architecture == host.architecture()
            else f"gcc-{architecture.replace('_', '-')}-linux-gnu"
        )
        raise TargetError(
            f"No system linker for {architecture}: {command!r} was not found. Install gcc or clang "
            f"(`apt install {package}` on Debian), or set CXX to the path of a C compiler for the target."
        )
    return words


def run(linker: Sequence[str], arguments: Sequence[str]) -> None:
    try:
        subprocess.run([*linker, *arguments], check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = " ".join(getattr(error, "output", b"").decode(errors="replace").split()) or str(error)
        raise TargetError(f"Linking with {shlex.join(linker)} failed: {reason:.600}") from error
