"""A compiled model, ready to call."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from bridge.relay_ops.errors import ArtifactError, InputError
from bridge.runtime import arrays, timing
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import Manifest, TensorSpec
from bridge.runtime.formats.structure import assembler
from bridge.runtime.library import BAD_VALUE, load_library
from bridge.runtime.signature import Signature, call_problem
from bridge.runtime.threads import run_on, thread_count


class CompiledModel:
    """Call it as its source was called, or with flat inputs. Calls from several threads are safe."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact = artifact
        self.manifest: Manifest = artifact.manifest
        self._threads = thread_count(threads)
        self._ports = [arrays.Port(spec) for spec in self.inputs]
        self._assemble = assembler(self.manifest.structure, len(self.outputs))
        arguments = self.manifest.arguments
        self._signature = (
            None if arguments is None else Signature(arguments, [spec.name for spec in self.inputs])
        )
        self._card = tvm.cuda() if self.manifest.cuda_arch else None
        self._library: tvm.runtime.Module | None = None
        self._loading = threading.Lock()
        # A virtual machine runs one call at a time, so each call in flight takes one from here.
        self._idle: list[Callable[..., Any]] = []

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.outputs

    @property
    def threads(self) -> int:
        """How many threads one call uses. Setting None restores the default."""
        return self._threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._threads = thread_count(count)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if named or len(args) != len(self._ports) or self._signature is not None:
            args = self._in_order(args, named)
        return self._assemble(self.run_flat(args))

    def run_flat(self, values: Sequence[Any], main: Callable[..., Any] | None = None) -> list[Any]:
        """One array for each of `outputs`, from one for each of `inputs`."""
        card = self._card
        try:
            function = main or self._idle.pop()
        except IndexError:
            function = self.new_machine()["main"]
        try:
            if card is None:
                arguments = list(map(arrays.Port.on_host, self._ports, values))
                result = run_on(self._threads, function, arguments)
            else:
                pairs = zip(self._ports, values, strict=True)
                arguments = [port.on_card(value, card) for port, value in pairs]
                result = function(*arguments)
                card.sync()
        except BAD_VALUE as error:
            raise InputError(str(error).strip().splitlines()[-1]) from None
        finally:
            if main is None:
                self._idle.append(function)

        flat = list(result) if type(result) is tvm_ffi.Array else [result]
        given = values[0] if values else np.empty(0)
        if card is not None and not arrays.is_on_card(given):
            flat = [tensor.copyto(tvm.cpu()) for tensor in flat]
        return list(map(arrays.converter(given), flat))

    def new_machine(self) -> VirtualMachine:
        """A TVM virtual machine of the caller's own. The first checks this computer and loads the code."""
        with self._loading:
            if self._library is None:
                self._library = load_library(self._artifact)
        return VirtualMachine(self._library, self._card or tvm.cpu())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact. If that fails, an earlier file at `path` stays as it was."""
        self._artifact.write(path)

    def benchmark(self, inputs: Any = None, *, seconds: float = 1.0, warmup: float = 0.2) -> timing.Timing:
        """Time whole calls for about `seconds`, after `warmup` seconds.

        `inputs` is an array, a tuple or a dict. The default is seeded random data.
        """
        if inputs is None:
            values = self.resident([timing.filled(spec, "random") for spec in self.inputs])
        elif isinstance(inputs, Mapping):
            values = self._in_order((), inputs)
        else:
            values = self._in_order(inputs if isinstance(inputs, tuple | list) else (inputs,), {})
        return timing.interleave([lambda: self(*values)], seconds, warmup)[0]

    def resident(self, values: Sequence[np.ndarray]) -> Sequence[Any]:
        """The inputs where the model computes, so that timing a call leaves out copies to a card."""
        if self._card is None:
            return values
        self._load()
        return [port.on_card(value, self._card) for port, value in zip(self._ports, values, strict=True)]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<CompiledModel ({inputs}) -> ({outputs}) for {self.manifest.target!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._artifact.members(), self._threads)

    def _load(self) -> None:
        if self._library is None:
            self._idle.append(self.new_machine()["main"])

    def _in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        if self._signature is not None and self._signature.fits(args, named):
            return tuple(self._signature.flatten(args, named))
        names = [spec.name for spec in self.inputs]
        if problem := call_problem(names, names, len(args), named, "input"):
            raise InputError(f"{problem}. The model takes {', '.join(map(str, self.inputs)) or 'none'}.")
        return (*args, *[named[name] for name in names[len(args) :]])


def _unpickle(members: dict[str, bytes], threads: int) -> CompiledModel:
    """The one name that a pickle holds, so it must not move. The rest is in the artifact's own format."""
    try:
        return CompiledModel(Artifact.from_members(members), threads)
    except ArtifactError as error:
        raise ArtifactError(f"Cannot load a pickled model: {error}.") from None


def load(path: str | os.PathLike[str], threads: int | None = None) -> CompiledModel:
    """Load an artifact, after checking that it is whole and that this machine can run it.

    An artifact holds machine code: load only those that you trust.
    """
    model = CompiledModel(Artifact.read(path), threads)
    model._load()
    return model
