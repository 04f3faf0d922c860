"""The flags that send a command's measurements to another machine."""

import argparse
from typing import TYPE_CHECKING

from bridge.relay_ops.errors import InputError

if TYPE_CHECKING:
    from bridge.runtime.pool import Pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--rpc-tracker",
        metavar="HOST[:PORT]",
        help="run on a server of this TVM RPC tracker (default port: 9090)",
    )
    add("--rpc-key", metavar="KEY", help="the key that the server registered with")


def chosen_pool(args: argparse.Namespace, *local_only: str) -> "Pool | None":
    """`local_only` names the flags that need the model in this process."""
    if args.rpc_tracker is None and args.rpc_key is None:
        return None
    try:
        from bridge.runtime.pool import Pool
    except ImportError as error:
        raise InputError(f"RPC needs TVM ({error}). Install tvm-qnn-bridge with its `rpc` extra.") from None
    pool = Pool.named(args.rpc_tracker, args.rpc_key)
    for name in local_only:
        if getattr(args, name):
            raise InputError(f"--{name.replace('_', '-')} does not work over RPC. Run tvmc on that machine.")
    return pool
