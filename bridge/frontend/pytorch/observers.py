"""Make a model that is prepared for quantization, but not converted, compute its quantized results."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from bridge.frontend.pytorch.refusals import Origin
from bridge.frontend.pytorch.rules.quantization import fake_quantize, fake_quantize_dynamically
from bridge.frontend.pytorch.tape import Tape
from bridge.frontend.pytorch.values import CODE_DTYPES
from bridge.relay_ops.errors import UnsupportedModelError

_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd)
Quantizer = Callable[[torch.Tensor], torch.Tensor]


def freeze_observers(model: nn.Module, tape: Tape) -> None:
    """In a borrowed model, make each observer and fake-quantizer a fixed quantize and dequantize."""
    qconfigs = _weight_qconfigs(model)
    nested = {inner for module in model.modules() if _is_observer(module) for inner in module.children()}
    for path, module in model.named_modules():
        try:
            if _is_observer(module) and module not in nested:
                vars(module)["forward"] = _frozen(module)
            elif module in qconfigs:
                observer = qconfigs[module].weight()
                observer(module.weight.detach())
                vars(module)["forward"] = partial(_with_weight, module, module.forward, _frozen(observer))
        except UnsupportedModelError as error:
            origin = Origin(path, type(module).__name__)
            forward = (lambda x: x) if _is_observer(module) else module.forward
            vars(module)["forward"] = partial(_refuse_if_called, tape, origin, str(error), forward)


def _refuse_if_called(
    tape: Tape, origin: Origin, reason: str, forward: Callable[..., Any], *args: Any
) -> Any:
    """Refuse an observer only if it runs, since it may be on a branch that only training takes."""
    tape.refuse(reason, origin)
    return forward(*args)


def _is_observer(module: nn.Module) -> bool:
    """Duck-typed, because torch.ao, torchao and users all define their own observer classes."""
    return hasattr(type(module), "calculate_qparams")


def _weight_qconfigs(model: nn.Module) -> dict[nn.Module, Any]:
    """The layers whose weights `convert` would observe itself."""
    found: dict[nn.Module, Any] = {}
    for module in model.modules():
        if isinstance(module, fx.GraphModule) and "_observed_graph_module_attrs" in module.meta:
            by_name = module.meta["_observed_graph_module_attrs"].node_name_to_qconfig
            calls = module.graph.find_nodes(op="call_module")
            found |= {module.get_submodule(node.target): by_name.get(node.name) for node in calls}
        elif hasattr(module, "activation_post_process"):
            found.setdefault(module, getattr(module, "qconfig", None))
    # The first child of a fused module has its weights.
    layers = {
        module[0] if isinstance(module, nn.Sequential) else module: qconfig
        for module, qconfig in found.items()
    }
    return {
        layer: qconfig
        for layer, qconfig in layers.items()
        if qconfig and isinstance(layer, _WEIGHTED) and not hasattr(layer, "weight_fake_quant")
    }


def _with_weight(
    layer: nn.Module, forward: Callable[..., Any], quantize: Quantizer, /, *args: Any, **kwargs: Any
) -> Any:
    attributes = vars(layer)  # An instance attribute shadows a parameter of the same name.
    before = dict(attributes)
    attributes["weight"] = quantize(layer.weight)
    try:
        return forward(*args, **kwargs)
    finally:
        del attributes["weight"]
        attributes.update(before)


def _frozen(module: nn.Module) -> Quantizer:
    observer = getattr(module, "activation_post_process", module)
    if observer.dtype == torch.float32:
        return lambda x: x
    if observer.dtype == torch.float16:
        raise UnsupportedModelError("float16 quantization is not supported; quantize to 8 bits")
    dtype = CODE_DTYPES.get(observer.dtype, observer.dtype)
    if getattr(observer, "is_dynamic", False):
        low, high = (observer.quant_min, observer.quant_max) if observer.quant_max else (0, 255)
        return partial(fake_quantize_dynamically, dtype=dtype, low=low, high=high)
    if getattr(observer, "qscheme", None) is None:  # A placeholder, which only passes a dtype on.
        return lambda x: x
    if not _has_parameters(module, observer):
        raise UnsupportedModelError("this observer has seen no data; run the model on real inputs first")
    axis = getattr(observer, "ch_axis", None)
    scale, zero_point = _parameters(module, observer, axis)
    low, high = observer.quant_min, observer.quant_max
    return partial(fake_quantize, scale=scale, zero_point=zero_point, axis=axis, low=low, high=high)


def _has_parameters(module: nn.Module, observer: nn.Module) -> bool:
    least, most = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
    if least is None or most is None or (least.numel() > 0 and not (least > most).any()):
        return True
    return module is not observer and bool((module.scale != 1).any())  # Set by hand, or learned.


def _parameters(
    module: nn.Module, observer: nn.Module, axis: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    module = copy.deepcopy(module)
    if not hasattr(module, "fake_quant_enabled"):
        return module.calculate_qparams()
    # A fused fake-quantizer chooses its parameters as it runs, and not as calculate_qparams does.
    module.disable_observer()
    module.enable_fake_quant()
    channels = max(module.scale.numel(), getattr(observer, "min_val", module.scale).numel())
    module(torch.zeros([1] * max(axis or 0, 0) + [channels, 1]))
    return module.scale.detach(), module.zero_point.detach().round()
