"""Run an artifact of format 2 by its own library: on a CPU, with the process's one pool of threads."""

import enum
import functools
import itertools
import math
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char, c_int64
from typing import Any

import numpy as np

from bridge.relay_ops.dtypes import numpy_dtype
from bridge.relay_ops.errors import ArtifactError, InputError, TargetError
from bridge.runtime.arrays import Port
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import TensorSpec
from bridge.runtime.library import Library, check_cpu, extracted
from bridge.targets import host

_CACHE_LINE = 64
_SHAPES_KEPT = 256
_start_of: Any = (c_char * 0).from_buffer  # Four times as fast as an array's own `ctypes`.


class _Status(enum.IntEnum):
    """`RunStatus` of c/format2.h."""

    DONE = 0
    BAD_VALUE = 1
    FAILED = 2
    FILE_CHANGED = 3
    NO_MEMORY = 4
    NO_CARD = 5


_ERRORS: dict[int, type[Exception]] = {
    _Status.BAD_VALUE: InputError,
    _Status.NO_MEMORY: MemoryError,
    _Status.NO_CARD: TargetError,
}


Layout = tuple[tuple[int, ...], np.dtype, int]
"""An output's shape, its dtype, and the bytes to allocate for it."""


def _layouts(outputs: Sequence[TensorSpec], shapes: Sequence[tuple[int, ...]]) -> list[Layout]:
    pairs = zip(shapes, (numpy_dtype(spec.dtype) for spec in outputs), strict=True)
    return [(shape, dtype, math.prod(shape) * dtype.itemsize + _CACHE_LINE) for shape, dtype in pairs]


def _shaped(
    library: Library, complete: Callable[[Any], int], outputs: Sequence[TensorSpec], *given: Sequence[int]
) -> tuple[list[Layout], Any]:
    """The outputs for inputs of these shapes, and the extents of them all."""
    known = list(itertools.chain(*given))
    extents = (c_int64 * (len(known) + sum(len(spec.shape) for spec in outputs)))(*known)
    if complete(extents):
        raise InputError(f"{library.error()}.")
    found = iter(extents[len(known) :])
    return _layouts(outputs, [tuple(itertools.islice(found, len(spec.shape))) for spec in outputs]), extents


def host_array(layout: Layout) -> tuple[np.ndarray, int]:
    """An output at the start of a cache line, and its address."""
    shape, dtype, size = layout
    memory = np.empty(size, np.uint8)
    skipped = -(start := addressof(_start_of(memory))) % _CACHE_LINE
    return np.ndarray(shape, dtype, memory, skipped), start + skipped


class _Owner:
    """Closes an instance once nothing holds it."""

    def __init__(self, library: Library, instance: int) -> None:
        self.library, self.instance = library, instance
        weakref.finalize(self, library.close, instance).atexit = False


class NativeEngine:
    """It holds no lock, so a fork can come at any time."""

    def __init__(self, artifact: Artifact) -> None:
        manifest, weights = artifact.manifest, artifact.weights
        build = check_cpu(manifest)
        assert weights is not None
        with extracted([artifact.code_for(host.architecture())]) as path:
            self.library = Library(path)
        self._artifact, self._file = artifact, weights.file.descriptor
        self.instance = self.library.open(
            build, self._file, weights.offset, weights.size, self.library.pool, host.physical_cores()
        )
        if not self.instance:
            raise ArtifactError(
                f"{self.library.error()}. Free some memory, or copy the artifact to a local disk."
            )
        self._owner = _Owner(self.library, self.instance)
        if artifact.checksum:
            self.library.watch(self.instance, self._file, *weights.file.first_stamp)
        self.inputs = [Port(spec) for spec in manifest.inputs]
        self._outputs = _layouts(manifest.outputs, [spec.shape for spec in manifest.outputs])
        self._shaped = None
        if manifest.has_open_axes:
            self._shaped = functools.lru_cache(_SHAPES_KEPT)(
                functools.partial(_shaped, self.library, self.library.shapes, manifest.outputs)
            )
        self._pack = struct.Struct(f"{len(self.inputs) + len(self._outputs)}P").pack

    def run(self, values: Sequence[Any], threads: int, session: "NativeSession | None" = None) -> list[Any]:
        inputs, addresses = [], []  # The inputs may be copies, which must last the call.
        for port, value in zip(self.inputs, values, strict=True):
            inputs.append(given := port.on_host(value))
            if type(given) is not np.ndarray:
                addresses.append(given.data_ptr())
            else:  # Python's buffers have no bfloat16.
                addresses.append(given.ctypes.data if port.is_bfloat16 else addressof(_start_of(given)))
        return self.call(inputs, addresses, host_array, threads, session)

    def call(
        self,
        inputs: Sequence[Any],
        addresses: list[int],
        allocate: Callable[[Layout], tuple[Any, int]],
        threads: int,
        session: "NativeSession | None",
    ) -> list[Any]:
        run, handle, layouts = self.library.run, self.instance, self._outputs
        extents: Sequence[Any] = ()
        if session is not None:
            run, handle = self.library.session_run, session.handle
            layouts, *extents = session.shaped(*[given.shape for given in inputs])
        elif self._shaped is not None:
            run, (layouts, *extents) = (
                self.library.run_shaped,
                self._shaped(*[given.shape for given in inputs]),
            )
        outputs = []
        for layout in layouts:
            output, address = allocate(layout)
            outputs.append(output)
            addresses.append(address)
        while status := run(handle, threads, self._pack(*addresses), *extents):
            self._recover(status)
        return outputs

    def resident(self, values: Sequence[Any]) -> list[Any]:
        return list(values)

    def require(self, attempt: Callable[[], int]) -> None:
        while status := attempt():
            self._recover(status)

    def _recover(self, status: int) -> None:
        """Raises, unless the model's file has only been touched."""
        if status != _Status.FILE_CHANGED:
            raise _ERRORS.get(status, RuntimeError)(self.library.error())
        self.library.watch(self.instance, self._file, *self._artifact.verify())


class NativeSession:
    def __init__(self, engine: NativeEngine, outputs: Sequence[TensorSpec]) -> None:
        self._engine, library = engine, engine.library
        self.handle = library.session_open(engine.instance)
        if not self.handle:
            raise MemoryError(library.error())
        weakref.finalize(self, _close, engine, self.handle).atexit = False
        complete = functools.partial(library.session_shapes, self.handle)
        self.shaped = functools.partial(_shaped, library, complete, outputs)

    def run(self, values: Sequence[Any], threads: int) -> list[Any]:
        return self._engine.run(values, threads, self)

    def reset(self) -> None:
        if self._engine.library.session_reset(self.handle):
            raise InputError(f"{self._engine.library.error()}.")


def _close(engine: NativeEngine, session: int) -> None:
    """Holding the engine keeps its library loaded until then."""
    engine.library.session_close(session)
