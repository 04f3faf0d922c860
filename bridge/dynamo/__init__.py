"""The backend of `torch.compile(model, backend="tvm_qnn")`. docs/torch-compile.md describes it.

TVM is imported only when a part has to be compiled, so a process that finds its parts in the cache never loads it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from bridge.dynamo.analysis import analyze
from bridge.dynamo.cache import Cache
from bridge.dynamo.facts import LeftWholeError
from bridge.dynamo.log import LOG
from bridge.dynamo.part import Part
from bridge.dynamo.partition import partition
from bridge.relay_ops.errors import InputError

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Dynamo calls this for each graph. A part is compiled on its first call, which brings the weights."""
    if mode is not None:
        raise InputError(f"The tvm_qnn backend has no mode {mode!r}. Leave `mode` out.")
    cache = Cache.from_options(options or {})
    try:
        graph, weights = analyze(module)
    except LeftWholeError as reason:
        LOG.debug("A whole graph stays in PyTorch: %s", reason)
        return module.forward
    return partition(graph, module, weights, {}, partial(Part, cache))
