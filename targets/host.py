"""What this machine's CPU can do, as Linux reports it, and which card it has. Nothing here needs TVM."""

import contextlib
import ctypes
import functools
import math
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

X86_FLAGS = {
    "sse3": "pni",
    "ssse3": "ssse3",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "sse4a": "sse4a",
    "popcnt": "popcnt",
    "lzcnt": "abm",
    "bmi": "bmi1",
    "bmi2": "bmi2",
    "tbm": "tbm",
    "movbe": "movbe",
    "pclmul": "pclmulqdq",
    "vpclmulqdq": "vpclmulqdq",
    "gfni": "gfni",
    "f16c": "f16c",
    "fma": "fma",
    "fma4": "fma4",
    "xop": "xop",
    "avx": "avx",
    "avx2": "avx2",
    "avxvnni": "avx_vnni",
    "avx512f": "avx512f",
    "avx512bw": "avx512bw",
    "avx512cd": "avx512cd",
    "avx512dq": "avx512dq",
    "avx512vl": "avx512vl",
    "avx512ifma": "avx512ifma",
    "avx512vbmi": "avx512vbmi",
    "avx512vbmi2": "avx512_vbmi2",
    "avx512vnni": "avx512_vnni",
    "avx512bitalg": "avx512_bitalg",
    "avx512vpopcntdq": "avx512_vpopcntdq",
    "avx512bf16": "avx512_bf16",
    "avx512fp16": "avx512_fp16",
    "amx-tile": "amx_tile",
    "amx-int8": "amx_int8",
}
_HWCAP, _HWCAP2 = 16, 26
ARM_FLAGS = {
    "lse": (_HWCAP, 8),
    "fullfp16": (_HWCAP, 10),
    "rdm": (_HWCAP, 12),
    "complxnum": (_HWCAP, 14),
    "sha3": (_HWCAP, 17),
    "dotprod": (_HWCAP, 20),
    "sve": (_HWCAP, 22),
    "fp16fml": (_HWCAP, 23),
    "sve2": (_HWCAP2, 1),
    "sve-bitperm": (_HWCAP2, 4),
    "fptoint": (_HWCAP2, 8),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
}
FLAGS: dict[str, Mapping[str, object]] = {"x86_64": X86_FLAGS, "aarch64": ARM_FLAGS}
"""For each architecture, the extensions that compiled kernels may use: LLVM's name, and how Linux reports it."""


def architecture(name: str | None = None) -> str:
    """One spelling for an architecture's several names. The default is this machine's."""
    name = (name or platform.machine()).lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def features() -> frozenset[str]:
    """The extensions in `FLAGS` that this CPU has and that the system lets us use, by LLVM's names."""
    if architecture() == "aarch64":
        word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return frozenset(name for name, (kind, bit) in ARM_FLAGS.items() if word(kind) >> bit & 1)
    reported: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        reported = next((line.split() for line in lines if line.startswith("flags")), [])
    if "amx_tile" in reported and not _may_use_tiles():
        reported = [flag for flag in reported if not flag.startswith("amx")]
    return frozenset(name for name, flag in X86_FLAGS.items() if flag in reported)


def _may_use_tiles() -> bool:
    """Linux stops a process that uses AMX without asking. Its answer holds for all threads and forks."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def allowed_cpus() -> list[int]:
    """The logical CPUs in the calling thread's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """How many cores we can keep busy: those in the affinity mask, within a container's CPU quota."""
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in allowed_cpus()
    }
    return min([len(cores), *_quotas()])


def _quotas() -> Iterator[int]:
    """In CPUs, for each control group that this process is in, and each group above those."""
    for folder in _control_groups():
        limit = _read(f"{folder}/cpu.max") or " ".join(
            _read(f"{folder}/cpu.cfs_{x}_us") for x in ("quota", "period")
        )
        quota, _, period = limit.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            yield math.ceil(int(quota) / int(period))


def _control_groups() -> Iterator[PurePosixPath]:
    paths = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    yield PurePosixPath("/sys/fs/cgroup")
    for line in _read("/proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if (path := paths.get(system.partition(" ")[0])) is not None:
            root, point = mount.split()[3:5]
            # A container may see only its own group, under a path that is the host's.
            inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (point / part for part in (inner, *inner.parents))


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def first_card() -> int:
    """The architecture of the first CUDA card, as 90 for sm_90. It is 0 if there is no card or no driver."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        for part, attribute in ((major, 75), (minor, 76)):  # The compute capability's.
            driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, 0)
    return 10 * major.value + minor.value
