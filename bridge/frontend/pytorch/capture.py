"""Turn one run of any PyTorch model into a graph of float ops between quantize and dequantize."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch._export.utils import _compiling_state_context

from bridge.frontend.pytorch.inputs import Call
from bridge.frontend.pytorch.layers import follow_layers
from bridge.frontend.pytorch.observers import freeze_observers
from bridge.frontend.pytorch.primitives import DEQUANTIZING
from bridge.frontend.pytorch.read_guard import ReadGuard
from bridge.frontend.pytorch.recorder import Recorder
from bridge.frontend.pytorch.refusals import refuse_all
from bridge.frontend.pytorch.rules.quantization import quantize_as, to_float
from bridge.frontend.pytorch.state import State, borrowed
from bridge.frontend.pytorch.tape import ACTIVE, Tape
from bridge.frontend.pytorch.torchscript import is_script
from bridge.frontend.pytorch.values import quantization_of
from relay_ops.errors import InputError, UnsupportedModelError


@dataclasses.dataclass(frozen=True)
class Capture:
    module: fx.GraphModule
    """Takes the call's inputs, and returns a flat tuple."""
    call: Call
    structure: Any
    """How the model nests its outputs, in the form of the "bridge.outputs" attribute."""


def capture(model: nn.Module, call: Call) -> Capture:
    tape = Tape()
    outputs: list[torch.Tensor] = []
    with prepared(model, tape) as run:
        structure = _flatten(_run_recorded(run, call, tape, State(model)), outputs)
        tape.graph.output(tuple(tape.value(each).node for each in outputs))
    tape.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    refuse_all([*_refused_nodes(tape), *tape.refusals])
    if not outputs:
        raise UnsupportedModelError("the model returns no tensor")
    if not any(node.target in DEQUANTIZING for node in tape.graph.nodes):
        raise UnsupportedModelError(
            "nothing in this model is quantized to integers; quantize it first, with torchao's convert_pt2e "
            "or with torch.ao.quantization's convert, convert_fx or quantize_dynamic(dtype=torch.qint8)"
        )
    return Capture(fx.GraphModule(tape.constants, tape.graph), call, structure)


@contextmanager
def prepared(model: nn.Module, tape: Tape) -> Iterator[Callable[..., Any]]:
    """A function that runs the model for inference, with its observers frozen and its layers followed."""
    # PyTorch warns of each quantized tensor that we make, as deprecated.
    with borrowed(model), torch.no_grad(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        freeze_observers(model, tape.refusals)
        follow_layers(model, tape)
        stack.callback(ACTIVE.reset, ACTIVE.set(tape))
        # Above autograd, PyTorch would break ops such as linear into pieces before a mode saw them.
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        if "torch._dynamo" in sys.modules:  # Only then can a part of the model be under torch.compile.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not any(map(is_script, model.modules())):  # TorchScript will not run during an export.
            # Libraries skip their value-dependent shortcuts when they are being exported.
            stack.enter_context(_compiling_state_context())
        # An exported module's hooks insist on its own mix of positional and keyword arguments.
        yield model.forward if hasattr(model, "_in_spec") else model


def _run_recorded(run: Callable[..., Any], call: Call, tape: Tape, state: State) -> Any:
    examples = call.inputs
    inputs = [
        tape.handle(tape.input(name, to_float(x.detach()).contiguous())) for name, x in examples.items()
    ]
    try:
        with ReadGuard(tape), Recorder(tape, state):
            for index, example in enumerate(examples.values()):
                if example.is_quantized:
                    inputs[index] = quantize_as(inputs[index], quantization_of(example))
            args, kwargs = call.with_inputs(inputs)
            result = run(*args, **kwargs)
    except Exception as error:
        refuse_all([*_refused_nodes(tape), *tape.refusals] if tape.refusals else [])
        shapes = ", ".join(f"{name}: {x.dtype} {list(x.shape)}" for name, x in call.inputs.items())
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        where = f" in layer {tape.layer!r}" if tape.layer else ""
        raise InputError(f"the model fails{where} on its inputs ({shapes}): {cause}") from error
    tape.refusals += state.refusals(tape.varies)
    return result


def _refused_nodes(tape: Tape) -> list[Any]:
    return [node.meta["refusal"] for node in tape.graph.nodes if "refusal" in node.meta]


def _flatten(result: Any, outputs: list[torch.Tensor]) -> Any:
    if result is None:
        return None
    if isinstance(result, torch.Tensor | bool | int | float):
        outputs.append(torch.as_tensor(result))
        return len(outputs) - 1
    if isinstance(result, Mapping) and all(isinstance(key, str) for key in result):
        return {"dict": {key: _flatten(value, outputs) for key, value in result.items()}}
    fields = getattr(result, "__match_args__", None) if isinstance(result, tuple) else None
    if dataclasses.is_dataclass(result):
        fields = [each.name for each in dataclasses.fields(result)]
    if fields:
        return {"namedtuple": {field: _flatten(getattr(result, field), outputs) for field in fields}}
    if isinstance(result, tuple | list):
        return {"list" if isinstance(result, list) else "tuple": [_flatten(each, outputs) for each in result]}
    raise UnsupportedModelError(
        f"the model returns a {type(result).__name__}; return tensors, in tuples, lists or dicts "
        "with text keys (for a transformers model, pass use_cache=False)"
    )
