"""Find the inner loops in Arm assembly, and have llvm-mca say how many cycles a core would take for them."""

import functools
import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

MCA = "llvm-mca-22"
_TURNS = 200
_MULTIPLY_ADDS = {
    r"(s|u|us|su)dot\s+v\d+\.4s": 16,
    r"(s|u|us)mmla\s": 32,
    r"sm(ull|lal)2?\s+v\d+\.8h": 8,
    r"sm(ull|lal)2?\s+v\d+\.4s": 4,
    r"fmla\s+v\d+\.4s": 4,
}
_SPILL = re.compile(r"(ld|st).*\[sp\b")


@dataclass(frozen=True)
class Loop:
    lines: tuple[str, ...]

    def multiply_adds(self, in_floats: bool = False) -> int:
        """Of one turn."""
        return sum(
            count
            for line in self.lines
            for pattern, count in _MULTIPLY_ADDS.items()
            if re.match(pattern, line) and line.startswith("f") == in_floats
        )

    @property
    def spills(self) -> int:
        """Instructions that move a register to the stack or from it."""
        return sum(bool(_SPILL.match(line)) for line in self.lines)

    def cycles(self, core: str) -> float:
        """Of one turn, with all data in the first cache and the branch predicted."""
        return _cycles((*self.lines[:-1], "b.ne ."), core)


def inner_loops(assembly: str) -> Iterator[Loop]:
    """Each run of instructions from a label to a branch back to it, with no other branch between."""
    lines, starts = list[str](), dict[str, int]()
    for line in map(str.strip, assembly.splitlines()):
        if label := re.match(r"([\w.]+):", line):
            starts[label[1]] = len(lines)
        elif re.match(r"[a-z]", line, re.IGNORECASE):
            lines.append(line)
            if re.match(r"(b(\.\w+)?|[ct]bn?z|ret)\b", line, re.IGNORECASE):
                if (label_name := line.partition("//")[0].split()[-1].removesuffix("b")) in starts:
                    yield Loop(tuple(lines[starts[label_name] :]))
                starts.clear()


def peak(core: str, instruction: str) -> float:
    """The multiply-adds in a cycle, if a core did nothing but this, on 24 accumulators that `{}` stands for."""
    loop = Loop((*(instruction.format(number) for number in range(24)), "b ."))
    return max(loop.multiply_adds(), loop.multiply_adds(in_floats=True)) / _cycles(loop.lines[:-1], core)


@functools.cache
def _cycles(lines: tuple[str, ...], core: str) -> float:
    command = [
        MCA,
        "-mtriple=aarch64",
        f"-mcpu={core}",
        f"-iterations={_TURNS}",
        "-json",
        "-instruction-info=0",
    ]
    found = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True)
    return float(json.loads(found.stdout)["CodeRegions"][0]["SummaryView"]["TotalCycles"]) / _TURNS
