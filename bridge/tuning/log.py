"""The records of one tuning run, each on disk as soon as it is made."""

import os

from bridge.files import check_writable
from bridge.relay_ops.errors import ArtifactError
from bridge.targets.tuning import records
from bridge.targets.tuning.records import Record


class Log:
    """Only ever appends, so a kill can damage no more than the line being written."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        """What the file already holds is kept."""
        self.path = path
        self.records: list[Record] = []
        if path is None:
            return
        check_writable(path)
        data = records.read_bytes(path) if os.path.isfile(path) else b""
        self.records = records.parse(data, str(path))
        whole = data[: len(data) - records.torn_length(data)]
        self._write(
            b"\n" if whole and not whole.endswith(b"\n") else b"", len(whole) if whole != data else None
        )

    def add(self, *new: Record) -> None:
        self.records += new
        self._write(b"".join(record.to_line() for record in new))

    def _write(self, data: bytes, after: int | None = None) -> None:
        if self.path is None:
            return
        try:
            with open(self.path, "ab") as file:
                if after is not None:
                    file.truncate(after)
                file.write(data)
        except OSError as error:
            raise ArtifactError(
                f"Cannot write {self.path}: {error.strerror or error}. The records in it so far are kept."
            ) from None
