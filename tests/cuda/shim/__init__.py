"""A stand-in for a CUDA card: a driver that runs the generated source on the CPU, and checks how it behaves.

The artifact's library, its loader and TVM's own CUDA runtime run unchanged on top of it.
"""

import ctypes
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
DRIVER = "libcudart.so.13"
_FLAGS = ["g++", "-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]


def gcc(*arguments):
    done = subprocess.run([*_FLAGS, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[:4000])


def build_driver(folder):
    """One library serves as both of NVIDIA's; the second only needs the first."""
    versions = folder / "versions"
    versions.write_text(f"{DRIVER} {{ cuda*; }};")
    sources = [
        HERE / name for name in ("driver.cc", "streams.cc", "threads.cc", "memory.cc", "instructions.cc")
    ]
    # Threads switch stacks with longjmp, which a fortified one forbids.
    options = ["-O2", "-U_FORTIFY_SOURCE", f"-Wl,-soname,{DRIVER}", f"-Wl,--version-script,{versions}"]
    gcc("-shared", *options, *sources, "-o", folder / DRIVER, "-ldl")
    gcc(
        "-shared",
        "-Wl,-soname,libcuda.so.1,--no-as-needed,-rpath,$ORIGIN",
        folder / DRIVER,
        "-o",
        folder / "libcuda.so.1",
    )


def load_driver(folder):
    """Before TVM is imported, in a process that will never use a real card."""
    ctypes.CDLL(str(Path(folder, "libcuda.so.1")), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(Path(folder, DRIVER)), ctypes.RTLD_GLOBAL)
