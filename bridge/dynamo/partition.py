"""Cut a graph into parts for our compiler, and the rest, which calls them.

Each node gets the earliest stage that its operands, the writes to their memory and the order of effects allow.
Even stages run in PyTorch, and each odd one is a part. Views, sizes and functions of the weights *float*: each
stage that needs one computes it again. So a part returns only new tensors, never a view, and PyTorch rebuilds any
alias from those. A part writes only to what it has made itself.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from torch import fx, nn

from bridge.dynamo.facts import Facts, facts, picked_from
from bridge.dynamo.log import LOG, describe_part, log_stay

_INPUTS = -1
"""Stands for the memory of all inputs that are not frozen, since any two may overlap on a call."""

MakePart = Callable[[fx.Graph, set[fx.Node]], Callable[..., object]]
"""From a part's graph and its frozen inputs to a function that returns the part's outputs."""


def partition(
    graph: fx.Graph,
    root: nn.Module,
    frozen: Collection[fx.Node],
    refused: Mapping[fx.Node, str],
    make_part: MakePart,
) -> Callable[..., object]:
    """A function of the graph's inputs. `root` holds the graphs of any higher-order ops."""
    schedule = _Schedule(graph, frozen, refused)
    members = defaultdict(list)
    for node in graph.nodes:
        members[schedule.stages[node]].append(node)
    parts = {stage: schedule.part(nodes) for stage, nodes in members.items() if stage % 2}
    parts = {stage: nodes for stage, nodes in parts.items() if _is_worth_compiling(nodes, frozen)}

    needed = {source for nodes in parts.values() for source in _inputs_of(nodes)}
    for node in reversed(graph.nodes):
        if node not in schedule.floating and schedule.stages[node] not in parts:
            needed.add(node)
        if node in needed and (node in schedule.floating or schedule.stages[node] not in parts):
            needed.update(node.all_input_nodes)

    rest, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for stage in sorted(members):
        outputs = [node for node in members[stage] if node in needed and node not in schedule.floating]
        if stage in parts and outputs:
            inputs = _inputs_of(parts[stage])
            part = make_part(*_extracted(parts[stage], inputs, outputs, frozen))
            call = rest.call_function(part, tuple(copies[source] for source in inputs))
            for index, node in enumerate(outputs):
                copies[node] = rest.call_function(operator.getitem, (call, index))
        for node in members[stage]:
            if node in needed and node not in copies:
                copies[node] = rest.node_copy(node, copies.__getitem__)
    return fx.GraphModule(root, rest).forward


class _Schedule:
    def __init__(self, graph: fx.Graph, frozen: Collection[fx.Node], refused: Mapping[fx.Node, str]) -> None:
        self.stages: dict[fx.Node, int] = {}
        self.floating: set[fx.Node] = set()
        self._constant = set(frozen)
        self._dequantized: set[fx.Node] = set()
        """Later parts compute these again, since a product must see the codes."""
        self._refused = {picked_from(node) or node: reason for node, reason in refused.items()}
        inputs = [node for node in graph.find_nodes(op="placeholder") if node not in frozen]
        self._outside = {storage for node in inputs for storage in facts(node).storages}
        self._written = {place for node in graph.nodes for place in self._places(facts(node).writes)}
        self._made: dict[int, int] = {}
        self._last_read: dict[int, int] = defaultdict(int)
        self._last_write: dict[int, int] = defaultdict(int)
        self._floor = self._latest = self._last_effect = 0
        for node in graph.nodes:
            self.stages[node] = stage = self._place(node)
            self._latest = max(self._latest, stage)
            for place in self._places(facts(node).storages):
                self._made.setdefault(place, stage)

    def part(self, members: list[fx.Node]) -> list[fx.Node]:
        """The nodes of a stage, with the floating ones that they need, in the graph's order."""
        nodes = {node for node in members if node not in self.floating}
        pending = list(nodes)
        while pending:
            node = pending.pop()
            new = {source for source in node.all_input_nodes if self._floats_into(source, node)} - nodes
            nodes |= new
            pending += new
        return sorted(nodes)

    def _place(self, node: fx.Node) -> int:
        if node.op in ("placeholder", "get_attr"):
            return 0
        found = facts(node)
        if (source := picked_from(node)) is not None:
            for kind in (self.floating, self._constant):
                kind.update([node] if source in kind else [])
            return self.stages[source]
        if node.op == "output" or found.is_barrier:
            self._floor = self._latest + self._latest % 2
        earliest = max([self._floor, *(self.stages[source] for source in node.all_input_nodes)])
        if node.op == "output":
            return earliest
        reason = found.stays or self._refused.get(node) or self._operand_problem(node)
        if not reason and self._floats(node):
            self.floating.add(node)
            return earliest

        reads = self._places({storage for each in node.all_input_nodes for storage in facts(each).storages})
        writes = self._places(found.writes)
        has_order = found.is_ordered or _INPUTS in writes
        earliest = max(
            earliest,
            self._last_effect if has_order else 0,
            *(self._last_write[place] for place in reads),
            *(self._last_read[place] for place in writes),
        )
        reason = reason or self._problem_at(node, earliest | 1)
        stage = earliest + earliest % 2 if reason else earliest | 1
        if not reason and "dequantize" in str(node.target) and self._is_steady(node):
            self._dequantized.add(node)
        if reason and not found.is_number:
            log_stay(node, reason)
        for place in reads:
            self._last_read[place] = max(self._last_read[place], stage)
        self._last_write.update(dict.fromkeys(writes, stage))
        self._last_effect = stage if has_order else self._last_effect
        return stage

    def _floats(self, node: fx.Node) -> bool:
        found, sources = facts(node), node.all_input_nodes
        if found.writes or found.is_ordered or not (node.users or found.is_number):
            return False
        if self._is_steady(node) and all(self._is_constant(source, node) for source in sources):
            self._constant.add(node)
            return True
        return found.is_view

    def _is_steady(self, node: fx.Node) -> bool:
        """Nothing writes to it or to its operands, so it is the same whenever it is computed."""
        return not any(
            self._places(facts(each).storages) & self._written for each in (node, *node.all_input_nodes)
        )

    def _is_constant(self, source: fx.Node, user: fx.Node) -> bool:
        """Integers count, since a part takes them as open axes."""
        if source not in self.floating:
            return source in self._constant or facts(source).integer is not None
        return source in self._constant and self._floats_into(source, user)

    def _floats_into(self, source: fx.Node, user: fx.Node) -> bool:
        first, second = facts(source), facts(user)
        is_repeated = source in self.floating or source in self._dequantized
        return is_repeated and (first.is_number or first.grad_mode == second.grad_mode)

    def _operand_problem(self, node: fx.Node) -> str:
        for source in node.all_input_nodes:
            if self._is_constant(source, node):
                continue
            if (layout := facts(source).layout) and layout.is_subclass:
                return "it takes a tensor subclass that is not a frozen torchao weight"
            if facts(source).is_number:
                return "it takes a number that varies from call to call, and is no size"
        return ""

    def _problem_at(self, node: fx.Node, stage: int) -> str:
        """Why the node cannot be in the part of that stage."""
        found = facts(node)
        if found.is_number:
            return "it computes a number"
        if any(self._made[place] != stage for place in self._places(found.writes)):
            return "it writes to an input, or to a tensor that an earlier step made"
        if not (node.users or found.writes):
            return "nothing uses its result, but it may raise or have an effect"
        if found.layout and found.layout.is_subclass:
            return "it makes a tensor subclass"
        if found.storages and not found.writes and self._places(found.storages) & self._made.keys():
            return (
                "" if self._made[min(self._places(found.storages))] == stage else "it may return its operand"
            )
        return ""

    def _places(self, storages: Collection[int]) -> set[int]:
        return {_INPUTS if storage in self._outside else storage for storage in storages}


def _inputs_of(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes)
    return list(dict.fromkeys(source for source in sources if source not in inside))


def _is_worth_compiling(nodes: list[fx.Node], frozen: Collection[fx.Node]) -> bool:
    varies = any(facts(source).layout and source not in frozen for source in _inputs_of(nodes))
    if varies and any(facts(node).is_quantized for node in nodes):
        return True
    if nodes:
        LOG.debug(
            "%s stays in PyTorch: nothing in it is quantized and depends on an input", describe_part(nodes)
        )
    return False


def _extracted(
    nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node], frozen: Collection[fx.Node]
) -> tuple[fx.Graph, set[fx.Node]]:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for source in inputs:
        copies[source] = graph.placeholder(source.name)
        copies[source].meta = dict(source.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs)).meta["facts"] = Facts()
    return graph, {copies[source] for source in inputs if source in frozen}
