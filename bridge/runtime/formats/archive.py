"""The tar file around an artifact's members. It is streamed, since one of them holds all the weights."""

import functools
import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

from bridge.relay_ops.errors import ArtifactError
from bridge.targets.weights import CHUNK, OpenFile, Region, spooled

_MAX_MEMBERS = 64


def entry(name: str, size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """GNU's header takes one block at any size, and holds nothing that differs from one save to the next."""
    header = tarfile.TarInfo(name)
    header.size = size
    yield header.tobuf(tarfile.GNU_FORMAT)
    yield from chunks
    yield bytes(-size % tarfile.BLOCKSIZE)


def write(file: BinaryIO, entries: Iterable[Iterable[bytes]]) -> None:
    for chunks in entries:
        file.writelines(chunks)
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def read(path: str | os.PathLike[str], limits: Mapping[str, int]) -> dict[str, Region]:
    """The members that `limits` names. Others are listed as empty, and never read."""
    members = {}
    try:
        with open(path, "rb") as file, tarfile.open(fileobj=file) as tar:
            whole = Region(OpenFile(file.fileno()), 0, 0)
            for _, found in zip(range(_MAX_MEMBERS), tar, strict=False):
                name = found.name.removeprefix("./")
                members[name] = whole
                if name in limits and found.isreg() and (content := tar.extractfile(found)):
                    if found.size > limits[name]:
                        raise ArtifactError(f"its {name} is over the limit of {limits[name]:,} bytes")
                    if tar.fileobj is file and not found.issparse():
                        members[name] = whole.part(found.offset_data, found.size)
                    else:
                        members[name] = spooled(iter(functools.partial(content.read, CHUNK), b""))
    except OSError as error:
        raise ArtifactError(str(error.strerror or error)) from None
    except (tarfile.TarError, EOFError, zlib.error):
        raise ArtifactError(
            "it is truncated, damaged or not a tar file. `tvmc compile` makes an artifact from a model"
        ) from None
    return members
