"""The cache on disk. An entry is `<key>.json`, which lists any refusals, and with none the artifact `<key>.tar`.

Files are renamed into place, and a loaded model keeps its file open, so processes share the folder without a lock.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from bridge.dynamo.facts import inner_tensors
from bridge.dynamo.log import LOG
from bridge.files import replacing
from bridge.relay_ops.errors import ArtifactError, InputError
from bridge.runtime.model import CompiledModel, load
from bridge.targets import host

Refusals = dict[str, str]
"""Reasons by the names of nodes. The name "" stands for the whole part."""

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(json|tar)|\.[0-9a-f]{16}\.partial")
_DRAFT_SECONDS = 3600
"""After this long, a half-written file has no writer any more."""


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path | None
    """None keeps nothing."""
    most_bytes: int

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> "Cache":
        if unknown := [name for name in options if name not in ("cache_dir", "cache_bytes")]:
            raise InputError(
                f"The tvm_qnn backend has no option {unknown[0]!r}. It takes cache_dir and cache_bytes."
            )
        folder, size = options.get("cache_dir", _default_folder()), options.get("cache_bytes", 8 << 30)
        if not isinstance(folder, str | os.PathLike | None):
            raise InputError(f"The option 'cache_dir' is {folder!r:.40}. Give a path, or None for no cache.")
        if type(size) is not int or size < 1:
            raise InputError(f"The option 'cache_bytes' is {size!r:.40}. Give a positive integer.")
        return Cache(None if folder is None else Path(folder).expanduser().absolute(), size)

    def entry(self, description: str, weights: Iterable[torch.Tensor]) -> Path | None:
        """Where the result for a part belongs, less its suffix."""
        # No key could cover all that the functions given to `register_op` may call.
        definitions = getattr(sys.modules.get("bridge.frontend.pytorch.custom_ops"), "DEFINITIONS", None)
        if self.folder is None or definitions:
            return None
        digest = hashlib.sha256(
            repr((_toolchain(), _machine(), torch.get_default_dtype(), description)).encode()
        )
        for weight in weights:
            _add_tensor(digest, weight)
        return self.folder / digest.hexdigest()

    def read(self, entry: Path) -> CompiledModel | Refusals | None:
        try:
            refusals = json.loads(entry.with_suffix(".json").read_bytes())
            if not isinstance(refusals, dict):
                raise ValueError("it holds no refusals")
            found = refusals or load(entry.with_suffix(".tar"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            LOG.debug("The cache's entry %s is of no use: %s", entry, error)
            return None
        # Touching the artifact would make each process that has loaded it verify it again.
        with contextlib.suppress(OSError):
            os.utime(entry.with_suffix(".json"))
        return found

    def write(self, entry: Path, result: CompiledModel | Refusals) -> None:
        try:
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Artifacts are code.
            if isinstance(result, CompiledModel):
                result.save(entry.with_suffix(".tar"))
            with replacing(entry.with_suffix(".json")) as file:
                file.write(json.dumps(result if isinstance(result, dict) else {}).encode())
            self._trim(entry)
        except (OSError, ArtifactError) as error:
            LOG.warning("The tvm_qnn backend cannot keep its work (%s). Give it another 'cache_dir'.", error)

    def _trim(self, newest: Path) -> None:
        """Keep the most recently used entries that fit."""
        entries = defaultdict[str, dict[Path, os.stat_result]](dict)
        for path in newest.parent.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                if _OWN_FILE.fullmatch(path.name):
                    status = path.stat()
                    if path.suffix != ".partial":
                        entries[path.stem][path] = status
                    elif status.st_mtime < time.time() - _DRAFT_SECONDS:
                        path.unlink()
        room = self.most_bytes
        for files in sorted(
            entries.values(), key=lambda files: -max(each.st_mtime_ns for each in files.values())
        ):
            if (size := sum(each.st_size for each in files.values())) <= room:
                room -= size
                continue
            for path in files:
                path.unlink(missing_ok=True)


def _default_folder() -> Path | None:
    """None for a user with no home. The XDG rules say to ignore a relative path."""
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "tvm-qnn-bridge", "torch-compile")
    return None


def _add_tensor(digest: Any, tensor: torch.Tensor) -> None:
    digest.update(repr((type(tensor), tensor.dtype, tensor.shape, tensor.stride())).encode())
    if "" in inner_tensors(tensor):
        flat = tensor.detach().resolve_conj().resolve_neg().flatten()
        dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        digest.update(dense.view(torch.uint8).numpy())
        return
    names, settings = tensor.__tensor_flatten__()
    digest.update(repr((names, settings)).encode())
    for name in names:
        _add_tensor(digest, getattr(tensor, name))


@functools.cache
def _toolchain() -> list[str]:
    """Our own source counts, and not our version, which a checkout keeps through its changes."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parents[1], followlinks=True):
        folders.sort()
        for name in sorted(names):
            if name.endswith((".py", ".c", ".h")):
                digest.update(Path(folder, name).read_bytes())
    versions = [digest.hexdigest(), torch.__version__]
    for package in ("apache-tvm", "apache-tvm-ffi", "numpy", "torchao"):
        versions += [found.version for found in importlib.metadata.distributions(name=package)][:1]
    return versions


def _machine() -> tuple[Any, ...]:
    """What the target "llvm" depends on, since machines may share a home folder."""
    name = torch.cpu.get_capabilities().get("cpu_name")
    return (
        host.architecture(),
        sorted(host.features()),
        name,
        host.physical_cores(),
        platform.libc_ver(),
    )
