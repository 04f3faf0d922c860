"""Call a model under the recorder, on handles for its inputs."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import fx, nn
from torch._export.utils import _compiling_state_context

from bridge.frontend import IMPORTING
from bridge.frontend.pytorch import decoys
from bridge.frontend.pytorch.arguments import for_next_call, overwritten
from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.inputs import Call
from bridge.frontend.pytorch.layers import follow_layers
from bridge.frontend.pytorch.observers import freeze_observers
from bridge.frontend.pytorch.open_tensors import SYMBOLIC_NUMBERS
from bridge.frontend.pytorch.read_guard import ReadGuard
from bridge.frontend.pytorch.recorder import Recorder
from bridge.frontend.pytorch.refusals import Origin, failing_line
from bridge.frontend.pytorch.rules.open_numbers import as_tensor
from bridge.frontend.pytorch.rules.quantization import quantize_as, to_float
from bridge.frontend.pytorch.sealed import GlobalRandom, Sealed
from bridge.frontend.pytorch.snapshot import Snapshot
from bridge.frontend.pytorch.state import borrowed, roots
from bridge.frontend.pytorch.tape import ACTIVE, Tape
from bridge.frontend.pytorch.torchscript import is_script
from bridge.frontend.pytorch.values import HALVES, Value, quantization_of
from bridge.refusals import Refusal, refuse_all
from bridge.relay_ops.errors import InputError, cause_of
from bridge.relay_ops.sizes import OpenSizeError


class Prepared(NamedTuple):
    run: Callable[..., Any]
    original: Snapshot
    random: GlobalRandom


@contextmanager
def prepared(model: nn.Module, call: Call, tape: Tape) -> Iterator[Prepared]:
    """The model, ready to run for inference, with its observers frozen and its layers followed."""
    # PyTorch warns of each quantized tensor that we make, as deprecated.
    with IMPORTING, torch.no_grad(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        original, random = stack.enter_context(borrowed(model, call.arguments, tape))
        freeze_observers(model, tape)
        follow_layers(model, tape)
        stack.callback(ACTIVE.reset, ACTIVE.set(tape))
        # The frame's open tensors lead back to the tape through C++, where the collector cannot see the cycle.
        stack.callback(setattr, tape, "caller", None)
        # Above autograd, PyTorch would break ops such as linear into pieces before a mode saw them.
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        # A transformer layer's test for its fast path fails on quantized layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # Only then can a part of the model be under torch.compile.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not any(map(is_script, model.modules())):  # TorchScript will not run during an export.
            # Libraries skip their value-dependent shortcuts when they are being exported.
            stack.enter_context(_compiling_state_context())
        # An exported module's hooks insist on its own mix of positional and keyword arguments.
        yield Prepared(model.forward if hasattr(model, "_in_spec") else model, original, random)


class Outputs(NamedTuple):
    values: list[Value]
    structure: Any
    """How the model nests them, in the notation of `bridge.runtime.formats.structure`."""

    @property
    def nodes(self) -> set[fx.Node]:
        return ancestors(value.node for value in self.values)


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes and all that they depend on."""
    seen, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return seen


class Repeatable(Protocol):
    """A call that can be made again on the same tape."""

    tape: Tape
    random: GlobalRandom

    def call(self, decoy: int) -> Outputs: ...

    def rewind(self) -> None: ...


def checked_call(recording: Repeatable, call: Call) -> Outputs:
    """The first on a tape. Raises for all that it cannot convert."""
    tape = recording.tape
    recording.random.start(False)
    try:
        outputs = recording.call(decoys.TRUE)
    except Exception as error:
        if isinstance(error, OpenSizeError) and not tape.refusals:  # It came between two ops.
            tape.refuse(str(error), Origin(tape.layer, "a size in Python", failing_line(error)))
        refuse_all([*_refused_nodes(set(tape.graph.nodes)), *tape.all_refusals] if tape.refusals else [])
        shapes = ", ".join(f"{name}: {x.dtype} {list(x.shape)}" for name, x in call.inputs.items())
        # TorchScript puts its own traceback first.
        cause = str(error).strip().splitlines()[-1] if "TorchScript" in str(error) else cause_of(error)
        where = f" in layer {tape.layer!r}" if tape.layer else ""
        raise InputError(f"the model fails{where} on its inputs ({shapes}): {cause}") from error
    refuse_unconverted(outputs.nodes if isinstance(recording, Recording) else (), tape.all_refusals)
    return outputs


def refuse_unconverted(nodes: Iterable[fx.Node], others: Iterable[Refusal] = ()) -> None:
    refuse_all([*_refused_nodes(nodes), *others])


def _refused_nodes(nodes: Iterable[fx.Node]) -> list[Refusal]:
    """One refusal for each op that the model called, even if it has several refused results."""
    refused = (node.meta for node in sorted(nodes) if "refusal" in node.meta)
    return [refusal for refusal, _ in dict.fromkeys((meta["refusal"], meta["source_op"]) for meta in refused)]


class Recording:
    """Records successive calls of a model on one tape."""

    def __init__(self, model: nn.Module, call: Call, tape: Tape, ready: Prepared) -> None:
        self.tape, self.random, self._model, self._run = tape, ready.random, model, ready.run
        self._take(call)
        self.overwritten: set[str] = set()
        """The arguments that the last call wrote to."""
        self.unknown_outputs: list[Any] = []
        """Those of its outputs that are neither tensors nor supported containers."""
        self.returned: set[int] = set()
        """The `id` of each list and dict among them."""
        self._arguments = dict(call.arguments)
        """The arguments as the last call left them."""
        self._is_first = True
        self._original, self._snapshots = ready.original, WeakSet([ready.original])
        self.start = self.snapshot()
        given = {id(x) for x in call.inputs.values()}
        paths = (location.path for location in self.start.find(lambda held: id(held) in given))
        self.input_paths = {path for path in paths if path[0][1] != "self"}
        """Where the arguments' containers hold inputs."""

    def _take(self, call: Call) -> None:
        self.example, shapes = call, self.tape.recorded.axes.shapes
        self.inputs = [
            self.tape.input(
                name,
                to_float(x.detach()).resolve_neg().clone(memory_format=torch.contiguous_format),
                extents=shapes.get(name, ()),
            )
            for name, x in call.inputs.items()
        ]

    def restart(self, call: Call, axes: OpenAxes) -> None:
        """Record the next call in a graph of its own."""
        self.tape.restart(axes)
        self._take(call)
        self._is_first = False

    def snapshot(self, *, copies: bool = True) -> Snapshot:
        """Snapshot the model and its arguments. Tensors are copied into it before later calls write them."""
        snapshot = Snapshot(roots(self._model, self._arguments), copies=copies, like=self._original)
        if copies:
            self._snapshots.add(snapshot)
        return snapshot

    def rewind(self) -> None:
        """Restore the model to its state before the first call."""
        self.start.restore()
        self.tape.memory.clear()
        self._is_first = True

    def call(self, decoy: int, install: Callable[[], None] | None = None) -> Outputs:
        """`install` may put handles into the model first."""
        tape, call = self.tape, self.example
        tape.layer, tape.caller = "", sys._getframe()
        with ReadGuard(tape, self._before_write), Recorder(tape, self._before_write, decoy):
            if install is not None:
                install()
            handles = [
                quantize_as(tape.handle(value), quantization_of(x))
                if x.is_quantized
                else tape.handle(value, dtype=x.dtype)
                for value, x in zip(self.inputs, call.inputs.values(), strict=True)
            ]
            traced = [handle for handle in handles if handle.numel()]
            for handle in traced:
                decoys.fill(tape, handle, decoy)
            given = {id(handle): tape.value(handle).number for handle in traced}
            fresh = call.on(handles)
            self._arguments |= (
                fresh if self._is_first else for_next_call(self._arguments, fresh, self.returned)
            )
            self._is_first = False
            args, kwargs = call.split(self._arguments)
            with tape.asked_by(model=True):
                result = self._run(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        self.returned, self.unknown_outputs = set(), []
        structure = self._flatten(result, tensors)
        unchanged = [x for x in handles if not x.numel() or tape.value(x).number == given.get(id(x))]
        self.overwritten = overwritten(call, self._arguments, unchanged, self.returned)
        values = [tape.cast(tape.value(x), x.dtype) if x.dtype in HALVES else tape.value(x) for x in tensors]
        return Outputs(values, structure)

    def _before_write(self, tensor: torch.Tensor) -> None:
        for snapshot in self._snapshots:
            snapshot.keep(tensor)

    def _flatten(self, result: Any, tensors: list[torch.Tensor]) -> Any:
        if result is None:
            return None
        if isinstance(result, Sealed):
            result._refuse()
        if isinstance(result, SYMBOLIC_NUMBERS):
            with Recorder(self.tape, self._before_write, decoys.TRUE):
                result = as_tensor(result)
        if isinstance(result, torch.Tensor | bool | int | float):
            tensors.append(result if isinstance(result, torch.Tensor) else torch.as_tensor(result))
            return len(tensors) - 1
        if isinstance(result, list | dict):
            self.returned.add(id(result))
        fields = getattr(result, "__match_args__", None) if isinstance(result, tuple) else None
        if dataclasses.is_dataclass(result):
            fields = [field.name for field in dataclasses.fields(result)]
        if isinstance(result, Mapping) and all(isinstance(key, str) for key in result):
            parts = {key: self._flatten(value, tensors) for key, value in result.items()}
            if result and all(getattr(result, key, result) is result[key] for key in result):
                return {"record": parts | {field: None for field in fields or () if field not in parts}}
            return {"dict": parts}
        if fields:
            return {"namedtuple": {field: self._flatten(getattr(result, field), tensors) for field in fields}}
        if isinstance(result, tuple | list):
            kind = "list" if isinstance(result, list) else "tuple"
            return {kind: [self._flatten(item, tensors) for item in result]}
        self.unknown_outputs.append(result)
        return None
