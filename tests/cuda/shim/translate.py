"""Compile CUDA source for the host. Only what C++ cannot say is rewritten: inline PTX and shared memory."""

import hashlib
import itertools
import re
from pathlib import Path

from tests.cuda.shim import HERE, gcc

_ASM = re.compile(r'asm(?: volatile)?\("([\w.]+) ?([^"]*);"(.*?)\);')
_OPERAND = re.compile(r'"[=+]?[rflh]"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)')
_SHARED = re.compile(r"(?:extern )?__shared__ (?:\w+\(\d+\) )?([\w ]+?) (\w+)\[(\d*)\];")
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)\(([^)]*)\) \{")
_FUNCTIONS = "sqrt exp exp2 log sin cos tan tanh erf fabs floor ceil trunc round nearbyint pow fmod"
_FUNCTIONS += " asin acos atan atan2 sinh cosh asinh acosh atanh log2 log10 log1p"
_MATH = "".join(
    f"#define {name}{end} __builtin_{name}{end}\n" for name in _FUNCTIONS.split() for end in ("", "f")
)
# Every access to memory calls into memory.cc.
_CHECKED = ["-O0", "-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0", "-fwrapv", "-w"]


def _instruction(match):
    """A call with the operands in the order of the instruction's text, so that a slip in that text shows."""
    opcode, text, constraints = match.groups()
    operands, parts, signs = _OPERAND.findall(constraints), opcode.split("."), []
    if parts[0] == "dp4a" or "m16n8k32" in parts:
        types = [part for part in parts if re.fullmatch("[su]8" if parts[0] == "mma" else "[su]32", part)]
        signs = [str(kind[0] == "s").lower() for kind in types]
        parts = [part for part in parts if part not in types]
    values = [
        operands[int(number[1:])] if number[0] == "%" else number for number in re.findall(r"%?\d+", text)
    ]
    return f"ptx::{'_'.join(parts)}({', '.join(signs + values)});"


def _entry(match):
    """What driver.cc knows as a Kernel."""
    bound, name, parameters = match.groups()
    types = [part.replace("__restrict__", "").rsplit(None, 1)[0] for part in parameters.split(",")]
    values = ", ".join(f"*({kind}*)given[{number}]" for number, kind in enumerate(types))
    sizes = ", ".join("'*'" if "*" in kind else f"'0' + sizeof({kind})" for kind in types)
    return (
        f"const char sizes_{name}[] = {{{sizes}, 0}};\n"
        f"__attribute__((no_sanitize_thread)) static void call_{name}(void** given) {{ {name}({values}); }}\n"
        f"Entry shim_{name} = {{call_{name}, sizes_{name}, {bound or 1024}}};\n"
    )


def kernels_in(source):
    return frozenset(name for _, name, _ in _KERNEL.findall(source))


def translate(source):
    numbers = itertools.count()

    def shared(match):
        kind, name, count = match.groups()
        return f"{kind}* {name} = ({kind}*)shim::shared({next(numbers)}, sizeof({kind}) * {count or 0});"

    body = re.sub(r"^\s*#include.*|^typedef .*", "", source, flags=re.MULTILINE)
    body = re.sub(r'extern "C" __device__ float __nv_(\w+)\(.*', r"#define __nv_\1 __builtin_\1", body)
    body = _SHARED.sub(shared, _ASM.sub(_instruction, body))
    entries = "struct Entry { void (*call)(void**); const char* sizes; int threads; };\n"
    return f'#include "device.h"\n{_MATH}{body}\n{entries}' + "".join(map(_entry, _KERNEL.finditer(body)))


def compile_for_host(source, folder):
    """The path of a library, for driver.cc."""
    stem = Path(folder, hashlib.sha256(source.encode()).hexdigest()[:16])
    text, code, library = (stem.with_suffix(suffix) for suffix in (".cc", ".o", ".so"))
    if not library.exists():
        text.write_text(translate(source))
        gcc(*_CHECKED, f"-I{HERE}", "-c", text, "-o", code)
        gcc("-shared", "-nostdlib", code, "-o", library)
    return bytes(library)
