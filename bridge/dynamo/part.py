"""One part of a graph. Its first call compiles it, or else cuts it again around what the importer refuses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.convert_frame import compile_lock
from torch.autograd import forward_ad

from bridge.dynamo.boundary import Boundary
from bridge.dynamo.cache import Cache, Refusals
from bridge.dynamo.facts import facts
from bridge.dynamo.gradients import Recomputed
from bridge.dynamo.log import LOG, describe_part
from bridge.dynamo.partition import partition
from bridge.dynamo.weights import Version, Watch
from bridge.relay_ops.errors import BridgeError, InputError, UnsupportedModelError
from bridge.runtime.library import require_compiler
from bridge.runtime.model import CompiledModel
from bridge.targets import host


class Part:
    __name__ = "part"  # What FX calls it in the code of a graph.

    def __init__(self, cache: Cache, graph: fx.Graph, frozen: set[fx.Node]) -> None:
        self._cache, self._graph, self._frozen = cache, graph, frozen
        self._boundary = Boundary(graph, frozen)
        self._in_pytorch = fx.GraphModule(nn.Module(), graph).forward
        self._differentiable = [facts(node).requires_grad for node in graph.output_node().args[0]]
        self._ops = {node.name: node for node in graph.nodes if node.op.startswith("call")}
        self._name = describe_part(list(self._ops.values()))
        self._watch: Watch | None = None
        self._instead: Callable[..., Any] | None = None
        """What runs for good, once the importer has refused something."""
        self._thawed: Callable[..., Any] | None = None
        """What runs while some weights keep changing. It takes them as inputs."""

    def __call__(self, *arguments: Any) -> Sequence[torch.Tensor]:
        if self._instead is not None:
            return self._instead(*arguments)
        if forward_ad._current_level >= 0:
            LOG.debug("%s stays in PyTorch on this call: an input may carry a tangent", self._name)
            return self._in_pytorch(*arguments)
        self._watch = self._watch or Watch(self._boundary.weights, arguments)
        version = self._watch.version_of(arguments)
        if (model := version.model) is None:
            prepared = self._prepare(version, arguments)
            if not isinstance(prepared, CompiledModel):
                return prepared(*arguments)
            model = prepared
        try:
            if any(self._differentiable) and torch.is_grad_enabled():
                compiled = partial(self._boundary.run, model)
                return Recomputed.apply(compiled, self._in_pytorch, self._differentiable, *arguments)
            return self._boundary.run(model, arguments)
        except InputError as error:
            LOG.debug("%s stays in PyTorch on this call: %s", self._name, str(error))
        return self._in_pytorch(
            *arguments
        )  # It has an answer for these sizes, or its own error for a bad index.

    def _prepare(self, version: Version, arguments: Sequence[Any]) -> Callable[..., Any]:
        if not version.has_settled:
            self._thawed = self._thawed or self._thaw(version.changed)
            return self._thawed
        if self._boundary.has_empty_axis(arguments):
            return self._in_pytorch
        # An import changes PyTorch's global flags, which Dynamo must not see as it traces in another thread.
        with compile_lock:
            return self._instead or version.model or self._build(version, arguments)

    def _build(self, version: Version, arguments: Sequence[Any]) -> Callable[..., Any]:
        result = self._load_or_compile(arguments)
        if isinstance(result, CompiledModel):
            result.threads = min(
                torch.get_num_threads(), len(host.allowed_cpus())
            )  # Dynamo guards the first.
            version.model = result
            return result
        if refused := {self._ops[name]: reason for name, reason in result.items() if name in self._ops}:
            self._instead = self._cut(self._frozen, refused)
        else:
            LOG.debug("%s stays in PyTorch: %s", self._name, *list(result.values())[:1])
            self._instead = self._in_pytorch
        return self._instead

    def _thaw(self, positions: set[int]) -> Callable[..., Any]:
        restless = [
            node for at, node in enumerate(self._graph.find_nodes(op="placeholder")) if at in positions
        ]
        LOG.debug("%s takes as inputs the weights that keep changing: %s", self._name, restless)
        return self._cut(self._frozen - set(restless), {})

    def _cut(self, frozen: set[fx.Node], refused: dict[fx.Node, str]) -> Callable[..., Any]:
        return partition(self._graph, nn.Module(), frozen, refused, partial(Part, self._cache))

    def _load_or_compile(self, arguments: Sequence[Any]) -> CompiledModel | Refusals:
        entry = self._cache.entry(
            self._boundary.description(), [arguments[at] for at in self._boundary.weights]
        )
        result = None if entry is None else self._cache.read(entry)
        source = "comes from the cache"
        if result is None:
            result, source = self._compile(arguments), "is compiled"
            if entry is not None:
                self._cache.write(entry, result)
        if isinstance(result, CompiledModel):
            LOG.debug("%s %s: %s", self._name, source, repr(result))
        return result

    def _compile(self, arguments: Sequence[Any]) -> CompiledModel | Refusals:
        require_compiler()
        from bridge.compiler import compile
        from bridge.frontend.pytorch import from_pytorch_quantized

        boundary = self._boundary
        try:
            with torch.inference_mode(False), torch.no_grad():
                model, examples = boundary.as_model(arguments), tuple(boundary.inputs(arguments))
                return compile(
                    from_pytorch_quantized(model, examples, dynamic_shapes=boundary.dynamic_shapes())
                )
        except (UnsupportedModelError, InputError) as error:
            failure = error
        with torch.no_grad(), torch.random.fork_rng([]):
            self._in_pytorch(
                *arguments
            )  # If these arguments are at fault, this raises, and nothing is concluded.
        if refusals := getattr(failure, "refusals", ()):
            return {layer if layer in self._ops else "": f"{op}: {reason}" for layer, op, reason in refusals}
        if not isinstance(failure.__cause__, BridgeError | None):
            raise failure  # A bug of ours, which must not pass for a slow model.
        return {"": str(failure)}
