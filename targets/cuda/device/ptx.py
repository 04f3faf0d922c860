"""The instructions that TIR has no name for. Each is a function of one statement in the generated source."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from bridge.targets.kernel.code import Expr

WARP = 32
_C_TYPES = {"float32": "float", "int32": "int", "void": "void"}
_CONSTRAINTS = {"float32": "f", "int32": "r"}
_BYTE_TYPES = {"uint8": "u", "int8": "s"}
_HALF_TYPES = {"bfloat16": "bf16", "float16": "f16"}
_VECTORS = {4: "int", 8: "int2", 16: "int4"}
_SHARED = '"r"((unsigned)__cvta_generic_to_shared(shared))'


def _call(name: str, parameters: str, body: str, *arguments: Expr, dtype: str = "void") -> Expr:
    name = "qnn_" + name.replace(".", "_")
    source = f"__device__ __forceinline__ {_C_TYPES[dtype]} {name}({parameters}) {{\n  {body}\n}}\n"
    return cuda_func_call(name, *arguments, source_code=source, return_type=dtype)


def scalar(opcode: str, *operands: Expr) -> Expr:
    """An instruction whose operands and result have one type."""
    dtype, names = str(operands[0].ty), "abc"[: len(operands)]
    kind, constraint = _C_TYPES[dtype], _CONSTRAINTS[dtype]
    places = ", ".join(f"%{number}" for number in range(len(names) + 1))
    inputs = ", ".join(f'"{constraint}"({name})' for name in names)
    body = f'{kind} d; asm("{opcode} {places};" : "={constraint}"(d) : {inputs}); return d;'
    return _call(opcode, ", ".join(f"{kind} {name}" for name in names), body, *operands, dtype=dtype)


def bits_as(dtype: str, value: Expr) -> Expr:
    if str(value.ty) == dtype:
        return value
    return tirx.call_pure_extern(dtype, "__int_as_float" if dtype == "float32" else "__float_as_int", value)


def widen(dtype: str, bits: Expr) -> Expr:
    """The 16-bit float in a word's low half, as a float32."""
    if dtype == "bfloat16":
        return bits_as("float32", bits << 16)
    body = 'float d; asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"((unsigned short)a)); return d;'
    return _call("widen", "int a", body, bits, dtype="float32")


def narrow_pair(dtype: str, low: Expr, high: Expr) -> Expr:
    """Two float32 as the nearest 16-bit floats, in one word."""
    opcode = f"cvt.rn.{_HALF_TYPES[dtype]}x2.f32"
    body = f'int d; asm("{opcode} %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low)); return d;'
    return _call(opcode, "float low, float high", body, low, high, dtype="int32")


def pick_bytes(low: Expr, high: Expr, selector: Expr) -> Expr:
    """Each hexadecimal digit of the selector picks one of the 8 bytes; adding 8 gives that byte's sign."""
    return scalar("prmt.b32", low, high, selector)


def dp4a(dtypes: tuple[str, str], left: Expr, right: Expr, accumulator: Expr) -> Expr:
    return scalar("dp4a" + "".join(f".{_BYTE_TYPES[dtype]}32" for dtype in dtypes), left, right, accumulator)


def unsigned(division: Expr) -> Expr:
    """The quotient or remainder of a position. The compiler cannot tell that it needs no care for a sign."""
    if str(division.ty) != "int32":
        return division
    name, sign = ("quotient", "/") if isinstance(division, tirx.Div) else ("remainder", "%")
    return _call(name, "unsigned a, unsigned b", f"return a {sign} b;", division.a, division.b, dtype="int32")


def shuffle_xor(value: Expr, distance: int) -> Expr:
    """The value of the lane whose number differs by this bit. The whole warp must take part."""
    return tirx.call_extern(
        str(value.ty), "__shfl_xor_sync", tirx.const(2**32 - 1, "uint32"), value, distance
    )


def barrier() -> Expr:
    return tirx.call_extern("void", "__syncthreads")


def all_threads(condition: Expr) -> Expr:
    """A barrier that tells whether the condition holds in every thread of the block."""
    return tirx.call_extern("int32", "__syncthreads_and", condition.astype("int32")) != 0


def copy(size: int, to: Expr, source: Expr) -> Expr:
    """One access of 4, 8 or 16 bytes. Both addresses must be multiples of the size."""
    body = f"*({_VECTORS[size]}*)to = *(const {_VECTORS[size]}*)from;"
    return _call(f"copy{size}", "void* to, const void* from", body, to, source)


def copy_async(size: int, shared: Expr, source: Expr) -> Expr:
    """Copy from global to shared memory without registers. Only a copy of 16 bytes may bypass L1 too."""
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    body = f'asm volatile("{opcode} [%0], [%1], {size};" :: {_SHARED}, "l"(__cvta_generic_to_global(from)) : "memory");'
    return _call(f"copy_async{size}", "void* shared, const void* from", body, shared, source)


def commit_copies() -> Expr:
    return _call("commit", "", 'asm volatile("cp.async.commit_group;" ::: "memory");')


def await_copies(pending: int) -> Expr:
    """Wait until all but this many of the thread's latest groups of copies have landed."""
    return _call(f"await{pending}", "", f'asm volatile("cp.async.wait_group {pending};" ::: "memory");')


def load_matrices(words: Expr, shared: Expr) -> Expr:
    """Four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8, and gets word l of each."""
    outputs = ", ".join(f'"=r"(words[{number}])' for number in range(4))
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
    body = f'asm volatile("{text}" : {outputs} : {_SHARED} : "memory");'
    return _call("ldmatrix", "int* words, const void* shared", body, words, shared)


def mma(dtypes: tuple[str, str], accumulators: Expr, left: Expr, right: Expr) -> Expr:
    """16x8 accumulators += 16x32 bytes times 32x8 bytes, spread over a warp. Integers wrap, and never saturate."""
    if half := _HALF_TYPES.get(dtypes[0]):
        kind, opcode = "float32", f"m16n8k16.row.col.f32.{half}.{half}.f32"
    else:
        kind, opcode = "int32", "m16n8k32.row.col.s32.{}8.{}8.s32".format(*map(_BYTE_TYPES.get, dtypes))
    text = (
        f"mma.sync.aligned.{opcode} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
    )
    outputs = ", ".join(f'"+{_CONSTRAINTS[kind]}"(c[{number}])' for number in range(4))
    inputs = ", ".join(
        f'"r"({name}[{number}])' for name, count in (("a", 4), ("b", 2)) for number in range(count)
    )
    body = f'asm volatile("{text}" : {outputs} : {inputs});'
    return _call(
        f"mma.{opcode}", f"{_C_TYPES[kind]}* c, const int* a, const int* b", body, accumulators, left, right
    )
