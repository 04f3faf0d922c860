"""The product kernels' main loops for each core, by llvm-mca's model of it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import relax

from benchmarks.arm.emulator import Core
from benchmarks.arm.loops import Loop, inner_loops, peak
from benchmarks.gpu import products
from bridge import pipeline
from bridge.relay_ops import qnn
from bridge.targets.passes.generate_code import generated_source
from bridge.targets.registry import backend_for
from bridge.targets.spec import cpu_features, parse_target


def _matmul(rows: int, depth: int) -> products.Product:
    square = qnn.BatchMatmul(128, 128)
    return relax.TensorType((4, rows, depth), "uint8"), lambda x: square(
        x, relax.op.permute_dims(x, (0, 2, 1))
    )


def _first_layer() -> products.Product:
    conv = qnn.Conv2d(114, np.array(0), (2, 2), (3,) * 4, (1, 1), channels_last=True)
    weights = qnn.constant(np.ones((64, 3, 7, 7), "int8"))
    return relax.TensorType((1, 224, 224, 3), "uint8"), lambda x: conv(x, weights)


PRODUCTS: dict[str, Callable[[], products.Product]] = {
    "dense 128x384x1536": lambda: products.dense(128, 384, 1536),
    "dense 900x256x256": lambda: products.dense(900, 256, 256),
    "dense 3x384x1536": lambda: products.dense(3, 384, 1536),
    "matmul 4x128x256x128": lambda: _matmul(128, 256),
    "convolution 3x3 on 56x56x64": lambda: products.convolution(1, 56, 64),
    "convolution 3x3 on 7x7x512": lambda: products.convolution(1, 7, 512),
    "convolution 7x7 on 224x224x3": _first_layer,
    "floats 128x384x384": lambda: products.floats(128, 384, 384),
    "floats 3x384x1536": lambda: products.floats(3, 384, 1536),
    "4 bits 128x576x1536": lambda: products.nibbles(128, 576, 1536),
    "4 bits 1x576x1536": lambda: products.nibbles(1, 576, 1536),
}


class Judged(NamedTuple):
    loop: Loop
    rate: float
    """Multiply-adds in a cycle."""
    share: float
    """Of the core's peak: that of `sdot` for integers, or of `smull` where it has none, and of `fmla` for floats."""


def judge(loop: Loop, core: Core) -> Judged:
    in_floats, instruction = not loop.multiply_adds(), "smull v{}.8h, v30.8b, v31.8b"
    if in_floats:
        instruction = "fmla v{}.4s, v30.4s, v31.4s"
    elif "dotprod" in cpu_features(parse_target(core.target)):
        instruction = "sdot v{}.4s, v30.16b, v31.16b"
    rate = loop.multiply_adds(in_floats) / loop.cycles(core.name)
    return Judged(loop, rate, rate / peak(core.name, instruction))


def main_loop(assembly: str) -> Loop:
    """The one with the most integer multiplies, or else with the most in floats."""
    return max(
        inner_loops(assembly), key=lambda loop: (loop.multiply_adds(), loop.multiply_adds(in_floats=True))
    )


@functools.cache
def assembly_of(name: str, core: Core) -> str:
    backend = backend_for(parse_target(core.target))
    built = pipeline.build(pipeline.lower(products.copies(PRODUCTS[name](), 1), backend), backend)
    return generated_source(built.code, "s")
