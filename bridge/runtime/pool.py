"""Borrow a machine from TVM's RPC tracker."""

import socket
import struct
import warnings
from dataclasses import dataclass
from urllib.parse import urlsplit

from tvm import rpc
from tvm.rpc.base import RPC_TRACKER_MAGIC

from bridge.relay_ops.errors import InputError, TargetError

DEFAULT_PORT = 9090  # As in TVM 0.19's tvmc, though a tracker's own default is 9190.
_PATIENCE = 10


@dataclass(frozen=True)
class Pool:
    """The servers that registered with one tracker under one key."""

    host: str
    port: int
    key: str

    @staticmethod
    def named(tracker: str | None, key: str | None) -> "Pool | None":
        if tracker is None and key is None:
            return None
        if not (tracker and key and isinstance(tracker, str) and isinstance(key, str)):
            raise InputError("An RPC tracker and an RPC key go together: give both, or neither.")
        try:
            address = urlsplit(f"//{tracker}")
            if address.hostname and address.netloc == tracker and address.username is None:
                return Pool(address.hostname, DEFAULT_PORT if address.port is None else address.port, key)
        except ValueError:
            pass
        raise InputError(f"Cannot read the RPC tracker {tracker!r}. Give HOST or HOST:PORT.")

    def __str__(self) -> str:
        return f"the RPC server {self.key!r} of {self.host}:{self.port}"

    def borrow(self, seconds: float | None = None) -> rpc.RPCSession:
        """Waits for a free server. It goes back when the session is dropped, or after `seconds`."""
        where = f"{self.host}:{self.port}"
        try:
            # TVM would retry a closed port for a minute, and wait for ever for a silent one.
            with socket.create_connection((self.host, self.port), _PATIENCE) as greeting:
                greeting.sendall(magic := struct.pack("<i", RPC_TRACKER_MAGIC))
                if greeting.recv(len(magic), socket.MSG_WAITALL) != magic:
                    raise OSError("something else answers there")
            tracker = rpc.connect_tracker(self.host, self.port)
            summary = tracker.summary()
            keys = {server["key"].removeprefix("server:") for server in summary["server_info"]}
            if self.key not in keys:
                raise TargetError(
                    f"The RPC tracker at {where} has no server with the key {self.key!r}. Its keys are: "
                    f"{', '.join(map(repr, sorted(keys))) or 'none'}. Start one with `python -m tvm.exec.rpc_server "
                    "--tracker HOST:PORT --key KEY`."
                )
            if summary["queue_info"].get(self.key, {}).get("pending"):
                warnings.warn(f"others are waiting for {self}; this waits its turn", stacklevel=2)
            return tracker.request(self.key, session_timeout=seconds or 0)
        except (OSError, RuntimeError, UnicodeError) as error:
            raise TargetError(
                f"Cannot get a server from the RPC tracker at {where}: {getattr(error, 'strerror', None) or error}. "
                "Check the host and the port; `python -m tvm.exec.rpc_tracker` listens on 9190 unless told otherwise."
            ) from None
