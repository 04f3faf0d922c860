"""What the partitioner knows of each node of a Dynamo graph."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Extent = int | str
"""A size, or the text of its formula in Dynamo's symbols."""


class LeftWholeError(Exception):
    """The whole graph is left to PyTorch, for this reason."""


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Extent, ...]
    order: tuple[int, ...]
    """The axes as they lie in memory, the outermost first."""
    is_subclass: bool


@dataclass(frozen=True)
class Facts:
    layout: Layout | None = None
    """Of a result that is one tensor."""
    integer: Extent | None = None
    """Of a result that is a size, or an integer computed from sizes."""
    is_number: bool = False
    """A number, or several."""
    is_tuple: bool = False
    storages: frozenset[int] = frozenset()
    """The memory of the result."""
    writes: frozenset[int] = frozenset()
    is_view: bool = False
    requires_grad: bool = False
    grad_mode: tuple[bool, bool] = (False, False)
    """Whether gradients and inference mode are on."""
    is_weight: bool = False
    is_quantized: bool = False
    is_ordered: bool = False
    """It may draw random numbers or have another effect, so it keeps its order among such nodes."""
    is_barrier: bool = False
    """It may change how later nodes run, so no node moves past it."""
    stays: str = ""
    """Why it must run in PyTorch, where that is known without the importer."""


def facts(node: fx.Node) -> Facts:
    return node.meta["facts"]


def picked_from(node: fx.Node) -> fx.Node | None:
    """The op with several results of which this node takes one."""
    source = node.args[0] if getattr(node.target, "__name__", "") == "getitem" else None
    return source if isinstance(source, fx.Node) and facts(source).is_tuple else None


def inner_tensors(tensor: Any, path: str = "") -> dict[str, torch.Tensor]:
    """The plain tensors that hold a subclass's data, by their dotted names. A plain tensor holds its own."""
    if not is_traceable_wrapper_subclass(tensor):
        return {path: tensor} if isinstance(tensor, torch.Tensor) else {}
    found: dict[str, torch.Tensor] = {}
    for name in tensor.__tensor_flatten__()[0]:
        found |= inner_tensors(getattr(tensor, name), f"{path}.{name}" if path else name)
    return found
