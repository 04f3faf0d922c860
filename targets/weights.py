"""Weights live in files, while a model is compiled and after it is loaded. Nothing here needs TVM."""

import contextlib
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bridge.relay_ops.errors import ArtifactError

ALIGNMENT = 256
"""Bytes, for each array of weights or activations. It is what a card's own allocations have."""
CHUNK = 2**20
"""Bytes that are read at a time."""


class Stamp(NamedTuple):
    """What writing to a file changes."""

    size: int
    modified: int


class OpenFile:
    """A descriptor of its own for a file, closed with the last reference. It outlasts the file's name."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.first_stamp = self.stamp()

    def stamp(self) -> Stamp:
        status = os.fstat(self.descriptor)
        return Stamp(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Region:
    file: OpenFile
    offset: int
    size: int

    def part(self, start: int, size: int) -> "Region":
        return Region(self.file, self.offset + start, size)

    def chunks(self) -> Iterator[bytes]:
        """Fewer bytes than `size` if the file has been cut short. Threads and forks may read at once."""
        for start in range(0, self.size, CHUNK):
            yield os.pread(self.file.descriptor, min(CHUNK, self.size - start), self.offset + start)

    def read(self) -> bytes:
        return b"".join(self.chunks())


@contextlib.contextmanager
def in_temporary_folder(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArtifactError(
            f"Cannot write to the temporary folder {tempfile.tempdir or ''}: {error.strerror or error}. There must be "
            f"room for {what}: free some space, or name another folder with TMPDIR."
        ) from error


def spooled(chunks: Iterable[bytes]) -> Region:
    """The bytes, in a temporary file that has no name."""
    store = WeightStore()
    for chunk in chunks:
        store.append(chunk)
    # Opened again, so that its first stamp is the whole file's.
    return Region(OpenFile(store.region.file.descriptor), 0, store.region.size)


class WeightStore:
    """The weights of one artifact, for all of its targets. Equal arrays are stored once."""

    def __init__(self) -> None:
        with in_temporary_folder("the model's weights"), tempfile.TemporaryFile(prefix="bridge-") as file:
            self.region = Region(OpenFile(file.fileno()), 0, 0)
        self._offsets: dict[bytes, int] = {}

    def add(self, array: np.ndarray) -> int:
        """Where the array's bytes begin."""
        data = np.ascontiguousarray(array).reshape(-1).view("uint8").data
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self.append(bytes(-self.region.size % ALIGNMENT))
            self._offsets[digest] = self.region.size
            self.append(data)
        return self._offsets[digest]

    def append(self, data: bytes | memoryview) -> None:
        descriptor = self.region.file.descriptor
        with in_temporary_folder("the model's weights"), open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        self.region = self.region.part(0, self.region.size + len(data))
