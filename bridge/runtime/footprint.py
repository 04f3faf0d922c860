"""What an artifact costs a new process: the time to load it, and the memory to load and call it."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bridge.relay_ops.errors import ArtifactError

_CALLS = 3
# A deployed process has no torch, and TVM, where an artifact needs it, would import it if it were installed.
_PROGRAM = """
import json, sys
sys.modules["torch"] = None
sys.path[:] = json.loads(sys.argv[1])
from bridge.runtime.footprint import report
report(sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4]))
"""


def footprint(path: str, threads: int, shapes: Sequence[Sequence[int]]) -> dict[str, float | None]:
    """`load_ms`, and `peak_memory_mib` beyond Python's and NumPy's own, where Linux tells us.

    A process of its own keeps one artifact's memory from hiding in another's freed blocks.
    """
    command = [sys.executable, "-c", _PROGRAM, json.dumps(sys.path), path, str(threads), json.dumps(shapes)]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise ArtifactError(f"Cannot measure {path} in a new process: {reason}")
    return dict(json.loads(child.stdout.splitlines()[-1]))


def report(path: str, threads: int, shapes: Sequence[Sequence[int]]) -> None:
    import numpy as np

    from bridge.relay_ops.dtypes import numpy_dtype
    from bridge.runtime.model import load

    before, start = _memory_mib("VmRSS"), time.perf_counter()
    model = load(path, threads)
    load_ms = (time.perf_counter() - start) * 1000
    values = [
        np.full(shape, 0, numpy_dtype(spec.dtype)) for spec, shape in zip(model.inputs, shapes, strict=True)
    ]
    call = model._first_call(values)
    for _ in range(_CALLS):
        call()
    peak = _memory_mib("VmHWM")
    print(json.dumps({"load_ms": load_ms, "peak_memory_mib": peak and before and peak - before}))


def _memory_mib(field: str) -> float | None:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), None)
