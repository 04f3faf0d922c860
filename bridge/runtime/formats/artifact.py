"""The artifact: one tar of a manifest, a shared library and their checksums."""

import hashlib
import io
import os
import tarfile
import zlib
from dataclasses import dataclass

from bridge.files import replacing
from bridge.relay_ops.errors import ArtifactError
from bridge.runtime.formats.manifest import Manifest, parse_manifest, read_fields

MANIFEST, LIBRARY, CHECKSUMS = "manifest.json", "model.so", "SHA256SUMS"
_MAX_BYTES = {MANIFEST: 64 << 20, LIBRARY: 4 << 30, CHECKSUMS: 4096}
_MAX_MEMBERS = 64


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    library: bytes

    def members(self) -> dict[str, bytes]:
        members = {MANIFEST: self.manifest.to_json(), LIBRARY: self.library}
        return members | {CHECKSUMS: _checksums(members)}

    @staticmethod
    def from_members(members: dict[str, bytes]) -> "Artifact":
        if MANIFEST not in members and "mod.json" in members:
            raise ArtifactError("it is a package of TVM 0.19's tvmc. Compile the source model again")
        fields = read_fields(_member(members, MANIFEST))
        if _member(members, CHECKSUMS) != _checksums(members):
            raise ArtifactError("its checksum does not match, so it is damaged. Copy or compile it again")
        return Artifact(parse_manifest(fields), members[LIBRARY])

    def write(self, path: str | os.PathLike[str]) -> None:
        members = self.members()
        with replacing(path) as file, tarfile.open(fileobj=file, mode="w|") as tar:
            for name, data in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Artifact":
        """Read and verify an artifact in memory. None of its code runs, and nothing is extracted."""
        try:
            return Artifact.from_members(_members(path))
        except ArtifactError as error:
            raise ArtifactError(f"Cannot load {path}: {error}.") from None


def _checksums(members: dict[str, bytes]) -> bytes:
    """In the format of `sha256sum`."""
    lines = (
        f"{hashlib.sha256(_member(members, name)).hexdigest()}  {name}\n" for name in (MANIFEST, LIBRARY)
    )
    return "".join(lines).encode()


def _member(members: dict[str, bytes], name: str) -> bytes:
    if name not in members:
        raise ArtifactError(f"it holds no {name}, so it is damaged or was not made by `tvmc compile`")
    return members[name]


def _members(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """The expected members' bytes. Other members are listed as empty, and never read."""
    members = {}
    try:
        with tarfile.open(path) as tar:
            for _, entry in zip(range(_MAX_MEMBERS), tar, strict=False):
                name = entry.name.removeprefix("./")
                members[name] = b""
                if name in _MAX_BYTES and entry.isreg() and (file := tar.extractfile(entry)):
                    if entry.size > _MAX_BYTES[name]:
                        raise ArtifactError(f"its {name} is over the limit of {_MAX_BYTES[name]:,} bytes")
                    members[name] = file.read()
    except OSError as error:
        raise ArtifactError(str(error.strerror or error)) from None
    except (tarfile.TarError, EOFError, zlib.error):
        raise ArtifactError(
            "it is truncated, damaged or not a tar file. `tvmc compile` makes an artifact from a model"
        ) from None
    return members
