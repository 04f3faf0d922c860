"""The default tiling: the quickest by a model of the card. `python -m benchmarks.gpu.refit` fits its numbers."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path

from bridge.targets.cuda.device.grid import VECTOR
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, ProductShape, Tiling, tilings
from bridge.targets.kernel.code import ceil_div, round_up

CARDS = Path(__file__).with_name("cards.json")
_REGISTERS, _MOST_REGISTERS = 2**16, 256
"""Those of a multiprocessor, and of a thread."""
_RESERVED_SHARED = 1024
"""Bytes that the driver adds to each block's."""


@dataclass(frozen=True)
class Card:
    """The best known card of an architecture."""

    name: str
    is_measured: bool
    """If not, the costs are from the published rates."""
    multiprocessors: int
    shared_memory: int
    """The bytes of one multiprocessor, and its threads."""
    threads: int
    costs: tuple[tuple[str, float], ...]
    """In a multiprocessor's cycles. `cycles` says what each is for."""

    @staticmethod
    @functools.cache
    def of(arch: int) -> Card:
        known = json.loads(CARDS.read_text())
        fields = known[str(max(number for number in map(int, known) if number <= arch))]
        return Card(**fields | {"costs": tuple(fields["costs"].items())})


def _wanted_registers(shape: ProductShape, tiling: Tiling) -> int:
    pieces = (tiling.rows + tiling.columns) * tiling.depth // (VECTOR * tiling.threads)
    # A piece needs its address. Without cp.async, as for weights in blocks, it also waits in registers.
    for_piece = 9 if shape.arch < TENSOR_CORE_ARCH else 6 if shape.is_scaled else 3
    fragments = (tiling.warp_rows + tiling.warp_columns) // 2
    others = (16 if shape.dot == "mma" else 40) - 20 * (not tiling.resident)
    others += shape.read_bytes * tiling.rows * tiling.depth // (4 * tiling.threads)
    return tiling.accumulators * (1 + shape.is_scaled) + fragments + pieces * for_piece + others


def registers(shape: ProductShape, tiling: Tiling) -> int:
    """About what the assembler gives a thread. A test holds this to the machine code."""
    allowed = _REGISTERS // (tiling.threads * max(tiling.resident, 1)) // 8 * 8
    return min(round_up(_wanted_registers(shape, tiling), 8), allowed, _MOST_REGISTERS)


def resident_blocks(shape: ProductShape, tiling: Tiling, card: Card) -> int:
    """How many blocks a multiprocessor holds at once."""
    by_shared = card.shared_memory // (tiling.shared_memory(shape.depth) + _RESERVED_SHARED)
    by_registers = _REGISTERS // (registers(shape, tiling) * tiling.threads)
    return max(min(by_shared, by_registers, card.threads // tiling.threads), 1)


def cycles(shape: ProductShape, tiling: Tiling, card: Card) -> float:
    """Those of the busiest multiprocessor. Its units work side by side, so the busiest of them counts the most."""
    cost, blocks = dict(card.costs), ceil_div(tiling.blocks(shape), card.multiprocessors)
    waves, steps = ceil_div(blocks, resident_blocks(shape, tiling, card)), ceil_div(shape.depth, tiling.depth)
    depth, area = blocks * steps * tiling.depth, tiling.rows * tiling.columns
    main_loop = math.hypot(
        cost[shape.dot] * depth * area,
        cost["shared_byte"] * depth * (area / tiling.warp_columns + area / tiling.warp_rows),
        cost["global_byte"] * depth * (tiling.rows + tiling.columns),
        cost["latency"] * waves * steps / (tiling.stages - 1),
    )
    alone = cost["start"] + cost["barrier"] * steps + cost["accumulator"] * tiling.accumulators
    return main_loop + cost["result"] * blocks * area + waves * alone


@functools.cache
def default_tiling(shape: ProductShape) -> Tiling:
    """The quickest of those that would not spill."""

    def order(tiling: Tiling) -> tuple[int, float]:
        return max(_wanted_registers(shape, tiling), _MOST_REGISTERS), cycles(
            shape, tiling, Card.of(shape.arch)
        )

    return min(tilings(shape), key=order)
