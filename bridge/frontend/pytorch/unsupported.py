"""Go on past an op that cannot be converted, with PyTorch's result, so that one error lists every such op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from bridge.frontend.pytorch import schemas
from bridge.frontend.pytorch.custom_ops import name_to_register
from bridge.frontend.pytorch.refusals import READS_VALUE
from bridge.frontend.pytorch.rules.quantization import to_float
from bridge.frontend.pytorch.tape import Tape
from bridge.relay_ops.errors import UnsupportedModelError


def run_on_examples(tape: Tape, op: OpOverload, arguments: dict[str, Any]) -> Any:
    """What PyTorch's own kernel returns for the values of this call."""
    examples = tree_map_only(
        torch.Tensor, lambda x: tape.example(x).clone(), dict(tape.at_example(arguments))
    )
    args, kwargs = schemas.split(op, examples | {"generator": None})
    with torch.random.fork_rng([], enabled=torch.Tag.nondeterministic_seeded in op.tags):
        return op(*args, **kwargs)


def refuse(tape: Tape, op: OpOverload, arguments: dict[str, Any], reason: str) -> Any:
    """Handles for PyTorch's result, which are refused if the model's outputs depend on them."""
    return _refused_handles(tape, op, arguments, run_on_examples(tape, op, arguments), reason)


def refuse_unknown(
    tape: Tape, stack: Sequence[OpOverload], arguments: dict[str, Any], in_definition: bool
) -> Any:
    """Refuse the last op of `stack`, which has no converter. Those before it were decomposed into it."""
    op = stack[-1]
    public = next((outer for outer in reversed(stack) if outer.namespace != "prims"), op)
    reason = (
        f"no converter for {public.name()}, which its definition calls" if in_definition else "no converter"
    )
    if name := name_to_register(public):
        reason += f'; say what it computes with bridge.register_op("{name}", function)'
    if not schemas.is_extension(op):
        return refuse(tape, op, arguments, reason)
    try:
        result = run_on_examples(tape, op, arguments)
    except Exception as error:  # With no kernel to give a result, the model cannot go on.
        raise UnsupportedModelError(reason) from error
    if schemas.written(op) or not schemas.find_each(torch.Tensor, result):
        tape.refuse(reason)
        return result
    return _refused_handles(tape, op, arguments, result, reason)


def _refused_handles(tape: Tape, op: OpOverload, arguments: dict[str, Any], result: Any, reason: str) -> Any:
    if not schemas.find_each(torch.Tensor, result):
        tape.refuse(READS_VALUE)
        return result
    if torch.Tag.dynamic_output_shape in op.tags:
        tape.refuse("its shape depends on an input's value; use torch.where")
        return result
    sources = [tape.value(x) for x in schemas.find_each(torch.Tensor, arguments) if tape.memory.is_traced(x)]
    return tree_map_only(
        torch.Tensor, lambda example: tape.refused(sources, to_float(example), reason), result
    )
