"""The artifact: one tar of a manifest, a shared library and their checksums. docs/formats.md has the layout."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.files import replacing
from bridge.relay_ops.errors import ArtifactError
from bridge.runtime.formats import archive
from bridge.runtime.formats.manifest import Manifest, parse_manifest, read_fields
from bridge.targets.weights import Region, Stamp, spooled

MANIFEST, LIBRARY, CHECKSUMS = "manifest.json", "model.so", "SHA256SUMS"
_MAX_BYTES = {MANIFEST: 64 << 20, LIBRARY: 64 << 30, CHECKSUMS: 4096}
_MAX_CODE = 4 << 30
"""Bytes that are read into memory. In format 1, the weights are among them."""
_PAGE = 4096
_FOOTER, _MAGIC = struct.Struct("<q8s"), b"tvmqnn02"
_SECOND_MAGIC = b"tvmqnn+1"


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    library: bytes
    """model.so, up to its weights."""
    weights: Region | None = field(default=None, compare=False)
    """They stay in their file. Format 1 has them inside the library."""
    checksum: str | None = None
    """The whole of model.so's, as it was read."""

    @staticmethod
    def of(manifest: Manifest, libraries: Sequence[bytes], weights: Region) -> "Artifact":
        """There is a library for each of the manifest's architectures."""
        code = _padded(libraries[0])
        if len(libraries) > 1:
            (second,), footer = libraries[1:], _FOOTER.pack(len(code), _SECOND_MAGIC)
            code += _padded(second + bytes(_FOOTER.size))[: -_FOOTER.size] + footer
        artifact = Artifact(manifest, code, weights)
        if artifact._library_size > _MAX_BYTES[LIBRARY]:
            raise ArtifactError(
                f"The model takes {artifact._library_size:,} bytes, and an artifact holds at most "
                f"{_MAX_BYTES[LIBRARY]:,}. Compile it for fewer targets, or in parts."
            )
        return artifact

    def code_for(self, architecture: str) -> bytes:
        """The ELF file for one of the manifest's architectures."""
        if architecture == self.manifest.architecture:
            return self.library
        start, magic = _FOOTER.unpack(self.library[-_FOOTER.size :].rjust(_FOOTER.size))
        if magic != _SECOND_MAGIC or not 0 < start < len(self.library):
            raise ArtifactError(
                f"The artifact has no code for {architecture}, though it says so. Compile it again."
            )
        # Its length stays, so that the weights can follow it as they are.
        return self.library[start:] + bytes(start)

    def library_chunks(self, architecture: str | None = None) -> Iterator[bytes]:
        """The whole of model.so, or one that begins with another architecture's code.

        Raises at the end if the weights are no longer those that were read.
        """
        digest = hashlib.sha256()
        for number, chunk in enumerate(self._chunks()):
            if self.checksum:
                digest.update(chunk)
            yield self.code_for(architecture) if architecture and not number else chunk
        if self.checksum not in (None, digest.hexdigest()):
            raise ArtifactError(
                "The model's file has been written over since it was loaded, and the weights are read from there. "
                "Load it again. To replace a file that is in use, write another and rename it, as `mv` does."
            )

    def verify(self) -> Stamp:
        """The stamp of the weights' file, at a time when it held the right weights."""
        assert self.weights is not None
        stamp = self.weights.file.stamp()
        for _ in self.library_chunks():
            pass
        return stamp

    def members(self) -> dict[str, bytes]:
        manifest, library = self.manifest.to_json(), b"".join(self.library_chunks())
        checksums = _checksums(manifest, self.checksum or _digest([library]))
        return {MANIFEST: manifest, LIBRARY: library, CHECKSUMS: checksums}

    @staticmethod
    def from_members(members: Mapping[str, bytes]) -> "Artifact":
        return _checked({name: spooled([data]) for name, data in members.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact.from_members, (self.members(),)

    def write(self, path: str | os.PathLike[str]) -> None:
        manifest = self.manifest.to_json()
        checksums = _checksums(manifest, self.checksum or _digest(self._chunks()))
        entries = (
            archive.entry(MANIFEST, len(manifest), [manifest]),
            archive.entry(LIBRARY, self._library_size, self.library_chunks()),
            archive.entry(CHECKSUMS, len(checksums), [checksums]),
        )
        with replacing(path) as file:
            archive.write(file, entries)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Artifact":
        """Read and verify an artifact. None of its code runs, and nothing is extracted."""
        try:
            return _checked(archive.read(path, _MAX_BYTES))
        except ArtifactError as error:
            raise ArtifactError(f"Cannot load {path}: {str(error).removesuffix('.')}.") from None

    @property
    def _library_size(self) -> int:
        return len(self.library) + (self.weights.size + _FOOTER.size if self.weights else 0)

    def _chunks(self) -> Iterator[bytes]:
        yield self.library
        if self.weights:
            yield from self.weights.chunks()
            yield _FOOTER.pack(len(self.library), _MAGIC)


def _padded(code: bytes) -> bytes:
    return code + bytes(-len(code) % _PAGE)


def _checked(members: Mapping[str, Region]) -> Artifact:
    if MANIFEST not in members and "mod.json" in members:
        raise ArtifactError("it is a package of TVM 0.19's tvmc. Compile the source model again")
    text = _member(members, MANIFEST).read()
    fields, library = read_fields(text), _member(members, LIBRARY)
    checksum = _digest(library.chunks())
    if _member(members, CHECKSUMS).read() != _checksums(text, checksum):
        raise ArtifactError("its checksum does not match, so it is damaged. Copy or compile it again")
    manifest, code, weights = parse_manifest(fields), library, None
    if manifest.format_version > 1:
        end = library.size - _FOOTER.size
        start, magic = _FOOTER.unpack(library.part(end, _FOOTER.size).read()) if end >= 0 else (0, b"")
        if magic != _MAGIC or not 0 <= start <= end:
            raise ArtifactError(
                f"its {LIBRARY} has no weights at its end. Compile the model again, and do not strip it"
            )
        code, weights = library.part(0, start), library.part(start, end - start)
    if code.size > _MAX_CODE:
        raise ArtifactError(f"its {LIBRARY} has code over the limit of {_MAX_CODE:,} bytes")
    return Artifact(manifest, code.read(), weights, checksum)


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _checksums(manifest: bytes, library_checksum: str) -> bytes:
    """In the format of `sha256sum`."""
    return f"{_digest([manifest])}  {MANIFEST}\n{library_checksum}  {LIBRARY}\n".encode()


def _member(members: Mapping[str, Region], name: str) -> Region:
    if name not in members:
        raise ArtifactError(f"it holds no {name}, so it is damaged or was not made by `tvmc compile`")
    return members[name]
