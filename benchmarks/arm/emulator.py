"""Run an Arm artifact under QEMU, through the C API."""

import contextlib
import functools
import math
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tvm_ffi import libinfo

import bridge
from bridge import runtime
from bridge.linker import toolchain
from bridge.relay_ops.dtypes import numpy_dtype
from bridge.runtime.formats.artifact import Artifact

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_ERRORS = {1: bridge.InputError, 2: bridge.ArtifactError, 3: bridge.TargetError, 4: MemoryError}


class Core(NamedTuple):
    name: str
    """LLVM's."""
    emulated: str
    """QEMU's."""

    @property
    def target(self) -> str:
        return f"llvm -mtriple=aarch64-linux-gnu -mcpu={self.name}"


CORES = {
    "neon": Core("cortex-a72", "cortex-a72"),
    "dotprod": Core("neoverse-n1", "neoverse-n1"),
    "i8mm": Core("neoverse-v1", "max,pauth=off,sve256=on"),
}
"""One for each level of the instruction set."""


def is_installed() -> bool:
    return all(map(shutil.which, (COMPILER, QEMU)))


@functools.cache
def _host() -> tempfile.TemporaryDirectory[str]:
    """The folder that holds it."""
    folder, api = tempfile.TemporaryDirectory(prefix="bridge-"), Path(runtime.__file__).with_name("c") / "api"
    sources = map(str, [Path(__file__).with_name("host.c"), *api.glob("*.c")])
    includes = [f"-I{each}" for each in (api, libinfo.find_dlpack_include_path())]
    libraries = ["-lcrypto", "-lpthread", "-ldl"]
    toolchain.run([COMPILER], ["-O1", *sources, *includes, "-o", f"{folder.name}/host", *libraries])
    return folder


class EmulatedSession:
    """A process of its own, which lasts as long as this does."""

    def __init__(self, artifact: Artifact, core: Core, threads: int = 2, options: Sequence[str] = ()) -> None:
        """`options` are QEMU's."""
        self._manifest = artifact.manifest
        with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
            artifact.write(path := f"{folder}/model.tar")
            command = [QEMU, "-cpu", core.emulated, *options, f"{_host().name}/host", path, str(threads)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.close = weakref.finalize(self, self._process.communicate)
            self._check()

    def run_flat(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        for value, spec in zip(values, self._manifest.inputs, strict=True):
            assert (value.dtype.name, value.ndim) == (spec.dtype, len(spec.shape)), spec
        self._send(
            np.int64(0), *(part for value in values for part in (np.array(value.shape, "int64"), value))
        )
        return [
            self._receive(spec.dtype, *self._receive("int64", len(spec.shape)).tolist())
            for spec in self._manifest.outputs
        ]

    def reset(self) -> None:
        self._send(np.int64(1))

    def _send(self, *parts: np.ndarray | np.generic) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"".join(part.tobytes() for part in parts))
            self._process.stdin.flush()
        self._check()

    def _check(self) -> None:
        status, length = self._receive("int64", 2).tolist()
        if status:
            raise _ERRORS[status](self._receive("uint8", length).tobytes().decode())

    def _receive(self, dtype: str, *shape: int) -> np.ndarray:
        assert self._process.stdout is not None
        size = math.prod(shape) * np.dtype(numpy_dtype(dtype)).itemsize
        if len(data := self._process.stdout.read(size)) < size:
            raise RuntimeError(f"The emulated program ended with status {self._process.wait()}.")
        return np.frombuffer(bytearray(data), numpy_dtype(dtype)).reshape(shape)
