"""The share of one core's peak that a large dense layer reaches: `python -m benchmarks.peak`.

The peak is measured too, as a loop of dot instructions on registers, in turns with the layer. `reading` does the
same for memory.
"""

import functools
import operator
import statistics
import time
from collections.abc import Callable

import numpy as np
import tvm
from tvm import relax, tirx

import bridge
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from bridge.targets.cpu.isa import isa_of
from bridge.targets.cpu.vector.isa import Dot, Isa
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer, byte_buffer
from bridge.targets.kernel.code import Code
from bridge.targets.kernel.writer import FINISHED
from bridge.targets.passes.generate_code import TIR_PIPELINE
from bridge.targets.spec import parse_target

ROWS, DEPTH, UNITS = 128, 768, 3072
_TURNS, _ACCUMULATORS = 400_000, 12
_PREFETCH_DISTANCE = 2048


def dot_loop(isa: Isa) -> tirx.PrimFunc:
    code, buffer, dot = (
        Code(),
        byte_buffer(isa.width * (_ACCUMULATORS + 2), "memory"),
        Dot(isa, isa.byte_element),
    )
    places = [Pointer(code, buffer, isa.width * i) for i in range(_ACCUMULATORS + 2)]
    left, right, *starts = (place.load("int32", isa.lanes) for place in places)
    accumulators = [code.register(start) for start in starts]
    with code.loop(_TURNS, "turn"):
        for accumulator in accumulators:
            accumulator.set(dot.accumulate(accumulator.value, left, right))
    for accumulator, place in zip(accumulators, places[2:], strict=True):
        place.store(accumulator.value)
    return tirx.PrimFunc([buffer], code.close()).with_attr({"global_symbol": "main", FINISHED: True})


def read_loop(isa: Isa, size: int, streams: int, prefetch: bool) -> tirx.PrimFunc:
    code, buffer = Code(), byte_buffer(size, "memory")
    start, length = Pointer(code, buffer), size // (streams * CACHE_LINE)
    totals = [code.register(start.load("int32", isa.lanes)) for _ in range(streams)]
    with code.loop(length, "line") as line:
        for stream, total in enumerate(totals):
            place = start + (stream * length + line) * CACHE_LINE
            if prefetch:
                (place + _PREFETCH_DISTANCE).prefetch()
            for offset in range(0, CACHE_LINE, isa.width):
                total.set(total.value | (place + offset).load("int32", isa.lanes))
    start.store(functools.reduce(operator.or_, (total.value for total in totals)))
    return tirx.PrimFunc([buffer], code.close()).with_attr({"global_symbol": "main", FINISHED: True})


def reading(size: int) -> list[Callable[[], object]]:
    """Calls that only read so many bytes, each in another way. The fastest gives the memory's bandwidth."""
    target, memory = parse_target("llvm"), np.ones(size, "uint8")
    if (isa := isa_of(target)) is None:
        raise SystemExit("This CPU has no vector kernels to measure.")
    loops = [read_loop(isa, size, streams, ahead) for streams in (1, 4, 7) for ahead in (False, True)]
    return [
        functools.partial(tvm.compile(loop, target, tir_pipeline=TIR_PIPELINE).jit()["main"], memory)
        for loop in loops
    ]


def dense_layer(rng: np.random.Generator) -> tvm.IRModule:
    data, builder = relax.Var("x", relax.TensorType((ROWS, DEPTH), "uint8")), relax.BlockBuilder()
    weight = qnn.constant(rng.integers(-128, 128, (UNITS, DEPTH), "int8"))
    scale, bias = rng.uniform(1e-5, 2e-5, UNITS).astype("float32"), rng.standard_normal(UNITS, "float32")
    with builder.function("main", [data]):
        with builder.dataflow():
            accumulator = qnn.Dense(128, np.array(0))(data, weight)
            output = builder.emit_output(
                qnn.Requantize(scale, bias, 1, Quantization.of(0.05, 128))(accumulator)
            )
        builder.emit_func_output(output)
    return builder.get()


def main() -> None:
    target, rng = parse_target("llvm"), np.random.default_rng(0)
    isa = isa_of(target)
    if isa is not None and isa.has_tiles:  # The peak here is that of vectors.
        target = parse_target("llvm -mcpu=native -mattr=-amx-tile,-amx-int8")
    if isa is None or not isa.has_byte_dot:
        raise SystemExit("This CPU has no dot on bytes to measure.")
    loop = tvm.compile(dot_loop(isa), target, tir_pipeline=TIR_PIPELINE).jit()["main"]
    memory = rng.integers(0, 256, isa.width * (_ACCUMULATORS + 2), "uint8")
    layer, data = bridge.compile(dense_layer(rng), target), rng.integers(0, 256, (ROWS, DEPTH), "uint8")
    layer.threads = 1
    contestants = {
        "peak": (lambda: loop(memory), _TURNS * _ACCUMULATORS * isa.width),
        f"dense {ROWS}x{DEPTH}x{UNITS}": (lambda: layer(data), ROWS * DEPTH * UNITS),
    }
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(1000):
        for name, (call, multiply_adds) in contestants.items():
            start = time.perf_counter()
            call()
            rates[name].append(2 * multiply_adds / (time.perf_counter() - start) / 1e9)
    for name, measured in rates.items():
        rate = statistics.median(measured)
        print(f"{name}: {rate:.0f} GOP/s, {rate / statistics.median(rates['peak']):.0%}")


if __name__ == "__main__":
    main()
