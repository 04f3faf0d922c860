"""From TVM's CUDA source to machine code. It takes NVRTC, but no header, toolkit or card."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bridge.relay_ops.errors import TargetError
from bridge.targets.backend import DeviceCode

OPTIONS = ("--fmad=false",)
"""Each float step is then rounded as IEEE 754 says, and only what is written as a fused multiply-add is one."""
_WHEN_BUILDING = ("--disable-warnings", "--ptxas-options=--verbose", "--no-cache")
"""NVRTC's cache would start the driver, and a process that has done so cannot fork workers that use a card."""

_END_OF_HEADER = "  #define ushort unsigned short\n#endif\n"
# In place of TVM's header, which includes the toolkit's. Its reductions ask which lanes are there, and mean all.
_HEADER = r"""
typedef signed char int8_t;
typedef unsigned char uint8_t, uchar;
typedef short int16_t;
typedef unsigned short uint16_t, ushort;
typedef int int32_t;
typedef unsigned uint32_t, uint;
typedef long int64_t;
typedef unsigned long uint64_t;
#define CUDART_INF_F __int_as_float(0x7F800000)
#define CUDART_NAN_F __int_as_float(0x7FFFFFFF)
#define CUDART_INF ((double)CUDART_INF_F)
#define CUDART_NAN ((double)CUDART_NAN_F)
#define __activemask() 0xFFFFFFFFu
#define __float2half_rn half
#define __float2bfloat16_rn nv_bfloat16
struct half {
  ushort bits;
  half() = default;
  __device__ half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct nv_bfloat16 {
  ushort bits;
  nv_bfloat16() = default;
  __device__ nv_bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { return __int_as_float((uint)bits << 16); }
};
"""
_REPORT = re.compile(r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)
_COMMENT = re.compile(rb"^\s*//.*\n", re.MULTILINE)


def find_nvrtc() -> Any:
    """Its bindings, or None after a warning."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        warnings.warn(
            "NVRTC is not installed, so the artifact holds CUDA source, and needs NVRTC and time wherever it is "
            "loaded. For machine code, install this package's `cuda` extra",
            stacklevel=2,
        )
        return None
    return nvrtc


def assemble(nvrtc: Any, generated: str, kernels: Sequence[str], arch: int) -> DeviceCode:
    source = _HEADER + generated[generated.index(_END_OF_HEADER) + len(_END_OF_HEADER) :]
    if nvrtc is None:
        return DeviceCode(source, tuple(kernels), OPTIONS)
    code = _compiled(nvrtc, source, kernels, arch)
    # The assembler spills to make room for more blocks. A kernel that did gets all the registers that one block can.
    if not (spilling := [name for name, used in resources(code).items() if used.spilled]):
        return code
    bounds = rf"(__launch_bounds__\(\d+)[^)]*(\) (?:{'|'.join(spilling)})\()"
    return _compiled(nvrtc, re.sub(bounds, r"\1, 1\2", source), kernels, arch)


class Resources(NamedTuple):
    spilled: int
    """In bytes."""
    registers: int


def resources(code: DeviceCode) -> dict[str, Resources]:
    """What a thread of each kernel takes, by the assembler's report."""
    return {name: Resources(*map(int, numbers)) for name, *numbers in _REPORT.findall(code.log)}


def _compiled(nvrtc: Any, source: str, kernels: Sequence[str], arch: int) -> DeviceCode:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def read(size_of: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        get(program, content := bytes(size_of(program)[1]))
        return content

    try:
        options = [*OPTIONS, *_WHEN_BUILDING, f"--gpu-architecture=sm_{arch}"]
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().strip("\0")
        if result:
            raise TargetError(f"NVRTC cannot compile the kernels for sm_{arch}: {log or result!s:.600}")
        ptx = _COMMENT.sub(b"", read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        return DeviceCode(
            source, tuple(kernels), OPTIONS, read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)
