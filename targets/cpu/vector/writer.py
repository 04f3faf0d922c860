"""One kernel in the making: its parameters, and the code for the terms that were fused into it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, Shape, divides, gcd, is_open, typical
from bridge.targets.cpu.vector.chunks import Chunk, Lanes, Stored, Uniform
from bridge.targets.cpu.vector.code import VectorCode
from bridge.targets.cpu.vector.expressions import concat, interleave, part, splat
from bridge.targets.cpu.vector.formulas import lower_formula
from bridge.targets.cpu.vector.memory import CACHE_LINE, Pointer, byte_buffer
from bridge.targets.cpu.vector.processor import Processor
from bridge.targets.cpu.vector.tables import stored_form
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, index, least, most, round_up
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Apply, Load, Term, is_gathered, loads, walk
from bridge.targets.kernel.writer import Kernel, KernelWriter, Span, Tail

_WORTH_THREADS = 6000
"""Vector instructions below which starting the threads costs more than they save."""
_MOST_PREFETCHED = 512
"""Bytes of one run. The CPU follows a longer one by itself."""
_STACK_LIMIT = 1024
"""TVM puts smaller buffers on the stack, without a cache line's alignment."""


def is_woven(line: Layout) -> bool:
    return len(line.modes) == 2 and line.weave is not None


def is_spaced(line: Layout) -> bool:
    return len(line.modes) == 1 and line.innermost[1] in (2, 3, 4)


def reads_vectors(term: Term, shape: Shape) -> bool:
    """Whether spans along the last axis need no load of single elements."""
    splits = [load.layout.split(shape) for load in loads(term) if is_gathered(load)]
    return all(axes is not None and not is_open(shape[-1]) and is_woven(axes[-1]) for axes in splits)


class CpuWriter(KernelWriter[VectorCode, Pointer]):
    alignment = 1  # A caller's array is read where it lies.
    cache_line = CACHE_LINE

    def __init__(self, processor: Processor, group: Group) -> None:
        super().__init__(group, VectorCode(processor.isa))
        self.processor, self.isa = processor, processor.isa
        self._tables: dict[int, Pointer] = {}
        self._threaded = False

    def flat_view(self, node: Node, name: str) -> tuple[tirx.Var, Pointer]:
        buffer = byte_buffer(node.size * size_of(node.dtype), name)
        return buffer, Pointer(self.code, buffer)

    def constant(self, array: np.ndarray, size_varies: bool = False) -> Pointer:
        pool = self.pool_for(array, size_varies)
        if not pool.views:
            pool.views["uint8"] = byte_buffer(2**40, "pool")
        return Pointer(self.code, pool.views["uint8"], pool.offset_of(array))

    def finish(self, description: str) -> Kernel:
        return super().finish(f"{description}, {self.isa.name}")

    @contextmanager
    def threads(self, instructions: Index) -> Iterator[None]:
        """Code that each thread runs, around one `tasks` loop. `instructions` is about the whole kernel's count."""
        self._threaded = not isinstance(instructions, int) or instructions >= _WORTH_THREADS
        if not isinstance(instructions, int):
            is_worth = (index(instructions) >= _WORTH_THREADS).astype("int32")
            self.code.add(tirx.Evaluate(tirx.call_extern("int32", "bridge_want_threads", is_worth)))
        with self.code.on_each_thread() if self._threaded else nullcontext():
            yield

    @contextmanager
    def tasks(self, *extents: Index) -> Iterator[list[Index]]:
        count = math.prod(extents)
        with self.code.claimed(count) if self._threaded else self.code.loop(count, "task") as task:
            yield self.code.digits(task, *extents)

    def scratch(self, size: Index) -> Pointer:
        """Memory of the thread's own, with room to read or write a register past its end."""
        buffer = byte_buffer(most(round_up(size, CACHE_LINE) + 4 * CACHE_LINE, _STACK_LIMIT), "scratch")
        self.code.add(tirx.AllocBuffer(buffer))
        return Pointer(self.code, buffer)

    def lanes(self, span: Span) -> Lanes:
        return Lanes(self.code, self.isa, span.count, span.tail)

    def scalar(self, number: float, dtype: str) -> Pointer:
        return self.constant(np.array(number, dtype))

    def opaque_count(self, count: int) -> Expr:
        """A positive count that LLVM cannot see, so that it does not unroll the loop whole."""
        return tirx.Max(self.scalar(count, "int64").load("int64"), index(1))

    def address(self, load: Load, span: Span) -> Pointer:
        offset = self.offset(load, span)
        return self.start(load) + offset * size_of(load.dtype)

    def evaluate(self, term: Term, span: Span, result: Chunk | None = None) -> Chunk:
        chunks: dict[Term, Chunk] = {}
        for each in walk(term):
            if isinstance(each, Load):
                chunks[each] = chunk = self._load(each, span)
                if isinstance(each.source, np.ndarray) and each.dtype == "float32":
                    chunk.least, chunk.bound = each.magnitudes
            elif isinstance(each, Apply):
                operands, constants = (
                    [chunks[term] for term in terms] for terms in (each.operands, each.constants)
                )
                chunks[each] = lower_formula(each.formula, operands, constants, self._table)
            else:
                assert result is not None
                chunks[each] = result
        return chunks[term]

    def element(self, term: Term, shape: Shape, *position: Index) -> Expr:
        """One of them, as a scalar."""
        (vector,) = self.evaluate(term, Span(shape, position)).vectors()
        return self.code.let(part(vector, 0, 1))

    def staged(self, start: Pointer, dtype: str, span: Span) -> Chunk:
        """A span's worth of elements in scratch memory, which may be read to the end of a vector."""
        start, lanes = start.pinned(), self.isa.lanes
        return Stored(
            self.lanes(span),
            dtype,
            lambda first, count: (start + first * size_of(dtype)).load(dtype, max(count, lanes)),
        )

    def prefetch(self, term: Term, span: Span) -> None:
        """Start to fetch what the term reads at a span, from those of its tensors that do not stay in cache."""
        for load in loads(term):
            if isinstance(load.source, Node) and load.layout.innermost[1] == 1:
                self._prefetch(load.source, self.address(load, span), span.count)

    def prefetch_epilogue(self, span: Span) -> None:
        """Prefetch what `emit` will read and, where rows are whole cache lines, what it will write."""
        self.prefetch(self.group.result, span)
        size = size_of(self.group.root.dtype)
        if span.shape[-1] * size % CACHE_LINE == 0:
            self._prefetch(self.group.root, self.output + span.flat * size, span.count)

    def emit(self, span: Span, result: Chunk | None = None) -> None:
        """Take the main op's result for a span through the epilogue, and store it."""
        chunk = self.evaluate(self.group.result, span, result)
        chunk.store((self.output + span.flat * size_of(chunk.dtype)).pinned())

    def spans(self, shape: Shape, outer: Sequence[Index], width: int = 0) -> Iterator[Span]:
        """Loop along the last axis, `width` elements or else a chunk at a time."""
        width = width or self.isa.width
        if is_open(shape[-1]):
            yield from self.stretch(shape, outer, 0, shape[-1], width)
            return
        for start, count in self.code.pieces(shape[-1], width):
            yield Span(shape, (*outer, start), count, width)

    def span(self, shape: Shape, outer: Sequence[Index], number: Index, width: int) -> Iterator[Span]:
        """The piece of the last axis with this number, once for each form that it can have."""
        if is_open(shape[-1]):
            first = self.code.let(number * width)
            yield from self.stretch(shape, outer, first, least(shape[-1] - first, width), width)
            return
        for start, count in self.code.piece(number, shape[-1], width):
            yield Span(shape, (*outer, start), count, width)

    def stretch(
        self,
        shape: Shape,
        outer: Sequence[Index],
        first: Index,
        length: Index,
        width: int,
        *,
        ends_anywhere: bool = False,
    ) -> Iterator[Span]:
        """Whole pieces from `first`, then what is left at the axis's end: if open, a masked vector at a time."""
        code, lanes, length = self.code, self.isa.lanes, self.code.let(index(length))
        whole = code.let(divide(length, width))
        with code.loop(whole, "piece") as number:
            yield Span(shape, (*outer, code.let(first + number * width)), width, width)
        if not ends_anywhere and not is_open(shape[-1]):
            if count := shape[-1] % width:
                with code.when(whole * width < length):
                    yield Span(shape, (*outer, shape[-1] - count), count, width)
        elif ends_anywhere or not divides(width, shape[-1]):
            rest = code.let(length - whole * width)
            with code.loop(divide(rest + (lanes - 1), lanes), "tail") as number:
                tail = Tail(number, code.let(least(rest - number * lanes, lanes)))
                yield Span(
                    shape, (*outer, code.let(first + whole * width + number * lanes)), lanes, lanes, tail
                )

    def _prefetch(self, tensor: Node, start: Pointer, count: Extent) -> None:
        size, cache = size_of(tensor.dtype), self.processor.l2_size
        if is_open(tensor.size) or tensor.size * size > cache:
            with self.code.when(index(tensor.size * size) > cache) if is_open(tensor.size) else nullcontext():
                start = start.pinned()
                for offset in range(0, min(typical(count) * size, _MOST_PREFETCHED), CACHE_LINE):
                    (start + offset).prefetch()

    def _table(self, entries: np.ndarray) -> Pointer:
        if id(entries) not in self._tables:
            self._tables[id(entries)] = self.constant(stored_form(self.isa, entries))
        return self._tables[id(entries)]

    def _shuffled(self, load: Load, line: Layout, span: Span) -> Callable[[int, int], Expr] | None:
        """How to read a span by whole vectors and a shuffle, if its elements are woven or a few apart."""
        size, dtype = size_of(load.dtype), load.dtype
        if is_woven(line) and line.weave and span.count % line.weave[1] == span.multiple % line.weave[1] == 0:
            (_, runs, gap), start = line.weave, self.address(load, span).pinned()
            return lambda first, count: interleave(
                [
                    (start + (at // runs + at % runs * gap) * size).load(dtype, ceil_div(count, runs))
                    for at in range(first, first + min(runs, count))
                ]
            )
        if is_spaced(line) and span.count > 1:
            step, start = line.innermost[1], self.address(load, span).pinned()

            def read(first: int, count: int) -> Expr:
                length = (count - 1) * step + 1
                return part((start + first * step * size).load(dtype, length), 0, length, step)

            return read
        return None

    def _load(self, load: Load, span: Span) -> Chunk:
        lanes, dtype = self.lanes(span), load.dtype
        axes = load.layout.split(span.shape)
        if axes is not None and not span.tail and (shuffled := self._shuffled(load, axes[-1], span)):
            return Stored(lanes, dtype, shuffled)
        run, stride = (load.layout if axes is None else axes[-1]).innermost
        if axes is not None and len(axes[-1].modes) <= 1:
            run = span.count
        else:
            last = span.position[-1]
            multiple = last if isinstance(last, int) else span.multiple
            run = gcd(run, multiple, span.shape[-1] if axes is None else 0)
            run = gcd(run, span.count) if is_open(run) else run
        if stride == 0 and run >= span.count:
            return Uniform(lanes, dtype, self.address(load, span).load(dtype))
        run = run if stride in (0, 1) else 1
        starts: dict[int, Pointer] = {}

        def read(start: int, count: int) -> Expr:
            """Piece by piece, where the layout breaks the chunk up."""
            if span.tail and run >= span.count:
                return self.address(load, span).load(dtype, count, span.tail.live)
            if run >= span.count and isinstance(load.source, np.ndarray) and count <= self.isa.lanes:
                count = self.isa.lanes if size_of(dtype) == 4 else count  # Constants have room to spare.
            pieces, end = [], start + count
            while start < end:
                first = 0 if run >= span.count else start // run * run
                if first not in starts:
                    along = least(first, span.tail.live - run) if span.tail else first
                    position = (*span.position[:-1], span.position[-1] + along)
                    starts[first] = self.address(load, Span(span.shape, position, 1)).pinned()
                length = (end if run >= span.count else min(end, first + run)) - start
                if stride == 0:
                    pieces.append(splat(starts[first].load(dtype), length))
                else:
                    pieces.append((starts[first] + (start - first) * size_of(dtype)).load(dtype, length))
                start += length
            return concat(pieces)

        return Stored(lanes, dtype, read)
