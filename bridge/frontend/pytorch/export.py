"""A captured graph as an ExportedProgram."""

from __future__ import annotations

import inspect
import keyword
import re
from typing import Any

import torch
from torch import fx, nn
from torch.fx import traceback

from bridge.frontend.pytorch.capture import Capture
from bridge.frontend.pytorch.loops import DEFINITIONS
from bridge.frontend.pytorch.rules.quantization import to_float


def to_exported_program(captured: Capture) -> torch.export.ExportedProgram:
    names = _identifiers(list(captured.call.inputs))
    examples = [to_float(x.detach()).resolve_neg() for x in captured.call.inputs.values()]
    program = _Program(captured, names)
    if captured.call.keywords:
        return torch.export.export(program, (), dict(zip(names, examples, strict=True)), strict=False)
    return torch.export.export(program, tuple(examples), strict=False)


def _identifiers(names: list[str]) -> list[str]:
    result: list[str] = []
    for name in names:
        name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while name in result or name == "self" or keyword.iskeyword(name):
            name += "_"
        result.append(name)
    return result


class _Program(nn.Module):
    """The graph, with the model's names for its inputs and the model's structure for its outputs."""

    def __init__(self, captured: Capture, names: list[str]) -> None:
        super().__init__()
        self.weights = captured.module
        signature = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        )

        def forward(*args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
            outputs = _Annotating(self.weights).run(*signature.bind(*args, **kwargs).args)
            return _nest(captured.structure, outputs)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


class _Annotating(fx.Interpreter):
    """Puts each op's layer path in the node metadata that `torch.export.save` preserves."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with traceback.preserve_node_meta(), traceback.annotate({"layer": self._layer}):
            return super().call_function(DEFINITIONS.get(target, target), args, kwargs)

    def run_node(self, node: fx.Node) -> Any:
        self._layer = node.meta.get("layer", "")
        return super().run_node(node)


def _nest(structure: Any, outputs: tuple[torch.Tensor, ...]) -> Any:
    if not isinstance(structure, dict):
        return None if structure is None else outputs[structure]
    ((kind, parts),) = structure.items()
    if kind in ("dict", "record"):
        return {
            key: _nest(part, outputs) for key, part in parts.items() if kind == "dict" or part is not None
        }
    # A named tuple becomes a plain one: PyTorch saves only those that are registered with it.
    items = [_nest(part, outputs) for part in (parts.values() if kind == "namedtuple" else parts)]
    return items if kind == "list" else tuple(items)
