"""Statements for one instruction set."""

from bridge.targets.cpu.vector.isa import Isa
from bridge.targets.kernel.code import Code


class VectorCode(Code):
    def __init__(self, isa: Isa) -> None:
        super().__init__()
        self.isa = isa
