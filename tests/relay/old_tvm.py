"""Runs in TVM 0.19's environment. Each line of input is a command in JSON, and gets a line that says how it went."""

import json
import sys
import traceback

from tvm import relay
from tvm.driver.tvmc.main import _main as tvmc


def from_pytorch(packages, path, shape):
    """This environment has no torch, so it borrows the tests'."""
    sys.path.append(packages)
    import torch

    relay.frontend.from_pytorch(torch.jit.load(path), [("x", shape)])


for line in sys.stdin:
    command = json.loads(line)
    try:
        failure = from_pytorch(*command[1:]) if command[0] == "from_pytorch" else tvmc(command) or None
    except Exception:
        failure = traceback.format_exc()
    print("\nreply", json.dumps(failure), flush=True)
