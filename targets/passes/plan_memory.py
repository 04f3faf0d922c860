"""Give each tensor its place: among the weights, in the caller's memory, or in the one arena of a call."""

import enum
import math
from dataclasses import dataclass, replace

import numpy as np
import tvm

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.state import ends_of
from bridge.relay_ops.sizes import Extent, Shape, from_tir, is_open, typical
from bridge.targets.kernel.code import round_up
from bridge.targets.passes.write_kernels import IN_PLACE, is_appended, stored_at
from bridge.targets.weights import ALIGNMENT, WeightStore


class Memory(enum.IntEnum):
    """As in runtime/c/library/library.h. The ports count up from PORTS."""

    WEIGHTS = 0
    ARENA = 1
    PORTS = 2


@dataclass(eq=False)
class Buffer:
    memory: int
    offset: Extent = 0
    size: int = 0
    first: int = 0
    last: int = 0
    """In the arena, it is in use from the call `first` to the call `last`."""
    open_size: Extent = 0
    """What `size` is typical of. In a model with open axes it starts where the last of those `below` it ends."""
    below: tuple["Buffer", ...] = ()

    def __str__(self) -> str:
        if self.memory >= Memory.PORTS:
            return f"port{self.memory - Memory.PORTS}"
        return f"{Memory(self.memory).name.lower()}+{self.offset}"


@dataclass(frozen=True)
class Argument:
    buffer: Buffer
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Call:
    symbol: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    sizes: tuple[Extent, ...] = ()
    """The kernel takes these between its inputs and its outputs."""
    undoing: tuple[Argument, ...] = ()
    """If it writes over state: the inputs with which it puts that back, should the model's call fail."""

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{each.dtype}{list(each.shape)} at {each.buffer}" for each in arguments)
            for arguments in (self.inputs, self.outputs)
        )
        return f"{self.symbol}({inputs}) -> {outputs}"


@dataclass(frozen=True)
class MemoryPlan:
    calls: tuple[Call, ...]
    arena_size: int
    """At the typical sizes, if there are open axes."""
    stays: tuple[bool, ...] = ()
    """For each tensor of the next state, whether it is in the memory of the one that was read."""

    def script(self) -> str:
        return "".join(f"{line}\n" for line in (f"arena: {self.arena_size:,} bytes", *self.calls))


def ports_of(graph: Graph) -> list[Node]:
    """The inputs, the outputs, the state that is read, and the state that is left."""
    inputs, reads, outputs, leaves = ends_of(graph)
    return [*inputs, *outputs, *reads, *leaves]


def plan_memory(mod: tvm.IRModule, weights: WeightStore) -> MemoryPlan:
    graph = Graph(mod, keeps_unused=True)  # The tuner's programs make calls only to time them.
    inputs, reads, outputs, leaves = ends_of(graph)
    ports = list(enumerate(ports_of(graph), Memory.PORTS))
    first_read = len(inputs) + len(outputs)
    given = (*ports[: len(inputs)], *ports[first_read : first_read + len(reads)])
    buffers = {node: [Buffer(memory)] for memory, node in given}
    calls: list[Call] = []

    def buffer_of(node: Node) -> Buffer:
        if node.is_constant and node not in buffers:
            buffers[node] = [Buffer(Memory.WEIGHTS, weights.add(node.data))]
        return buffers[node][0]

    for node in graph.nodes:
        if node.op == "call_tir":
            operands = tuple(Argument(buffer_of(each), each.shape, each.dtype) for each in node.inputs)
            for argument in operands:
                argument.buffer.last = len(calls)
            sizes = tuple(
                from_tir(arg) for arg in node.call.args[1].fields if isinstance(arg.ty, tvm.ir.PrimType)
            )
            call = Call(str(node.call.args[0].name_hint), operands, _results(node, len(calls)), sizes)
            if IN_PLACE in (mod[call.symbol].attrs or ()):
                state, positions, new, old = operands
                call = replace(call, outputs=(state,), undoing=(state, positions, old, new))
            calls.append(call)
            buffers[node] = [argument.buffer for argument in calls[-1].outputs]
        elif (offset := stored_at(node)) is not None:
            buffers[node] = [Buffer(Memory.WEIGHTS, offset)]
        elif is_appended(node):
            held, more = map(buffer_of, node.inputs)
            more.memory, more.offset = held.memory, node.inputs[0].size * size_of(node.dtype)
            buffers[node] = [held]
        elif node.op == "item":
            buffers[node] = [buffers[node.inputs[0]][node.call.index]]
        elif node.op == "reshape":
            buffers[node] = [buffer_of(node.inputs[0])]
        elif node.op != "tuple":
            raise NotImplementedError(f"{node.op} has no kernel")
    for argument in (argument for call in calls for argument in call.undoing):
        argument.buffer.last = len(calls)
    stays = tuple(
        at < len(reads) and buffer_of(node) is buffer_of(reads[at]) for at, node in enumerate(leaves)
    )
    moving = (port for port, stay in zip(ports[first_read + len(reads) :], stays, strict=True) if not stay)
    for memory, node in (*ports[len(inputs) : first_read], *moving):
        assert buffer_of(node).memory == Memory.ARENA, "an output has no memory of its own"
        buffer_of(node).memory = memory
    results = (argument.buffer for call in calls for argument in call.outputs)
    return MemoryPlan(
        tuple(calls), _pack([buffer for buffer in results if buffer.memory == Memory.ARENA]), stays
    )


def _results(call: Node, number: int) -> tuple[Argument, ...]:
    found = []
    for kind in [call.expr.ty] if call.is_tensor else call.expr.ty.fields:
        shape, dtype = tuple(map(from_tir, kind.shape)), str(kind.dtype)
        size = round_up(math.prod(shape) * size_of(dtype), ALIGNMENT)
        usual = round_up(typical(size), ALIGNMENT)
        found.append(Argument(Buffer(Memory.ARENA, 0, usual, number, number, size), shape, dtype))
    return tuple(found)


def _pack(buffers: list[Buffer]) -> int:
    """The largest first, each at the lowest offset that is free throughout its life. Gives the arena's size."""
    buffers.sort(key=lambda buffer: -buffer.size)
    firsts, lasts, starts, ends = np.zeros((4, len(buffers)), "int64")
    for number, buffer in enumerate(buffers):
        rivals = np.flatnonzero((firsts[:number] <= buffer.last) & (lasts[:number] >= buffer.first))
        rivals = rivals[np.argsort(starts[rivals])]
        free_from = np.maximum.accumulate(np.append(0, ends[rivals]))
        has_room = np.append(starts[rivals] - free_from[:-1] >= buffer.size, True)
        buffer.offset = int(free_from[has_room.argmax()])
        firsts[number], lasts[number] = buffer.first, buffer.last
        starts[number], ends[number] = buffer.offset, buffer.offset + buffer.size
    if any(is_open(buffer.open_size) for buffer in buffers):
        for buffer in buffers:
            is_below = (firsts <= buffer.last) & (lasts >= buffer.first) & (starts < buffer.offset)
            buffer.below = tuple(buffers[number] for number in np.flatnonzero(is_below))
    return int(ends.max(initial=0))
