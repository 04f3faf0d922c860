"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bridge.relay_ops.errors import ArtifactError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a hopeless output path before the work that would fill it."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target) or os.path.basename(path) in ("", "."):
        raise ArtifactError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not os.path.isdir(target.parent):
        raise ArtifactError(f"Cannot write {path}: the folder {target.parent} does not exist.")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has finished and its bytes are on disk."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must stay what it is.
            with open(path, "wb") as stream:
                yield stream
            return
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise ArtifactError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
