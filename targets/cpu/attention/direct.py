"""Attention for a few queries, as in a decoder's step. It reads each key and value once, where it lies.

for each query:
    split among the threads by keys: scores = each head's query . each key
    split by heads: the softmax
    split by keys: partial sums of the values, by those weights
    split by heads: their total, and the epilogue

It waits for memory, so the keys are read as several streams, each from its start to its end with nothing left out.
Heads that share their keys are a group, and take each key together.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from bridge.relay_ops.sizes import Extent, Shape, gcd, is_open, typical
from bridge.targets.cpu.attention.kernel import Attention
from bridge.targets.cpu.attention.keys import KeyRange, attended
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import filled, first_lanes, fma, like, part, sums_of
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, index, least, most, round_up, share
from bridge.targets.kernel.terms import Term, is_gathered, loads, permuted
from bridge.targets.kernel.writer import Span

_STREAMS, _AHEAD = 8, 2
"""Each is prefetched so many keys ahead."""
_MOST_HEADS = 8
_FEWEST_KEYS, _MOST_PARTS = 64, 16
"""For one task. The parts do not depend on the threads, and so neither do the results."""


class _Task(NamedTuple):
    part: Index
    outer: Index
    """Its first group, of `inner`."""
    inner: Extent
    first: Index
    end: Index
    """Its steps along each stream, which has `steps` keys."""
    steps: Index


class DirectAttention(Attention):
    """The rows of its block are all the heads, for one query."""

    def __init__(self, writer: CpuWriter) -> None:
        super().__init__(writer, may_round=False)
        batches, depth, keys = self.scoring.panels.shape
        self.key_shape, self.value_shape = (batches, keys, depth), self.mixing.panels.shape
        self.keys = permuted(self.scoring.right.term, (batches, depth, keys), (0, 2, 1))

    @property
    def applies(self) -> bool:
        if self.keys is None or is_open(self.key_shape[2], self.value_shape[2]):
            return False
        are_floats = self.scoring.dot.element == self.mixing.dot.element == "float32"
        return are_floats and not is_gathered(self.keys) and not is_gathered(self.mixing.right.term)

    def write(self) -> None:
        writer, code, (batches, queries, keys) = self.writer, self.code, self.shape
        assert self.keys is not None
        read = [(self.keys, self.key_shape), (self.mixing.right.term, self.value_shape)]
        masks = [] if self.mask is None else [(self.mask, self.shape)]
        shared = gcd(*itertools.starmap(_sharers, read + masks))
        self.heads = max(n for n in range(1, _MOST_HEADS + 1) if gcd(shared, n) == n)
        self.groups = batches // self.heads
        most_parts = code.let(least(divide(keys + (_FEWEST_KEYS - 1), _FEWEST_KEYS), _MOST_PARTS))
        self.scoring.results = writer.scratch(batches * self.scoring.pitch)
        self.mixing.results = writer.scratch(most_parts * batches * self.mixing.pitch)
        self.query_pitch = 4 * round_up(self.key_shape[2], self.isa.lanes)
        self.queries = writer.scratch(batches * self.query_pitch)
        self.allocate_scalars(batches)
        with code.loop(queries, "query") as query:
            self.attending = attending = self._attended(query)
            self.count = code.let(index(attending.end - attending.start))
            self.parts = code.let(least(divide(self.count + (_FEWEST_KEYS - 1), _FEWEST_KEYS), most_parts))
            with code.loop(batches, "head") as head:
                for span in writer.spans(self.scoring.rows.shape, (head, query), self.isa.lanes):
                    (vector,) = self._floats(self.scoring.left.term, span)
                    (self.queries + (head * self.query_pitch + 4 * span.position[-1])).store(vector)
            self._multiply_keys(self.keys)
            with writer.threads(batches * self.count * 4), writer.tasks(batches) as (head,):
                self.batch, self.first = head, code.let(query - head)
                for write_pass in (self.score, self.exponentiate, self._keep_weights):
                    write_pass(head, attending)
            self._sum_values(self.mixing.right.term)
            self._finish(query)

    def _attended(self, query: Index) -> KeyRange:
        """The keys that any head's mask leaves open."""
        if self.mask is None:
            return KeyRange(self.writer, self.shape)
        code, alike = self.code, _sharers(self.mask, self.shape)
        start, end = code.register(self.shape[2]), code.register(0)
        with code.loop(self.shape[0] // alike, "mask") as number:
            own = attended(self.writer, self.mask, self.shape, code.let(number * alike), query, 1)
            start.set(least(start.value, own.start))
            end.set(most(end.value, own.end))
        return KeyRange(self.writer, self.shape, code.let(start.value), code.let(end.value))

    @contextmanager
    def _tasks(self, term: Term, shape: Shape) -> Iterator[_Task]:
        writer, code = self.writer, self.code
        inner = self.groups if _has_keys_first(term, shape) else 1
        steps = code.let(divide(self.count + (_STREAMS - 1), _STREAMS))
        with (
            writer.threads(self.shape[0] * self.count * ceil_div(shape[2], self.isa.lanes)),
            writer.tasks(self.groups if inner == 1 else 1, self.parts) as (outer, number),
        ):
            first, end = (code.let(share(at, steps, self.parts)) for at in (number, number + 1))
            yield _Task(number, outer, inner, first, end, steps)

    @contextmanager
    def _steps(self, task: _Task, term: Term, shape: Shape) -> Iterator[tuple[Index, list[Index]]]:
        """Loops over a group's first head, and a key from each stream. The last streams may pass the end."""
        code = self.code
        with code.loop(task.end - task.first, "step") as number:
            start = code.let(self.attending.start + task.first + number)
            keys = [code.let(start + stream * task.steps) for stream in range(_STREAMS)]
            with code.loop(task.inner, "group") as group:
                head = code.let((task.outer + group) * self.heads)
                for key in keys:
                    self.writer.prefetch(term, Span(shape, (head, key + _AHEAD, 0), shape[2]))
                yield head, keys

    def _multiply_keys(self, term: Term) -> None:
        writer, code, lanes = self.writer, self.code, self.isa.lanes
        with (
            self._tasks(term, self.key_shape) as task,
            self._steps(task, term, self.key_shape) as (first, keys),
        ):
            rows = [code.let(least(key, self.attending.end - 1)) for key in keys]
            with code.loop(writer.opaque_count(self.heads), "head") as number:
                head, totals = (
                    code.let(first + number),
                    [code.register(filled(0, "float32", lanes)) for _ in rows],
                )
                for span in writer.spans(self.key_shape, (first, 0), lanes):
                    own = (self.queries + (head * self.query_pitch + 4 * span.position[-1])).load(
                        "float32", lanes
                    )
                    for total, row in zip(totals, rows, strict=True):
                        (key,) = self._floats(term, span.at(self.key_shape, first, row, span.position[-1]))
                        total.set(fma(own, key, total.value))
                scores = sums_of(code, [code.let(total.value) for total in totals])
                # A key that stands in for one past the end is its owner's to write.
                for stream, key in enumerate(keys):
                    with code.when(index(key) < index(self.attending.end)):
                        (self.scoring.results + (head * self.scoring.pitch + 4 * key)).store(
                            part(scores, stream, 1)
                        )

    def _keep_weights(self, head: Index, attending: KeyRange) -> None:
        norm = self.spread(self.norm(head))
        for span in attending.spans(self.batch, self.first + head):
            self.store(head, span, self.weights(head, span, norm).vectors())

    def _sum_values(self, term: Term) -> None:
        writer, code, lanes, pitch = self.writer, self.code, self.isa.lanes, self.mixing.pitch
        vectors = min(1 << ((self.isa.registers - 4) // self.heads).bit_length() - 1, 4)
        with self._tasks(term, self.value_shape) as task:
            sums = (self.mixing.results + task.part * self.shape[0] * pitch).pinned()
            self.mixing.clear(sums + task.outer * self.heads * pitch, task.inner * self.heads * pitch)
            with self._steps(task, term, self.value_shape) as (first, (start, *_)):
                streams = code.let(divide(index(self.attending.end - start + (task.steps - 1)), task.steps))
                for span in writer.spans(self.value_shape, (first, 0), vectors * lanes):
                    corner = (sums + (first * pitch + 4 * span.position[-1])).pinned()
                    places = [
                        [corner + (head * pitch + 4 * at) for at in range(0, span.count, lanes)]
                        for head in range(self.heads)
                    ]
                    totals = [
                        [code.register(place.load("float32", lanes)) for place in row] for row in places
                    ]
                    with code.loop(streams, "stream") as stream:
                        key = code.let(start + stream * task.steps)
                        values = self._floats(term, span.at(self.value_shape, first, key, span.position[-1]))
                        for head, row in enumerate(totals):
                            weight = self.spread(
                                self.scoring.results + ((first + head) * self.scoring.pitch + 4 * key)
                            )
                            for total, value in zip(row, values, strict=True):
                                total.set(fma(weight, value, total.value))
                    for place, total in zip(itertools.chain(*places), itertools.chain(*totals), strict=True):
                        place.store(total.value)

    def _finish(self, query: Index) -> None:
        writer, code, (batches, queries, _), width = self.writer, self.code, self.shape, self.value_shape[2]
        with (
            writer.threads(self.parts * batches * ceil_div(width, self.isa.lanes)),
            writer.tasks(batches) as (head,),
        ):
            for span in writer.spans((batches, queries, width), (head, query)):
                lanes = writer.lanes(span)
                totals = [code.register(filled(0, "float32", self.isa.lanes)) for _ in lanes.counts]
                with code.loop(self.parts, "part") as number:
                    partial = self.product(self.mixing, number * batches + head, span).vectors()
                    for total, vector in zip(totals, partial, strict=True):
                        total.set(total.value + vector)
                writer.emit(span, Vectors(lanes, "float32", [code.let(total.value) for total in totals]))

    def _floats(self, term: Term, span: Span) -> list[Expr]:
        """With zeros in the lanes past the span's end."""
        chunk, lanes = self.writer.evaluate(term, span), self.isa.lanes
        return [
            vector
            if used == lanes
            else self.code.let(tirx.Select(first_lanes(index(used), lanes), vector, like(vector, 0)))
            for vector, used in zip(chunk.vectors(), chunk.lanes.counts, strict=True)
        ]


def _has_keys_first(term: Term, shape: Shape) -> bool:
    """Whether one key of every head lies together, as in a cache that grows."""
    splits = (load.layout.split(shape) for load in loads(term))
    strides = [
        [max((typical(stride) for _, stride in axis.modes), default=0) for axis in axes]
        for axes in splits
        if axes
    ]
    return any(0 < batch < key for batch, key, _ in strides)


def _sharers(term: Term, shape: Shape) -> Extent:
    """How many neighbouring batches read the same elements."""
    splits = (load.layout.split(shape) for load in loads(term))
    runs = (axes[0].innermost if axes else (1, 1) for axes in splits)
    return gcd(shape[0], *(1 if stride else extent for extent, stride in runs))
