"""Take one measurement in a process of its own, which has imported only what that needs."""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


def megabytes(field: str) -> float:
    """Of this process: "VmRSS" is its memory, and "VmHWM" the peak of that. Mapped weights count."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field))


def measure(probe: Callable[..., Figures], *arguments: Path | str | int) -> Figures:
    """A path reaches the probe as a string."""
    name, given = f"{probe.__module__}:{probe.__name__}", json.dumps(arguments, default=str)
    command = [sys.executable, "-m", __name__, name, given]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{probe.__name__} ended with status {done.returncode}: {done.stderr[-2000:]}")
    return dict(json.loads(done.stdout))


if __name__ == "__main__":
    print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))), flush=True)
