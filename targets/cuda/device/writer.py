"""One kernel in the making: its parameters, and the code for the terms that were fused into it."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.targets.backend import FINISHED, Kernel
from bridge.targets.cuda.device import formulas as arithmetic
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.grid import VECTOR, Grid, Pointer, flat_buffer, size_of
from bridge.targets.cuda.device.runs import Run
from bridge.targets.kernel.code import MAX_ELEMENTS, Expr, Index, index, round_up, row_major
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Apply, Load, Term, walk
from bridge.targets.passes.fuse import Group

_CACHE_LINE = 128


@dataclass(frozen=True)
class Place:
    """`count` neighbours on the last axis of a tensor taken to have `shape`.

    The count is a power of two, and divides both that axis and the position on it.
    """

    shape: tuple[int, ...]
    position: tuple[Index, ...]
    count: int = 1

    @property
    def flat(self) -> Index:
        return row_major(self.shape, self.position)


def aligned_run(layout: Layout, most: int) -> int:
    """The longest run, up to `most`, that always lies unbroken in memory, at a multiple of its length."""
    extent, stride = layout.innermost
    outer = (stride for _, stride in layout.modes[:-1])
    return math.gcd(most, extent, layout.start, *outer) if stride == 1 else 1


def vector_count(extent: int, *dtypes: str) -> int:
    """How many neighbours on an axis a thread takes: one whole access of the widest dtype, if that divides."""
    return math.gcd(extent, VECTOR // max(map(size_of, dtypes)))


def _stored_as(dtype: str) -> str:
    return "int8" if dtype == "bool" else dtype


class Writer:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.code = Grid()
        self._parameters: list[tirx.Var] = []
        self._inputs = {node: self._tensor(node, "input") for node in group.inputs}
        self.output = self._tensor(group.root, "output")
        self._views: dict[str, tirx.Var] = {}
        self._placed: dict[int, tuple[np.ndarray, int]] = {}
        self._size = 0

    def _tensor(self, node: Node, name: str) -> Pointer:
        shape = [index(extent) for extent in node.shape]
        self._parameters.append(tirx.decl_buffer(shape, node.dtype, name, data_alignment=VECTOR, layout=None))
        flat = flat_buffer(node.size, _stored_as(node.dtype), f"{name}{len(self._parameters)}")
        self.code.add(tirx.DeclBuffer(flat, data=self._parameters[-1].data))
        return Pointer(self.code, flat)

    def constant(self, array: np.ndarray) -> Pointer:
        """All of a kernel's numbers lie in one argument. With none in its code, equal layers share the kernel."""
        if id(array) not in self._placed:
            offset = round_up(self._size, _CACHE_LINE if array.size > 1 else array.itemsize)
            self._placed[id(array)] = array, offset
            self._size = offset + array.nbytes
        dtype = _stored_as(array.dtype.name)
        if dtype not in self._views:
            self._views[dtype] = flat_buffer(MAX_ELEMENTS, dtype, f"{dtype}_constants")
        return Pointer(self.code, self._views[dtype], self._placed[id(array)][1] // array.itemsize)

    def scalar(self, value: float, dtype: str) -> Expr:
        return self.code.let(self.constant(np.array(value, dtype))[0])

    def finish(self, description: str) -> Kernel:
        whole = np.zeros(self._size, "uint8")
        for array, offset in self._placed.values():
            whole[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view("uint8")
        packed = flat_buffer(whole.size, "uint8", "packed")
        views = [tirx.DeclBuffer(view, data=packed.data) for view in self._views.values()]
        body = tirx.SeqStmt([*views, self.code.close()]) if views else self.code.close()
        parameters, constants = ([packed], [whole]) if views else ([], [])
        function = tirx.PrimFunc([*self._parameters[:-1], *parameters, self._parameters[-1]], body)
        return Kernel(function.with_attr({"tirx.noalias": True, FINISHED: True}), constants, description)

    def start(self, load: Load) -> Pointer:
        source = load.source
        return self._inputs[source] if isinstance(source, Node) else self.constant(source)

    def address(self, load: Load, place: Place) -> Pointer:
        axes = load.layout.split(place.shape)
        if axes is None:
            offset = load.layout.offset(self.code.let(place.flat))
        else:
            offset = sum(map(Layout.offset, axes, place.position), load.layout.start)
        return self.start(load) + self.code.let(offset)

    def read(self, term: Term, place: Place, result: Run | None = None) -> Run:
        """The loads are written now, so that they are in flight together; the arithmetic, when it is asked for."""
        loaded = {each: self._load(each, place) for each in walk(term) if isinstance(each, Load)}

        def element(i: Index) -> Expr:
            values: dict[Term, Expr] = {}
            for each in walk(term):
                if isinstance(each, Apply):
                    values[each] = self._apply(each.node, [values[operand] for operand in each.operands])
                else:
                    run = loaded[each] if isinstance(each, Load) else result
                    assert run is not None
                    values[each] = self.code.let(run(i))
            return values[term]

        return element

    def read_words(self, words: Pointer, term: Term, place: Place) -> None:
        """A run as it would lie in memory."""
        size = place.count * size_of(term.dtype)
        width = aligned_run(term.layout, place.count) * size_of(term.dtype) if isinstance(term, Load) else 0
        if isinstance(term, Load) and width >= 4:
            words.copy_from(self.address(term, place), size, width)
        else:
            runs.pack(words, self.read(term, place), term.dtype, place.count)

    def emit(self, place: Place, result: Run | None = None, inside: Expr | bool = True) -> None:
        """Take the main op's result for a place through the output stage, and store it if it is inside."""
        term = self.group.result
        runs.store(self.output + place.flat, self.read(term, place, result), term.dtype, place.count, inside)

    def _apply(self, node: Node, operands: list[Expr]) -> Expr:
        if not isinstance(node.qnn, qnn.Lookup):
            return arithmetic.apply(self.code, node, operands)
        entry = self.constant(node.qnn.table)[operands[0] & 255]
        return self.code.let(entry.astype(arithmetic.held_as(node.dtype)))

    def _load(self, load: Load, place: Place) -> Run:
        extent, stride = load.layout.innermost
        unbroken = extent % place.count == 0 or not load.layout.modes
        if unbroken and stride == 1:
            multiple = aligned_run(load.layout, place.count)
            return runs.load(self.address(load, place), load.dtype, place.count, multiple)
        if unbroken and stride == 0:
            value = self.code.let(self.address(load, place)[0].astype(arithmetic.held_as(load.dtype)))
            return lambda i: value

        def element(i: Index) -> Expr:
            position = (*place.position[:-1], place.position[-1] + i)
            return self.address(load, Place(place.shape, position))[0]

        return runs.gather(self.code, element, load.dtype, place.count)
