"""A grid of product shapes, each built with the tilings that might be its best."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

import bridge
from benchmarks.gpu.cases import expecting, make_inputs
from bridge import compiler, pipeline
from bridge.linker.toolchain import find_linkers
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from bridge.targets.cuda.product.costs import Card, cycles, default_tiling
from bridge.targets.cuda.product.tiling import ProductShape, Tiling, tilings
from bridge.targets.registry import backend_for
from bridge.targets.spec import parse_target

Product = tuple[relax.TensorType, Callable[[relax.Expr], relax.Expr]]
CUTLASS = Tiling(256, 128, 64, 64, 64, 3)
"""Its default for 8 bits on sm_80, transposed."""
_BEST = 8
_ZERO = np.array(0)


def _codes(*shape: int, most: int = 127) -> np.ndarray:
    """They repeat, so that the archive stays small."""
    return np.resize(np.random.RandomState(0).randint(-most, most + 1, 4093, "int8"), shape)


def _requantized(sums: relax.Expr, depth: int, axis: int) -> relax.Expr:
    scale = np.float32(0.01 / depth**0.5)
    return qnn.Requantize(np.array(scale), np.array(0, "float32"), axis, Quantization.of(1, 128))(sums)


def dense(rows: int, depth: int, columns: int) -> Product:
    weights = qnn.constant(_codes(columns, depth))
    return relax.TensorType((rows, depth), "uint8"), lambda x: _requantized(
        qnn.Dense(128, _ZERO)(x, weights), depth, 1
    )


def convolution(batch: int, size: int, channels: int) -> Product:
    conv = qnn.Conv2d(128, _ZERO, (1, 1), (1,) * 4, (1, 1), channels_last=True)
    weights, image = qnn.constant(_codes(channels, channels, 3, 3)), (batch, size, size, channels)
    return relax.TensorType(image, "uint8"), lambda x: _requantized(conv(x, weights), 9 * channels, 3)


def floats(rows: int, depth: int, columns: int) -> Product:
    weights = qnn.constant(_codes(depth, columns) / np.float32(128))
    return relax.TensorType((rows, depth), "float32"), lambda x: relax.op.matmul(x, weights)


def nibbles(rows: int, depth: int, columns: int) -> Product:
    kernel = Quantization.of((_codes(columns, depth // 32, most=7) + 9) / 256, 0, "int8", 1, -8, 7, 32)
    weights = qnn.constant(_codes(columns, depth, most=7))
    return relax.TensorType((rows, depth), "int8"), lambda x: qnn.BlockDense(kernel)(x, weights)


_LAYERS = [(64, 256), (256, 64), (384, 1536), (1536, 384), (2048, 2048)]
_GRID: list[tuple[Callable[[int, int, int], Product], int, int, int]] = [
    *((dense, rows, *layer) for rows in (128, 1024, 8192) for layer in _LAYERS),
    *((dense, 100352, *layer) for layer in _LAYERS[:2]),
    *((convolution, 32, 56 >> stage, 64 << stage) for stage in range(4)),
    (convolution, 1, 28, 128),
    *((floats, *shape) for shape in [(128, 1536, 384), (1024, 384, 1536), (8192, 256, 256)]),
    *((nibbles, rows, 4096, 4096) for rows in (1, 512)),
]
GRID = {f"{kind.__name__} {'x'.join(map(str, sizes))}": (kind, sizes) for kind, *sizes in _GRID}


def candidates(shape: ProductShape) -> list[Tiling]:
    """The default, the model's first few, its first of each size of tile, and CUTLASS's."""
    ranked = sorted(tilings(shape), key=lambda tiling: cycles(shape, tiling, Card.of(shape.arch)))
    firsts = {dataclasses.astuple(tiling)[:4]: tiling for tiling in reversed(ranked)}
    chosen = (each for rank, each in enumerate(ranked) if rank < _BEST or each in (*firsts.values(), CUTLASS))
    return list(dict.fromkeys([default_tiling(shape), *chosen]))


def copies(product: Product, count: int) -> tvm.IRModule:
    builder, x = relax.BlockBuilder(), relax.Var("x", product[0])
    with builder.function("main", [x]):
        with builder.dataflow():
            results = builder.emit_output(relax.Tuple([product[1](x) for _ in range(count)]))
        builder.emit_func_output(results)
    return builder.get()


def shape_of(product: Product, arch: str) -> ProductShape | None:
    """A thin product has none."""
    (step,) = pipeline.plan(copies(product, 1), backend_for(parse_target(f"cuda -arch={arch}"))).steps
    return getattr(getattr(step, "space", None), "shape", None)


def pack_product(name: str, product: Product, arch: str, path: Path) -> dict[str, Any]:
    backend, shape = backend_for(parse_target(f"cuda -arch={arch}")), shape_of(product, arch)
    chosen = candidates(shape) if shape else []
    mod, waiting = copies(product, len(chosen) or 1), iter(chosen)
    built = pipeline.build(pipeline.lower(mod, backend, lambda _: next(waiting)), backend)
    assert len(built.lowered.launches) == (len(chosen) or 1), built.lowered.launches
    compiler.package(mod, [built], find_linkers(backend.target)).write(path)
    on_x86 = bridge.compile(copies(product, 1))
    (output,) = on_x86.run_flat(make_inputs(name, on_x86.inputs))
    return {
        "output": expecting(output, 1e-5 * (on_x86.inputs[0].dtype == "float32")),
        "shape": shape and vars(shape),
        "tilings": list(map(vars, chosen)),
    }
