"""Track the path of the running module in `Tape.layer`, so that each op is attributed to its layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx, nn
from torch.ao.nn.intrinsic import _FusedModule

from bridge.frontend.pytorch import torchscript
from bridge.frontend.pytorch.tape import ACTIVE, Tape

_OBSERVERS = (
    "activation_post_process",
    "weight_fake_quant",
    "activation_fake_quantizer",
    "weight_fake_quantizer",
)


def follow_layers(model: nn.Module, tape: Tape) -> None:
    """Replaces each module's `forward`, so call it inside `state.borrowed`, which undoes that."""
    inside_scripts: set[nn.Module] = set()
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if module in inside_scripts:
            continue
        if torchscript.is_script(module):
            inside_scripts.update(module.modules())
            forward = torchscript.with_markers(module, path)
        elif isinstance(module, fx.GraphModule):
            forward = partial(_Interpreter(module, path, tape).call, inspect.signature(module.forward))
        else:
            forward = module.forward
        followed = partial(_in_layer, tape, _layer_of(modules, path), forward)
        vars(module)["forward"] = partial(_by_thread, tape, followed, module.forward)


def _by_thread(
    tape: Tape, followed: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Only the importing thread is tracked; another may be running the model at the same time."""
    return (followed if ACTIVE.get(None) is tape else own)(*args, **kwargs)


def _layer_of(modules: dict[str, nn.Module], path: str) -> str:
    """Observers and the parts of a fused module count as the layer that holds them, as after `convert`."""
    parent, _, name = path.rpartition(".")
    return parent if name in _OBSERVERS or isinstance(modules[parent], _FusedModule) else path


def _in_layer(tape: Tape, path: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, tape.layer = tape.layer, path
    result = function(*args, **kwargs)
    tape.layer = outer  # Skipped on an exception, so that the error can name the failing layer.
    return result


class _Interpreter(fx.Interpreter):
    """Takes layer paths from node metadata, because tracing has flattened the modules into functions."""

    def __init__(self, module: fx.GraphModule, path: str, tape: Tape) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._path, self._tape = path, tape

    def call(self, signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.run(*bound.args, *([bound.kwargs] if bound.kwargs else []))

    def run_node(self, node: fx.Node) -> Any:
        stack = list(node.meta.get("nn_module_stack", {}).values())
        inner = node.meta.get("custom", {}).get("layer") or (stack[-1][0] if stack else "")
        inner = inner.removeprefix("L['self']").removeprefix(".") or node.name
        path = f"{self._path}.{inner}" if self._path else inner
        return _in_layer(self._tape, path, super().run_node, node)
