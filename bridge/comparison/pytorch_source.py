"""A run of a PyTorch model on PyTorch's own kernels, with the tensors between its layers.

Capture notes on each node which dispatcher call of the model it stands for. A second, real run counts the
same calls. Where it has no value, because PyTorch failed before, the captured float ops supply one.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bridge.comparison.cuts import Cut, Trace, choose_cuts
from bridge.frontend.pytorch import capture_model, to_relax
from bridge.frontend.pytorch.capture import Capture
from bridge.frontend.pytorch.loading import as_module
from bridge.frontend.pytorch.recording import prepared
from bridge.frontend.pytorch.rules.quantization import to_float
from bridge.frontend.pytorch.tape import SourceOp, Tape
from bridge.frontend.pytorch.values import HALVES, widened
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.ir.graph import Graph
from bridge.runtime.arrays import to_numpy

decomposed = torch.ops.quantized_decomposed
_QUANTIZING = (decomposed.quantize_per_tensor.default, decomposed.quantize_per_channel.default)
_BFLOAT16_COARSENESS = 4
"""PyTorch rounds to 8 significant bits after each op of a layer, and each rounding can cost half a step."""


def trace_pytorch(model: Any, inputs: Any) -> Trace:
    if inputs is None:
        raise InputError("compare needs real inputs: a tensor, a tuple, or a dict by keyword")
    module = as_module(model)
    captured = capture_model(module, inputs)
    mod, became = to_relax(captured)
    graph, results = Graph(mod), _results_of_source_ops(captured)
    nodes = {var: node for node, var in became.items() if node in results and not isinstance(var, tuple)}
    ends = choose_cuts(graph, nodes)
    returned = captured.module.graph.output_node().args[0]
    wanted = {*returned, *(nodes[end.expr] for end in ends)}

    watcher = _Watcher({results[node] for node in wanted if node in results})
    real, failure = watcher.results, _run_for_real(module, captured, watcher)
    feed = [to_float(x.detach()).resolve_neg() for x in captured.call.inputs.values()]
    replay = _Replay(
        captured.module, {node: real[results[node]] for node in wanted if results.get(node) in real}, wanted
    )
    with torch.no_grad():
        outputs = replay.run(*feed)
    coarseness = _BFLOAT16_COARSENESS if watcher.met_bfloat16 else 1
    cuts = [
        Cut(end, main.layer, main.op, to_numpy(replay.kept[node]), node in replay.native, coarseness)
        for end, main in ends.items()
        for node in [nodes[end.expr]]
    ]
    precision = f", in bfloat16, so a step is {coarseness} times the usual" * watcher.met_bfloat16
    source = f"PyTorch {torch.__version__} (engine {torch.backends.quantized.engine}){precision}{failure}"
    return Trace(source, graph, list(map(to_numpy, feed)), cuts, list(map(to_numpy, outputs)))


def _results_of_source_ops(captured: Capture) -> dict[fx.Node, SourceOp]:
    """A call's result is its last node. If that node dequantizes, the codes that it reads count as the result too."""
    calls = [node for node in captured.module.graph.nodes if node.op == "call_function"]
    results = {node: key for key, node in {call.meta["source_op"]: call for call in calls}.items() if key[0]}
    for node in calls:
        if getattr(node.meta["val"], "dtype", None) in HALVES and node.args[0] in results:  # A 16-bit output.
            results[node] = results[node.args[0]]
    for node, key in list(results.items()):
        codes = node.all_input_nodes[0] if node.all_input_nodes else node
        if (
            "dequantize" in str(node.target)
            and codes.target in _QUANTIZING
            and codes.meta["source_op"] == key
        ):
            results[codes] = key
    return results


class _Watcher(TorchDispatchMode):
    def __init__(self, wanted: Collection[SourceOp]) -> None:
        super().__init__()
        self._wanted = wanted
        self._calls: Counter[str] = Counter()
        self.results: dict[SourceOp, list[torch.Tensor]] = {}
        self.met_bfloat16 = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, op: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        key = (str(op), self._calls[str(op)])
        self._calls[str(op)] += 1
        result = op(*args, **(kwargs or {}))
        self.met_bfloat16 |= getattr(result, "dtype", None) == torch.bfloat16
        if key in self._wanted:  # Copies, since a later op may write in place.
            self.results[key] = [
                leaf.clone() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)
            ]
        return result


def _run_for_real(module: nn.Module, captured: Capture, watcher: _Watcher) -> str:
    """Says why PyTorch stopped, if it did. All but the watcher is as in capture."""
    tape, call = Tape(), captured.call
    with prepared(module, call, tape) as ready:
        ready.original.keep_all()
        args, kwargs = call.split(call.on([x.detach().clone() for x in call.inputs.values()]))
        try:
            with watcher:
                ready.run(*args, **kwargs)
        except (RuntimeError, AssertionError, TypeError, IndexError) as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            cause = next((line for line in reversed(lines) if line.startswith("RuntimeError")), lines[0])
            where = f" at {tape.layer!r}" if tape.layer else ""
            return f", which cannot run this model: it stops{where} with {cause[:100]!r}"
    return ""


class _Replay(fx.Interpreter):
    """Runs the captured graph, with the real run's values in place of its own wherever there are any."""

    def __init__(
        self, module: fx.GraphModule, real: dict[fx.Node, list[torch.Tensor]], keep: set[fx.Node]
    ) -> None:
        super().__init__(module)
        self._real, self._keep = real, keep
        self.kept: dict[fx.Node, torch.Tensor] = {}
        self.native: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        value = self._real_value(node)
        if value is None:
            value = super().run_node(node)
        else:
            self.native.add(node)
        if node in self._keep:
            self.kept[node] = value
        return value

    def _real_value(self, node: fx.Node) -> torch.Tensor | None:
        like = node.meta.get("val")
        found = [
            tensor
            for tensor in self._real.get(node, ())
            if tensor.shape == like.shape and tensor.dtype != torch.bool
        ]
        if len(found) != 1:
            return None
        (value,) = found
        if value.is_quantized:
            value = value.int_repr() if node.target in _QUANTIZING else value.dequantize()
        elif node.target in _QUANTIZING and value.is_floating_point():  # A fake-quantizer's result.
            value = node.target(value, *self.fetch_args_kwargs_from_env(node)[0][1:])
        value = value if like.dtype in HALVES else widened(value)
        return value.contiguous() if value.dtype == like.dtype else None
