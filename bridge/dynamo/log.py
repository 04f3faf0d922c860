"""The debug log, which says what stayed in PyTorch and why."""

import logging
import re
from pathlib import Path

from torch import fx

LOG = logging.getLogger("bridge.dynamo")
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def log_stay(node: fx.Node, reason: str) -> None:
    if LOG.isEnabledFor(logging.DEBUG):
        LOG.debug("%s stays in PyTorch: %s", _describe(node), reason)


def describe_part(ops: list[fx.Node]) -> str:
    return f"The part of {len(ops)} op{'s' * (len(ops) > 1)} up to {_describe(ops[-1])}"


def _describe(node: fx.Node) -> str:
    """As in "sort in head.decoder (model.py:41)"."""
    text = str(getattr(node.target, "__name__", node.target))
    if stack := node.meta.get("nn_module_stack"):
        path, _ = list(stack.values())[-1]
        if layer := re.sub(r"^L\['\w+'\](\[\d+\])?\.?", "", path):
            text += f" in {layer}"
    if frames := _FRAME.findall(node.meta.get("stack_trace") or ""):
        file, line = frames[-1]
        text += f" ({Path(file).name}:{line})"
    return text
