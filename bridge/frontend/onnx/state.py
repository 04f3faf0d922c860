"""Which of a model's inputs are the outputs of the call before."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from bridge.frontend.onnx.converters.grouped_attention import GROUP_QUERY_ATTENTION, ON_STATE
from bridge.frontend.onnx.inputs import graph_inputs
from bridge.frontend.onnx.reading import names_read
from bridge.refusals import listed
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.qnn import Type
from bridge.relay_ops.sizes import is_open

StateSpec = bool | Mapping[str, str]
IS_LATER = "use_cache_branch"
"""The input by which a merged decoder chooses between its first call and the later ones."""


@dataclass(frozen=True)
class Ties:
    outputs: Mapping[str, str] = field(default_factory=dict)
    """By each input that is state, the tensor that gives its next value."""
    own_types: Mapping[str, Type] = field(default_factory=dict)
    """Of the state that the file does not declare."""
    replaced: Mapping[str, onnx.NodeProto] = field(default_factory=dict)
    """Nodes that take such state, by their first output in the file."""
    is_merged: bool = False

    @property
    def stages(self) -> range:
        return range(1 + self.is_merged)

    def split(self, inputs: Mapping[str, Type], stage: int) -> tuple[dict[str, Type], dict[str, np.ndarray]]:
        """The parameters, with the state last; and the inputs that are known at this stage."""
        known = {IS_LATER: np.full(inputs[IS_LATER].shape, stage > 0)} if self.is_merged else {}
        given = {
            name: each for name, each in inputs.items() if name not in self.outputs and name not in known
        }
        return given | {name: {**inputs, **self.own_types}[name] for name in self.outputs}, known


NO_TIES = Ties()


def find_ties(graph: onnx.GraphProto, inputs: Mapping[str, Type], state: StateSpec) -> Ties:
    if state is False or state == {}:
        return NO_TIES
    outputs = _by_names(graph) if state is True else _checked(graph, state)
    if all(each.name in outputs.values() for each in graph.output):
        raise InputError("every output would be state, and a call would return nothing; leave one out of it")
    flag = inputs.get(IS_LATER)
    is_merged = flag in (Type((), "bool"), Type((1,), "bool")) and IS_LATER not in outputs
    own_types, replaced = {}, {}
    for node in _attending_to_state(graph, inputs, outputs):
        # Layers that are given the same lengths keep the same positions.
        name, (batch, _, length, _) = f"{node.input[5]}#positions", inputs[node.input[3]].shape
        own_types[name], outputs[name] = Type((batch, length), "int64"), f"{name}#next"
        replaced[node.output[0]] = new = copy.deepcopy(node)
        new.op_type = ON_STATE
        new.input.insert(0, name)
        new.output.insert(0, outputs[name])
    return Ties(outputs, own_types, replaced, is_merged)


def _by_names(graph: onnx.GraphProto) -> dict[str, str]:
    """As `past_key_values.0.key` and `present.0.key` are, or `past_0` and `present_0`."""
    results, found = {each.name for each in graph.output}, {}
    for name in (each.name for each in graph_inputs(graph)):
        for partner in (name.replace(word, "present", 1) for word in ("past_key_values", "past")):
            if partner != name and partner in results:
                found[name] = partner
    if not found:
        raise InputError(
            "no input with 'past' in its name has an output with 'present' in its place. Name the pairs, with "
            f"state={{input: output}} or --state INPUT=OUTPUT. The outputs are {listed(sorted(results))}"
        )
    return found


def _checked(graph: onnx.GraphProto, state: object) -> dict[str, str]:
    if not isinstance(state, Mapping):
        raise InputError(f"state must be True, or a dict of input names to output names, not {state!r:.80}")
    sides = (("input", state.keys(), graph_inputs(graph)), ("output", state.values(), graph.output))
    for noun, given, declared in sides:
        names = [each.name for each in declared]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"the model has no {noun} {unknown[0]!r}; its {noun}s are {listed(names)}")
    return dict(state)


def _attending_to_state(
    graph: onnx.GraphProto, inputs: Mapping[str, Type], outputs: Mapping[str, str]
) -> Sequence[onnx.NodeProto]:
    """The nodes whose cache grows, and is seen by nothing else. Its shape may be, since that stays the same."""
    readers = collections.Counter(
        name for node in graph.node if node.op_type != "Shape" for name in names_read(node)
    )
    readers.update(outputs.values())
    return [
        node
        for node in graph.node
        if f"{node.domain}.{node.op_type}" == GROUP_QUERY_ATTENTION
        and [outputs.get(name) for name in node.input[3:5]] == node.output[1:3]
        and len(node.output) > 2
        and all(readers[name] == 1 for name in (*node.input[3:5], *node.output[1:3]))
        and len(shape := inputs[node.input[3]].shape) == 4
        and is_open(shape[2])
    ]
