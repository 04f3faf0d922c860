"""What a writer of one op is given, and the table of writers."""

from collections.abc import Callable

from bridge.relay.program import Expr
from bridge.relay_ops.ir.graph import Graph, Node


class NoRelayFormError(Exception):
    """Relay cannot say what this node does. The message says why."""


class RelayWriter:
    def __init__(self, graph: Graph) -> None:
        self.users = graph.users
        self.values: dict[Node, Expr] = {}
        self.layers: dict[Expr, str] = {}

    def __getitem__(self, node: Node) -> Expr:
        return self.values[node]

    def operands(self, node: Node) -> list[Expr]:
        return [self[operand] for operand in node.inputs]


OpWriter = Callable[[Node, RelayWriter], Expr]
WRITERS: dict[str, OpWriter] = {}


def writes(*ops: str) -> Callable[[OpWriter], OpWriter]:
    def register(writer: OpWriter) -> OpWriter:
        WRITERS.update(dict.fromkeys(ops, writer))
        return writer

    return register
