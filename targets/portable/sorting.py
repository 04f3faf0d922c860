"""Sorts on a CPU. TVM's own call into its runtime, which an artifact does without.

A heap holds the positions of the k elements that come first so far, with the last of them at its root.
"""

import math

from tvm import tirx

from bridge.relay_ops import sizes
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent
from bridge.targets.kernel.code import Code, Expr, Index, index
from bridge.targets.kernel.sorting import Sorting, rank
from bridge.targets.portable.loops import WORTH_THREADS


class _Heap:
    def __init__(
        self, code: Code, data: tirx.Var, row: tuple[list[Index], list[Index]], descending: bool, size: Extent
    ) -> None:
        """`row` is the indices before the sorted axis, and those after it."""
        self.code, self.data, self.row, self.descending = code, data, row, descending
        self.positions = tirx.decl_buffer((index(size),), "int64", "heap", layout=None)
        self.code.add(tirx.AllocBuffer(self.positions))

    def __getitem__(self, place: Index) -> Expr:
        return self.code.let(tirx.BufferLoad(self.positions, [index(place)]))

    def __setitem__(self, place: Index, position: Index) -> None:
        self.code.add(tirx.BufferStore(self.positions, index(position), [index(place)]))

    def at(self, position: Index) -> list[Expr]:
        return [index(part) for part in (*self.row[0], position, *self.row[1])]

    def element(self, position: Index) -> Expr:
        return self.code.let(tirx.BufferLoad(self.data, self.at(position)))

    def precedes(self, first: Index, second: Index) -> Expr:
        """Equal elements keep their order."""
        a, b = (self.code.let(rank(self.element(position))) for position in (first, second))
        return tirx.any(
            a > b if self.descending else a < b, tirx.all(tirx.EQ(a, b), index(first) < index(second))
        )

    def sink(self, position: Index, start: Index, size: Index) -> None:
        """Put a position at the place `start`, or as far below it as it belongs."""
        code = self.code
        place, child = code.register(start), code.register(2 * start + 1)
        with code.as_long_as(child.value < size):
            left = code.let(child.value)
            right = code.let(tirx.Min(left + 1, index(size - 1)))
            later = code.let(tirx.Select(self.precedes(self[left], self[right]), right, left))
            child.set(index(size))
            with code.when(self.precedes(position, self[later])):
                self[place.value] = self[later]
                place.set(later)
                child.set(2 * later + 1)
        self[place.value] = position

    def sort(self, count: Extent, length: Extent) -> None:
        code = self.code
        with code.loop(count, "place") as number:
            self.sink(number, code.let(count - 1 - number), count)
        with (
            code.loop(length - count, "position") as number,
            code.when(self.precedes(count + number, self[0])),
        ):
            self.sink(count + number, 0, count)
        with code.loop(count - 1, "place") as number:
            last = code.let(count - 1 - number)
            position = self[last]
            self[last] = self[0]
            self.sink(position, 0, last)


def sort(node: Node) -> tirx.PrimFunc:
    """For `sort`, `argsort` and `topk`."""
    sorting = Sorting(node)
    given, axis, shape, data, results = (
        sorting.given,
        sorting.axis,
        sorting.shape,
        sorting.data,
        sorting.results,
    )
    code, others = Code(), [*shape[:axis], *shape[axis + 1 :]]
    if math.prod(shape):
        with code.loop(
            math.prod(others), "row", parallel=4 * sizes.typical(given.size) >= WORTH_THREADS
        ) as number:
            row = code.digits(number, *others) if others else []
            heap = _Heap(code, data, (row[:axis], row[axis:]), sorting.descending, shape[axis])
            heap.sort(shape[axis], given.shape[axis])
            with code.loop(shape[axis], "place") as place:
                for kind, result in results.items():
                    value = (
                        heap.element(heap[place])
                        if kind == "values"
                        else heap[place].astype(str(result.dtype))
                    )
                    code.add(tirx.BufferStore(result, value, heap.at(place)))
    return sorting.function(code.close())
