"""A formula's steps on chunks."""

import functools
from collections.abc import Callable

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of, stored_as
from bridge.relay_ops.formula import FLOAT32_MAX, Formula, Step
from bridge.relay_ops.scalar import step_in_tir
from bridge.targets.cpu.vector.chunks import Chunk, CodeRange, Lanes, Rounded, Uniform, Vectors
from bridge.targets.cpu.vector.expressions import bits_as, cast, concat, fenced, fma, library_call, like, part
from bridge.targets.cpu.vector.functions import FUNCTIONS
from bridge.targets.cpu.vector.isa import Nan
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.tables import look_up
from bridge.targets.kernel.code import Expr

_ONCE_IF_UNIFORM = ("Add", "Sub", "Mul", "Div")


def lower_formula(
    formula: Formula, operands: list[Chunk], constants: list[Chunk], table_of: Callable[[np.ndarray], Pointer]
) -> Chunk:
    lanes = operands[0].lanes
    vectors = functools.cache(lambda chunk: chunk.vectors())

    def apply(step: Step, chunks: list[Chunk]) -> Chunk:
        bounds = [np.array(_bound(chunk)) for chunk in chunks]
        result = compute(step, chunks)
        if step.kind == "Div" and chunks[1].least:
            result.bound = chunks[0].bound / chunks[1].least
        elif step.dtype == "float32":
            result.bound = float(step.bound_from(bounds))
            result.least = result.bound if step.kind == "number" else 0.0
        return result

    def compute(step: Step, chunks: list[Chunk]) -> Chunk:
        match step.kind, chunks:
            case "bounded", [value, _]:
                return Vectors(lanes, step.dtype, vectors(value))
            case "nan_to_zero", [tested, value] if _is_number(tested):
                return Vectors(lanes, step.dtype, vectors(value))
            case "nan_to_zero", [tested, value]:
                guarded = Vectors(lanes, step.dtype, lanes.map(_zero_if_nan, vectors(tested), vectors(value)))
                guarded.with_nans = vectors(value)
                return guarded
            case "Min" | "Max", [a, b] if step.dtype == "float32":  # PyTorch and ONNX give NaN if either is.
                ordered = (b, a) if _is_number(b) and not _is_number(a) else (a, b)
                nan: Nan = "second" if _is_number(ordered[0]) else "either"
                extreme = functools.partial(lanes.isa.extreme, step.kind, nan=nan)
                return Vectors(lanes, step.dtype, lanes.map(extreme, *map(vectors, ordered)))
            case kind, [argument] if kind in FUNCTIONS and step.dtype == "float32":
                # As one wide vector, the parts' long chains of steps overlap.
                return Vectors(lanes, step.dtype, lanes.at_once(FUNCTIONS[kind], vectors(argument)))
            case "number", _:
                return Uniform(lanes, step.dtype, tirx.const(step.value, step.dtype))
            case "center", [codes, zero_point]:
                centered = codes.centered(zero_point, step.sources[1].value)
                if codes.centers_to_negative_zero and formula.shows_sign_of_zero:
                    centered = lanes.map(lambda x: x + like(x, 0), centered)
                return Vectors(lanes, "float32", centered)
            case "dequantize", [codes, zero_point, scale]:
                centered = codes.centered(zero_point, step.sources[1].value)
                times = (lambda x, by: fma(x, by, like(x, 0))) if codes.centers_to_negative_zero else tirx.Mul
                return Vectors(lanes, "float32", lanes.map(times, centered, vectors(scale)))
            case "round_to_code", [real, zero_point, low, high]:
                known = step.sources[1].value if step.sources[1].kind == "constant" else None
                bounds = CodeRange(zero_point, low, high, known, step.value)
                return Rounded(
                    lanes,
                    step.dtype,
                    real,
                    bounds,
                    real.bound < 2**30 or step.sources[0].is_below(2**30),
                )
            case "lookup", [codes]:
                return look_up(table_of(step.value), step.dtype, codes)
        scalars = [chunk.scalar for chunk in chunks if isinstance(chunk, Uniform)]
        if step.kind in _ONCE_IF_UNIFORM and len(scalars) == len(chunks):
            return Uniform(lanes, step.dtype, lanes.code.let(step_in_tir(step, scalars)))
        by_vector = functools.partial(_on_vectors, lanes, step)
        return Vectors(lanes, stored_as(step.dtype), lanes.map(by_vector, *map(vectors, chunks)))

    return formula.evaluate(operands, constants, apply)


def _bound(chunk: Chunk) -> float:
    return min(chunk.bound, 2.0 ** (8 * size_of(chunk.dtype))) if "int" in chunk.dtype else chunk.bound


def _is_number(chunk: Chunk) -> bool:
    return chunk.bound < FLOAT32_MAX


def _zero_if_nan(tested: Expr, value: Expr) -> Expr:
    return tirx.Select(tirx.isnan(tested), like(value, 0), value)


def _on_vectors(lanes: Lanes, step: Step, *values: Expr) -> Expr:
    match step.kind, values:
        case "Cast", [value]:
            return cast(step.dtype, value)
        case "reinterpret", [value]:
            return bits_as(stored_as(step.dtype), value)
        case "fma", [a, b, c]:
            return fma(a, b, c)
        case "fence", [value]:
            return fenced(value)
        case "Min" | "Max", [a, b] if step.dtype.startswith("float"):
            # LLVM's gives the second operand if either is NaN. PyTorch and ONNX give NaN.
            return tirx.Select(tirx.isnan(a), a, getattr(tirx, step.kind)(a, b))
    if step.kind[0].isupper() or step.kind == "isnan":
        return step_in_tir(step, list(values))
    by_lane = ([lanes.code.let(part(value, lane, 1)) for value in values] for lane in range(lanes.isa.lanes))
    return concat([library_call(step_in_tir(step, scalars)) for scalars in by_lane])
