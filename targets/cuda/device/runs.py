"""Runs of neighbouring elements, moved between memory and a thread's registers in the widest accesses."""

from collections.abc import Callable

from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import held_as
from bridge.targets.cuda.device.grid import Grid, Pointer, int32
from bridge.targets.kernel.code import Expr, Index, divide, modulo

Run = Callable[[Index], Expr]
"""Writes the code for one element of a run, given its number, and returns its value."""


def _is_packed(dtype: str, count: int) -> bool:
    return dtype != "bool" and size_of(dtype) <= 4 and count * size_of(dtype) % 4 == 0


def load(source: Pointer, dtype: str, count: int, multiple: int) -> Run:
    """`multiple` is a number of elements that divides both the count and the source's offset."""
    code, size = source.code, size_of(dtype)
    if multiple == 1 or not _is_packed(dtype, multiple):
        return gather(code, lambda i: source[i].astype(dtype), dtype, count)
    words = code.array(count * size // 4, "int32", "words")
    words.copy_from(source, count * size, multiple * size)
    return lambda i: unpack(words, dtype, i)


def gather(code: Grid, run: Run, dtype: str, count: int) -> Run:
    """The same run, computed here and once."""
    values = code.array(count, held_as(dtype), "values")
    with code.unrolled(count) as i:
        values[i] = run(i)
    return values.__getitem__


def unpack(words: Pointer, dtype: str, i: Index) -> Expr:
    size = size_of(dtype)
    word, first = words[divide(i, 4 // size)], modulo(i, 4 // size) * size
    if size == 4:
        return ptx.bits_as(dtype, word)
    value = first if size == 1 else first * 0x11 + 0x10
    extension = 4 if dtype.startswith("u") else first + size - 1 + 8
    return ptx.pick_bytes(word, int32(0), int32(value + extension * (0x1110 if size == 1 else 0x1100)))


def pack(words: Pointer, run: Run, dtype: str, count: int) -> None:
    code, in_word = words.code, 4 // size_of(dtype)
    with code.unrolled(count // in_word, "word") as word:
        values = code.array(in_word, "int32", "parts")
        with code.unrolled(in_word) as i:
            values[i] = ptx.bits_as("int32", run(word * in_word + i))
        parts = [values[i] for i in range(in_word)]
        for selector in {1: [], 2: [0x5410], 4: [0x0040, 0x5410]}[in_word]:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [ptx.pick_bytes(low, high, int32(selector)) for low, high in pairs]
        words[word] = parts[0]


def store(to: Pointer, run: Run, dtype: str, count: int, inside: Expr | bool = True) -> None:
    """The count must divide the offset."""
    code = to.code
    if count > 1 and _is_packed(dtype, count):
        words = code.array(count * size_of(dtype) // 4, "int32", "words")
        pack(words, run, dtype, count)
        with code.when(inside):
            to.copy_from(words, count * size_of(dtype))
    else:
        with code.when(inside), code.unrolled(count) as i:
            to[i] = tirx.Cast(to.dtype, run(i))
