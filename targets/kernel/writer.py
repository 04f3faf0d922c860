"""What every backend's kernel writer does alike: parameters, constants, and the offsets of a view."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from tvm import tirx

from bridge.relay_ops import sizes
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, Shape
from bridge.targets.kernel.code import Code, Expr, Index, index, round_up, row_major, truncating
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Load

FINISHED = "bridge.finished"
"""Marks a TIR function that is already flat and vectorized, and calls only the target's own intrinsics.

It skips TVM's lowering, which would take most of the compile time to change nothing.
"""

_LARGE_CONSTANT = 2**14
"""Bytes."""

AnyCode = TypeVar("AnyCode", bound=Code)
AnyPointer = TypeVar("AnyPointer")


@dataclass(frozen=True)
class Kernel:
    function: tirx.PrimFunc
    """Its parameters are the group's inputs, the constants, the sizes of its axes, and the group's root."""
    constants: list[np.ndarray]
    description: str
    """For people to read. Nothing may depend on it."""


class Tail(NamedTuple):
    """One of the vectors that are left of an open axis after its whole chunks."""

    number: Index
    live: Expr
    """How many of its elements exist. No other may be read or written."""


@dataclass(frozen=True)
class Span:
    """`count` neighbouring elements on the last axis of a tensor that is taken to have `shape`."""

    shape: Shape
    position: tuple[Index, ...]
    count: int = 1
    multiple: int = 1
    """What the last index is known to be a multiple of."""
    tail: Tail | None = None

    def at(self, shape: Shape, *position: Index) -> Span:
        """As many elements, at a place that is as well aligned."""
        return Span(shape, position, self.count, self.multiple, self.tail)

    @property
    def flat(self) -> Index:
        return row_major(self.shape, self.position)


class ConstantPool:
    """Some of a kernel's numbers, in one argument. With none in its code, equal layers share the kernel."""

    def __init__(self, cache_line: int, size_varies: bool) -> None:
        self.cache_line, self.size_varies, self.size = cache_line, size_varies, 0
        self.views: dict[str, tirx.Var] = {}
        """The buffers through which the code reads the pool, by dtype."""
        self._placed: dict[int, tuple[np.ndarray, int]] = {}

    def offset_of(self, array: np.ndarray) -> int:
        """In bytes. An array is stored once, however often it is asked for."""
        if id(array) not in self._placed:
            offset = round_up(self.size, self.cache_line if array.size > 1 else array.itemsize)
            self._placed[id(array)] = array, offset
            self.size = offset + array.nbytes
        return self._placed[id(array)][1]

    def to_array(self) -> np.ndarray:
        """The pool's bytes, with a cache line to spare so that a whole vector can be read at any constant's end."""
        packed = np.zeros(round_up(self.size, self.cache_line) + self.cache_line, "uint8")
        for array, offset in self._placed.values():
            packed[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view("uint8")
        return packed


class KernelWriter(ABC, Generic[AnyCode, AnyPointer]):
    """One kernel in the making. A backend adds its pointers, and the code for the terms that were fused in."""

    alignment: ClassVar[int]
    """The bytes that the address of every argument is a multiple of."""
    cache_line: ClassVar[int]

    def __init__(self, group: Group, code: AnyCode) -> None:
        self.group, self.code = group, code
        self._pools: dict[int | None, ConstantPool] = {}
        self._parameters: list[tirx.Var] = []
        self._inputs = {node: self._tensor(node, "input") for node in group.inputs}
        self.output = self._tensor(group.root, "output")

    @abstractmethod
    def flat_view(self, node: Node, name: str) -> tuple[tirx.Var, AnyPointer]:
        """A buffer of one axis that can hold the tensor, and a pointer to its start."""

    @abstractmethod
    def constant(self, array: np.ndarray) -> AnyPointer:
        """Put an array in its pool."""

    def pool_for(self, array: np.ndarray, size_varies: bool = False) -> ConstantPool:
        """A large array has a pool to itself, which is stored once for all the kernels that read it.

        So does one whose `size_varies` between equal layers, so that they still share their code.
        """
        key = id(array) if size_varies or array.nbytes >= _LARGE_CONSTANT else None
        return self._pools.setdefault(key, ConstantPool(self.cache_line, size_varies))

    def start(self, load: Load) -> AnyPointer:
        """Where the tensor behind a view begins."""
        return self._inputs[load.source] if isinstance(load.source, Node) else self.constant(load.source)

    def offset(self, load: Load, span: Span) -> Index:
        """How many elements from there a span of the view begins."""
        axes = load.layout.split(span.shape)
        if axes is None:
            return load.layout.offset(self.code.let(span.flat))
        return sum(map(Layout.offset, axes, span.position), load.layout.start)

    def finish(self, description: str) -> Kernel:
        *inputs, output = self._parameters
        body, constants = self.code.close(), []
        for number, pool in enumerate(self._pools.values()):
            constants.append(pool.to_array())
            size = None if pool.size_varies else len(constants[-1])
            inputs.append(self._parameter((size,), "uint8", f"constants{number}"))
            views = [tirx.DeclBuffer(view, data=inputs[-1].data) for view in pool.views.values()]
            body = tirx.SeqStmt([*views, body])
        body, names = self.with_axes(body)
        axes = map(sizes.variable, names)
        function = tirx.PrimFunc([*inputs, *axes, output], body).with_attr(
            {"tirx.noalias": True, FINISHED: True}
        )
        return Kernel(function, constants, description)

    def with_axes(self, body: tirx.Stmt) -> tuple[tirx.Stmt, list[str]]:
        """The body as the code generator needs it, and the open axes that it takes."""
        return (truncating(body), axes) if (axes := self.group.axes) else (body, [])

    def _parameter(self, shape: Sequence[Extent | None], dtype: str, name: str) -> tirx.Var:
        return tirx.decl_buffer(any_size(shape), dtype, name, data_alignment=self.alignment, layout=None)

    def _tensor(self, node: Node, name: str) -> AnyPointer:
        self._parameters.append(self._parameter(node.shape, node.dtype, name))
        buffer, pointer = self.flat_view(node, f"{name}{len(self._parameters)}")
        self.code.add(tirx.DeclBuffer(buffer, data=self._parameters[-1].data))
        return pointer


def any_size(shape: Sequence[Extent | None]) -> list[Expr]:
    """A parameter's shape, whose open and unstated extents match whatever it is given."""
    return [
        tirx.Var("extent", "int64") if extent is None or sizes.is_open(extent) else index(extent)
        for extent in shape
    ]
