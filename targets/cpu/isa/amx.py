"""Intel's matrix registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from bridge.targets.cpu.vector.isa import Tiles
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Code, Expr, index

_ROW_SIZE = 64


class Amx(Tiles):
    def __init__(self, code: Code) -> None:
        self.code = code

    def configuration(self, rows: Sequence[int]) -> np.ndarray:
        """A palette, then each tile's bytes in a row as uint16, then its rows."""
        fields = np.zeros(64, "uint8")
        fields[0], fields[16:32:2], fields[48:56] = 1, _ROW_SIZE, rows
        return fields

    @contextmanager
    def configured(self, configuration: Pointer) -> Iterator[None]:
        self._call("ldtilecfg", configuration.address)
        yield
        self._call("tilerelease")  # Or the system would save 8 KiB on every switch of threads.

    def load(self, tile: int, source: Pointer, pitch: int) -> None:
        self._call("tileloadd64", tile, source.address, index(pitch))

    def store(self, tile: int, target: Pointer, pitch: int) -> None:
        self._call("tilestored64", tile, target.address, index(pitch))

    def multiply(self, accumulators: int, activations: int, weights: int) -> None:
        self._call("tdpbusd", accumulators, activations, weights)

    def _call(self, name: str, *operands: Expr) -> None:
        arguments = (tirx.const(each, "int8") if isinstance(each, int) else each for each in operands)
        self.code.add(tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments)))
