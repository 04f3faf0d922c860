"""Vector expressions that do not depend on the instruction set. LLVM picks the shuffles."""

import functools
from collections.abc import Iterable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.targets.kernel.code import Code, Expr

_type = functools.cache(tvm.ir.PrimType)
_make_call = tvm_ffi.get_global_func("ir.Call")
"""`tvm.ir.Call` takes several times as long, and kernels consist mostly of calls."""
_INTRINSIC = tvm.ir.Op.get("tirx.call_llvm_pure_intrin")


def kind_of(value: Expr) -> tuple[str, int]:
    """The dtype of the elements, and how many there are."""
    dtype, _, lanes = str(value.ty).partition("x")
    return dtype, int(lanes or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(scalar: Expr, lanes: int) -> Expr:
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def filled(number: float, dtype: str, lanes: int) -> Expr:
    return splat(tirx.const(number, dtype), lanes)


def like(value: Expr, number: float) -> Expr:
    return filled(number, *kind_of(value))


def cast(dtype: str, value: Expr) -> Expr:
    old, lanes = kind_of(value)
    return value if old == dtype else tirx.Cast(vector_type(dtype, lanes), value)


def bits_as(dtype: str, value: Expr) -> Expr:
    old, lanes = kind_of(value)
    if old == dtype:
        return value
    return tirx.reinterpret(_type(vector_type(dtype, lanes * size_of(old) // size_of(dtype))), value)


@functools.cache
def _intrinsic_id(name: str) -> Expr:
    return tirx.const(tvm.target.codegen.llvm_lookup_intrinsic_id(f"llvm.{name}"), "uint32")


def intrinsic(dtype: str, name: str, *operands: Expr) -> Expr:
    return _make_call(_type(dtype), _INTRINSIC, (_intrinsic_id(name), *operands), None, (), None)


def library_call(scalar: Expr) -> Expr:
    """An expression with TIR's math functions, with those as the calls that TVM would make of them."""
    function = tirx.PrimFunc([], tirx.Evaluate(scalar)).with_attr("target", tvm.target.Target("llvm"))
    return tirx.transform.LowerIntrin()(tvm.IRModule({"main": function}))["main"].body.value


def unary(name: str, x: Expr) -> Expr:
    return intrinsic(str(x.ty), name, x)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return intrinsic(str(a.ty), "fma", a, b, c)


def first_lanes(count: Expr, lanes: int) -> Expr:
    """A mask."""
    numbers = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    return tirx.LT(numbers, splat(cast("int32", count), lanes))


def nan_to_zero(x: Expr) -> Expr:
    return tirx.Select(tirx.isnan(x), like(x, 0), x)


def fenced(value: Expr) -> Expr:
    """The same value. LLVM will not regroup it with the sums around it, which would spill a tile's registers."""
    floats = bits_as("float32", value)
    return bits_as(kind_of(value)[0], intrinsic(str(floats.ty), "arithmetic.fence", floats))


def any_set(value: Expr) -> Expr:
    """Whether any bit of a whole register is set."""
    return tirx.NE(intrinsic("int32", "vector.reduce.or", bits_as("int32", value)), tirx.const(0, "int32"))


@functools.cache
def _picks(positions: tuple[int, ...]) -> tvm_ffi.Array:
    return tvm_ffi.Array([tirx.IntImm("int32", at) for at in positions])


def shuffle(vectors: Sequence[Expr], positions: Iterable[int]) -> Expr:
    """Elements of the vectors laid end to end."""
    return tirx.Shuffle(vectors, _picks(tuple(positions)))


def concat(vectors: Sequence[Expr]) -> Expr:
    return (
        vectors[0]
        if len(vectors) == 1
        else shuffle(vectors, range(sum(kind_of(vector)[1] for vector in vectors)))
    )


def part(value: Expr, start: int, count: int, step: int = 1) -> Expr:
    is_whole = (start, count) == (0, kind_of(value)[1]) and (step == 1 or count == 1)
    return value if is_whole else shuffle([value], range(start, start + count, step))


def widen(value: Expr, lanes: int) -> Expr:
    """The vector, followed by zeros."""
    dtype, count = kind_of(value)
    return value if count == lanes else concat([value, filled(0, dtype, lanes - count)])


def interleave(rows: Sequence[Expr]) -> Expr:
    """The first element of each row, then the second of each, and so on."""
    lanes = kind_of(rows[0])[1]
    if len(rows) == 1:
        return rows[0]
    return shuffle(rows, (row * lanes + lane for lane in range(lanes) for row in range(len(rows))))


_SQUARE_OF_8 = (
    (2, [(0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)]),
    (1, [(0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)]),
    (4, [(0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)]),
)


def deinterleave(code: Code, vectors: Sequence[Expr]) -> list[Expr]:
    """Undo `interleave` for a power of two of rows, given its result as that many vectors: a transpose."""
    lanes, vectors = kind_of(vectors[0])[1], list(vectors)
    if lanes == len(vectors) == 8:  # AVX2 needs two instructions for each of the shuffles below.
        for gap, picks in _SQUARE_OF_8:
            for i in (i for i in range(8) if not i & gap):
                pair = vectors[i], vectors[i + gap]
                vectors[i], vectors[i + gap] = (code.let(shuffle(pair, pick)) for pick in picks)
        return vectors
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [code.let(shuffle(pair, range(odd, 2 * lanes, 2))) for odd in (0, 1) for pair in pairs]
    return vectors


def sum_each(code: Code, vectors: Sequence[Expr]) -> Expr:
    """Lane i of the result is the sum of vector i's lanes."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            code.let(shuffle(pair, range(0, 2 * lanes, 2)) + shuffle(pair, range(1, 2 * lanes, 2)))
            for pair in pairs
        ]
    return vectors[0]


def sums_of(code: Code, vectors: Sequence[Expr]) -> Expr:
    """The sum of each of eight vectors, as one of eight lanes."""
    vectors = list(vectors)
    if kind_of(vectors[0])[1] == 4:
        return concat([sum_each(code, vectors[start : start + 4]) for start in (0, 4)])
    while (lanes := kind_of(vectors[0])[1] // 2) >= 8:
        vectors = [code.let(part(vector, 0, lanes) + part(vector, lanes, lanes)) for vector in vectors]
    within, across = (0, 2, 8, 10, 4, 6, 12, 14), (0, 1, 2, 3, 8, 9, 10, 11)
    for firsts, gap in ((within, 1), (within, 1), (across, 4)):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            code.let(shuffle(pair, firsts) + shuffle(pair, (at + gap for at in firsts))) for pair in pairs
        ]
    return vectors[0]
