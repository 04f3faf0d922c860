"""One kernel in the making: its parameters, and the code for the terms that were fused into it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.targets.backend import FINISHED, Kernel
from bridge.targets.cpu.isa.x86 import Isa
from bridge.targets.cpu.isa.x86_tables import Table
from bridge.targets.cpu.vector import formulas as pointwise
from bridge.targets.cpu.vector.chunks import Chunk, Lanes, Stored, Uniform
from bridge.targets.cpu.vector.expressions import concat, size_of, splat
from bridge.targets.cpu.vector.memory import CACHE_LINE, Constants, Pointer, byte_buffer
from bridge.targets.kernel.code import Code, Expr, Index, index, round_up, row_major
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Apply, Load, Term, loads, walk
from bridge.targets.passes.fuse import Group

_WORTH_THREADS = 6000
"""Vector instructions below which starting the threads costs more than they save."""
_STAYS_IN_CACHE = 2**20
_MOST_PREFETCHED = 512
"""Bytes of one run. The CPU follows a longer one by itself."""
_STACK_LIMIT = 1024
"""TVM puts smaller buffers on the stack, without a cache line's alignment."""


@dataclass(frozen=True)
class Place:
    """`count` neighbours on the last axis of a tensor taken to have `shape`."""

    shape: tuple[int, ...]
    position: tuple[Index, ...]
    count: int
    multiple: int = 1
    """What the last index is known to be a multiple of."""

    @property
    def flat(self) -> Index:
        return row_major(self.shape, self.position)


def _prefetch(tensor: Node, start: Pointer, count: int) -> None:
    size = size_of(tensor.dtype)
    if tensor.size * size > _STAYS_IN_CACHE:
        start = start.pinned()
        for offset in range(0, min(count * size, _MOST_PREFETCHED), CACHE_LINE):
            (start + offset).prefetch()


class Writer:
    def __init__(self, isa: Isa, cores: int, group: Group) -> None:
        self.isa, self.cores, self.group = isa, cores, group
        self.code = Code()
        self.constants = Constants(self.code)
        self._tables: dict[Node, Table] = {}
        self._parameters: list[tirx.Var] = []
        self._inputs = {node: self._tensor(node, "input") for node in group.inputs}
        self.output = self._tensor(group.root, "output")
        self._threaded = False

    def _tensor(self, node: Node, name: str) -> Pointer:
        shape = [index(extent) for extent in node.shape]
        self._parameters.append(tirx.decl_buffer(shape, node.dtype, name, data_alignment=1, layout=None))
        as_bytes = byte_buffer(node.size * size_of(node.dtype), f"{name}_bytes")
        self.code.add(tirx.DeclBuffer(as_bytes, data=self._parameters[-1].data))
        return Pointer(self.code, as_bytes)

    def finish(self, description: str) -> Kernel:
        array = self.constants.to_array()
        constants = byte_buffer(array.size, "packed")
        body = tirx.SeqStmt([tirx.DeclBuffer(self.constants.buffer, data=constants.data), self.code.close()])
        function = tirx.PrimFunc([*self._parameters[:-1], constants, self._parameters[-1]], body)
        function = function.with_attr({"tirx.noalias": True, FINISHED: True})
        return Kernel(function, [array], f"{description}, {self.isa.name}")

    @contextmanager
    def threads(self, instructions: int) -> Iterator[None]:
        """Code that each thread runs, around one `tasks` loop. `instructions` is about the whole kernel's count."""
        self._threaded = instructions >= _WORTH_THREADS
        with self.code.on_each_thread() if self._threaded else nullcontext():
            yield

    @contextmanager
    def tasks(self, *extents: int) -> Iterator[list[Index]]:
        with self.code.loop(math.prod(extents), "task", parallel=self._threaded) as task:
            yield self.code.digits(task, *extents)

    def scratch(self, size: int) -> Pointer:
        """Memory of the thread's own, with room to read or write a register past its end."""
        buffer = byte_buffer(max(round_up(size, CACHE_LINE) + 4 * CACHE_LINE, _STACK_LIMIT), "scratch")
        self.code.add(tirx.AllocBuffer(buffer))
        return Pointer(self.code, buffer)

    def lanes(self, count: int) -> Lanes:
        return Lanes(self.code, self.isa, count)

    def scalar(self, number: float, dtype: str) -> Pointer:
        return self.constants.add(np.array(number, dtype))

    def hidden(self, count: int) -> Expr:
        """A positive count that LLVM cannot see, so that it does not unroll the loop whole."""
        return tirx.Max(self.scalar(count, "int64").load("int64"), index(1))

    def address(self, load: Load, place: Place) -> Pointer:
        axes = load.layout.split(place.shape)
        if axes is None:
            offset = load.layout.offset(self.code.let(place.flat))
        else:
            offset = sum(map(Layout.offset, axes, place.position), load.layout.start)
        source = load.source
        start = self._inputs[source] if isinstance(source, Node) else self.constants.add(source)
        return start + offset * size_of(load.dtype)

    def evaluate(self, term: Term, place: Place, result: Chunk | None = None) -> Chunk:
        chunks: dict[Term, Chunk] = {}
        for each in walk(term):
            if isinstance(each, Load):
                chunks[each] = self._load(each, place)
            elif isinstance(each, Apply):
                chunks[each] = self._apply(each.node, [chunks[operand] for operand in each.operands])
            else:
                assert result is not None
                chunks[each] = result
        return chunks[term]

    def prefetch(self, term: Term, place: Place) -> None:
        """Start to fetch what the term reads at a place, from those of its tensors that do not stay in cache."""
        for load in loads(term):
            if isinstance(load.source, Node) and load.layout.innermost[1] == 1:
                _prefetch(load.source, self.address(load, place), place.count)

    def prefetch_output_stage(self, place: Place) -> None:
        """The same for what `emit` will read and, where rows are whole cache lines, write."""
        self.prefetch(self.group.result, place)
        size = size_of(self.group.root.dtype)
        if place.shape[-1] * size % CACHE_LINE == 0:
            _prefetch(self.group.root, self.output + place.flat * size, place.count)

    def emit(self, place: Place, result: Chunk | None = None) -> None:
        """Take the main op's result for a place through the output stage, and store it."""
        chunk = self.evaluate(self.group.result, place, result)
        chunk.store((self.output + place.flat * size_of(chunk.dtype)).pinned())

    def places(self, shape: tuple[int, ...], outer: Sequence[Index]) -> Iterator[Place]:
        """Loop along the last axis, a chunk at a time."""
        for start, count in self.code.pieces(shape[-1], self.isa.width):
            yield Place(shape, (*outer, start), count, self.isa.width)

    def _apply(self, node: Node, operands: list[Chunk]) -> Chunk:
        if not isinstance(node.qnn, qnn.Lookup):
            return pointwise.apply(node, operands[0].lanes, operands)
        if node not in self._tables:
            self._tables[node] = Table(self.constants, node.qnn.table)
        return self._tables[node].apply(*operands)

    def _load(self, load: Load, place: Place) -> Chunk:
        lanes, dtype = self.lanes(place.count), load.dtype
        axes = load.layout.split(place.shape)
        run, stride = (load.layout if axes is None else axes[-1]).innermost
        if axes is not None and len(axes[-1].modes) <= 1:
            run = place.count
        else:
            last = place.position[-1]
            multiple = last if isinstance(last, int) else place.multiple
            run = math.gcd(run, multiple, place.shape[-1] if axes is None else 0)
        if stride == 0 and run >= place.count:
            return Uniform(lanes, dtype, self.address(load, place).load(dtype))
        run = run if stride in (0, 1) else 1
        starts: dict[int, Pointer] = {}

        def read(start: int, count: int) -> Expr:
            """Piece by piece, where the layout breaks the chunk up."""
            if run >= place.count and isinstance(load.source, np.ndarray) and count <= self.isa.lanes:
                count = self.isa.lanes if size_of(dtype) == 4 else count  # Constants have room to spare.
            pieces, end = [], start + count
            while start < end:
                first = 0 if run >= place.count else start // run * run
                if first not in starts:
                    position = (*place.position[:-1], place.position[-1] + first)
                    starts[first] = self.address(load, Place(place.shape, position, 1)).pinned()
                length = (end if run >= place.count else min(end, first + run)) - start
                if stride == 0:
                    pieces.append(splat(starts[first].load(dtype), length))
                else:
                    pieces.append((starts[first] + (start - first) * size_of(dtype)).load(dtype, length))
                start += length
            return concat(pieces)

        return Stored(lanes, dtype, read)
