"""Decide how each group's kernel will be written."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from bridge.relay_ops.errors import reported
from bridge.relay_ops.ir.graph import Node
from bridge.targets.backend import Backend, Plan
from bridge.targets.kernel.group import Group, Partition
from bridge.targets.kernel.search_space import AnyTiling, SearchSpace

ChooseTiling = Callable[[SearchSpace[Any]], AnyTiling]


def plan_kernels(fused: Partition[Group], backend: Backend, choose: ChooseTiling | None) -> Partition[Plan]:
    """`choose` overrides the backend's rules wherever there is a choice."""

    def plan(group: Group) -> Plan:
        with reported_for(group.nodes[0]):
            found = backend.plan(group)
        return replace(found, tiling=choose(found.space)) if choose and found.space else found

    return Partition(
        fused.graph, tuple(step if isinstance(step, Node) else plan(step) for step in fused.steps)
    )


def reported_for(node: Node) -> AbstractContextManager[None]:
    return reported(f"compile {node.op} in layer {node.layer!r}")
