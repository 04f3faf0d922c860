"""Check that this machine's CPU can run an artifact, and load its library with no help from TVM."""

import contextlib
import ctypes
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from bridge.relay_ops.errors import ArtifactError, TargetError
from bridge.runtime.dlpack import DLTensor
from bridge.runtime.formats.artifact import LIBRARY
from bridge.runtime.formats.manifest import Manifest
from bridge.targets import host

Observer = Callable[[Sequence[DLTensor], int, int], None]
"""Takes a launch's arguments, how many they are, and how many of the last are outputs."""

_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.POINTER(DLTensor), c_int, c_int)
_DLCLOSE = ctypes.CFUNCTYPE(c_int, c_void_p)(("dlclose", ctypes.CDLL(None)))
_POOLS: dict[str, int] = {}


def require_compiler() -> None:
    """Raise if TVM's compiler is missing, before an import fails deep inside TVM."""
    try:
        import tvm
    except ModuleNotFoundError as error:
        reason = f"{error.name} is not installed", "Install tvm-qnn-bridge with its dependencies"
    else:
        if tvm.runtime.enabled("llvm"):
            return
        reason = "TVM's compiler is not loaded", "Unset TVM_USE_RUNTIME_LIB, or install apache-tvm again"
    raise TargetError(
        f"{reason[0]}, so artifacts can be run here but models cannot be read or compiled. {reason[1]}."
    )


def best_build(manifest: Manifest) -> int | None:
    """The number of the first of `builds` that this CPU can run."""
    numbers = (
        number
        for number, each in enumerate(manifest.builds)
        if each.architecture == host.architecture() and host.features().issuperset(each.cpu_features)
    )
    return next(numbers, None)


def check_cpu(manifest: Manifest) -> int:
    """Returns that build's number in this architecture's library."""
    if host.architecture() not in manifest.architectures:
        raise TargetError(
            f"The model was compiled for {' and '.join(manifest.architectures)}, and this machine is "
            f'{host.architecture()}. Compile it here, with the target "llvm".'
        )
    manifest = manifest.only(host.architecture())
    if (number := best_build(manifest)) is not None:
        return number
    oldest = manifest.builds[-1]
    missing = [feature for feature in oldest.cpu_features if feature not in host.features()]
    raise TargetError(
        f'The model was compiled for "{oldest.target}"{" and later CPUs" * bool(manifest.alternatives)}, and this '
        f'CPU lacks {", ".join(missing)}. Compile it here with the target "llvm", or for an older CPU, as in '
        f'"llvm -mcpu={"cortex-a72" if oldest.architecture == "aarch64" else "haswell"}".'
    )


@contextlib.contextmanager
def extracted(chunks: Iterable[bytes], other_needs: str = "") -> Iterator[str]:
    """The path of a library, for as long as it takes to load it."""
    try:
        # A new path each time: the dynamic loader would answer an old path with the old library.
        with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
            with open(path := Path(folder, LIBRARY), "wb") as file:
                file.writelines(chunks)
            yield str(path)
    except (OSError, RuntimeError) as error:
        needs = "TMPDIR must name a folder with free space whose files may be executed"
        if "GLIBC_" in str(error):
            needs = "Compile the model on a system whose C library is no newer than this one's"
        raise ArtifactError(
            f"Cannot load the model's library: {str(error).strip()}. {needs}{other_needs}."
        ) from error


class Library:
    """The functions of c/format2.h."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        self.clock: Callable[[], float] = time.perf_counter
        """For an observer. On a card it runs only during launches."""

        def function(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
            return ctypes.CFUNCTYPE(result, *arguments)((f"bridge_library_{name}", library))

        own = ctypes.addressof(ctypes.c_char.in_dll(library, "bridge_library_pool"))
        self.pool = _POOLS.setdefault("process", own)
        """The first library's, which therefore stays loaded."""
        if self.pool != own:
            weakref.finalize(self, _DLCLOSE, library._handle).atexit = False
        self.open = function("open", c_void_p, c_int, c_int, c_int64, c_int64, c_void_p, c_int)
        self.watch = function("watch", None, c_void_p, c_int, c_int64, c_int64)
        self.run = function("run", c_int, c_void_p, c_int, c_char_p)
        if hasattr(library, "bridge_library_shapes"):
            self.shapes = function("shapes", c_int, c_void_p)
            self.run_shaped = function("run_shaped", c_int, c_void_p, c_int, c_char_p, c_void_p)
        if hasattr(library, "bridge_library_session_open"):
            self.session_open = function("session_open", c_void_p, c_void_p)
            self.session_shapes = function("session_shapes", c_int, c_void_p, c_void_p)
            self.session_run = function("session_run", c_int, c_void_p, c_int, c_char_p, c_void_p)
            self.session_reset = function("session_reset", c_int, c_void_p)
            self.session_close = function("session_close", None, c_void_p)
        if hasattr(library, "bridge_library_choose_card"):
            self.choose_card = function("choose_card", c_int, c_void_p)
            self.use_card = function("use_card", None, c_int, c_void_p, c_int)
            self.card_allocate = function("card_allocate", c_void_p, c_void_p, c_int64)
            self.card_free = function("card_free", None, c_void_p, c_int, c_void_p)
            self.card_copy = function("card_copy", c_int, c_void_p, c_void_p, c_void_p, c_int64)
            self.clock = function("card_clock", ctypes.c_double)
        self._close = function("close", None, c_void_p)
        self._error = function("error", c_char_p)
        self._observe = function("observe", None, c_void_p)

    def close(self, instance: int) -> None:
        """As a method, it keeps the library loaded for whoever holds it."""
        self._close(instance)

    def error(self) -> str:
        return str(self._error().decode(errors="replace"))

    @contextlib.contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """This thread's calls tell the observer before each launch, and once more, with nothing, after the last."""
        callback = _OBSERVER(observer)
        self._observe(callback)
        try:
            yield
        finally:
            self._observe(None)
