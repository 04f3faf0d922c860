"""A compiled model, ready to call."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from bridge.relay_ops.errors import ArtifactError, InputError
from bridge.runtime import arrays, timing
from bridge.runtime.card import CardEngine
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import Manifest, TensorSpec
from bridge.runtime.formats.structure import assembler
from bridge.runtime.library import best_build
from bridge.runtime.native import NativeEngine, NativeSession
from bridge.runtime.signature import Signature, call_problem
from bridge.runtime.threads import thread_count

if TYPE_CHECKING:
    from tvm.runtime.vm import VirtualMachine

    from bridge.runtime.virtual_machine import VmEngine

_NO_INPUT = np.empty(0)


class CompiledModel:
    """Call it as its source was called, or with flat inputs. Calls from several threads are safe."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact = artifact
        self.manifest: Manifest = artifact.manifest.led_by(best_build(artifact.manifest) or 0)
        """Its own target is the one that this machine runs."""
        self._threads = thread_count(threads)
        self._assemble = assembler(self.manifest.structure, len(self.outputs))
        arguments = self.manifest.arguments
        self._signature = (
            None if arguments is None else Signature(arguments, [spec.name for spec in self.inputs])
        )
        # No lock guards these, since a fork could leave it held. Threads that race load twice, and one is kept.
        self._engine: NativeEngine | VmEngine | None = None
        self._vm: VmEngine | None = None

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
        self._refuse_state()
        if named or len(args) != len(self.manifest.inputs) or self._signature is not None:
            args = self._in_order(args, named)
        return self._assemble(self.run_flat(args))

    def run_flat(self, values: Sequence[Any], main: Callable[..., Any] | None = None) -> list[Any]:
        """One array for each of `outputs`, from one for each of `inputs`."""
        self._refuse_state()
        if main is None:
            flat = (self._engine or self._load()).run(values, self._threads)
        else:
            flat = self._in_tvm().run(values, self._threads, main)
        return self._like(values, flat)

    def session(self) -> "Session":
        """A stream of calls with state of its own, which starts as the source's was at import."""
        if not self.manifest.phases:
            return Session(self, None)
        engine = self._load()
        assert isinstance(engine, NativeEngine)
        return Session(self, NativeSession(engine, self.outputs))

    def _first_call(self, values: Sequence[Any]) -> Callable[[], Any]:
        """A call with flat inputs that can be timed again and again. With state, it is the first of a session.

        On a card, it ends when the card has finished.
        """
        session = self.session()
        engine = self._load() if self.manifest.cuda_code else None
        if not self.manifest.phases and engine is None:
            return functools.partial(self, *values)

        def call() -> Any:
            session.reset()
            result = session(*values)
            if isinstance(engine, CardEngine):
                engine.finish()
            return result

        return call

    def _refuse_state(self) -> None:
        if self.manifest.phases:
            raise InputError(
                "This model keeps state from one call to the next. Make a session with its session(), and call that."
            )

    @staticmethod
    def _like(values: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """As the same kind of array as the inputs."""
        return list(map(arrays.converter(values[0] if values else _NO_INPUT), outputs))

    def new_machine(self) -> "VirtualMachine":
        """A TVM virtual machine of the caller's own. The first checks this computer and loads the code."""
        return self._in_tvm().new_machine()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact. If that fails, an earlier file at `path` stays as it was."""
        self._artifact.write(path)

    def benchmark(self, inputs: Any = None, *, seconds: float = 1.0, warmup: float = 0.2) -> timing.Timing:
        """Time whole calls for about `seconds`, after `warmup` seconds.

        `inputs` is an array, a tuple or a dict. The default is seeded random data. With state, each call is the
        first of a session.
        """
        if inputs is None:
            values = self.resident([timing.filled(spec, "random") for spec in self.inputs])
        elif isinstance(inputs, Mapping):
            values = self._in_order((), inputs)
        else:
            values = self._in_order(inputs if isinstance(inputs, tuple | list) else (inputs,), {})
        return timing.interleave([self._first_call(values)], seconds, warmup)[0]

    def resident(self, values: Sequence[np.ndarray]) -> Sequence[Any]:
        """The inputs where the model computes, so that timing a call leaves out copies to a card."""
        return self._load().resident(values) if self.manifest.cuda_arch else values

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<CompiledModel ({inputs}) -> ({outputs}) for {self.manifest.target!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._artifact.members(), self._threads)

    def _load(self) -> "NativeEngine | VmEngine":
        if self._engine is None:
            manifest = self._artifact.manifest
            if manifest.cuda_code:
                self._engine = engine = CardEngine(self._artifact)
                self.manifest = manifest.led_by(engine.build)
            elif manifest.cuda_arch or manifest.format_version == 1:
                self._engine = self._in_tvm()
            else:
                self._engine = NativeEngine(self._artifact)
        return self._engine

    def _in_tvm(self) -> "VmEngine":
        if self._vm is None:
            try:
                from bridge.runtime.virtual_machine import VmEngine
            except ImportError as error:
                raise ArtifactError(
                    f"This needs TVM {self.manifest.tvm_version}, which cannot be imported ({error}). Install it. "
                    "A model that this release compiles runs without it."
                ) from error
            self._vm = VmEngine(self._artifact)
        return self._vm

    def _in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        if self._signature is not None and self._signature.fits(args, named):
            return tuple(self._signature.flatten(args, named))
        names = [spec.name for spec in self.inputs]
        if problem := call_problem(names, names, len(args), named, "input"):
            raise InputError(f"{problem}. The model takes {', '.join(map(str, self.inputs)) or 'none'}.")
        return (*args, *[named[name] for name in names[len(args) :]])


class Session:
    """Call it as the source model was called, without the arguments that held its state.

    Sessions share their model's weights and nothing else, so each can run on a thread of its own.
    """

    def __init__(self, model: CompiledModel, state: NativeSession | None) -> None:
        self._model, self._state = model, state

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """If the call fails, the state stays as it was."""
        return self._model._assemble(self.run_flat(self._model._in_order(args, named)))

    def run_flat(self, values: Sequence[Any]) -> list[Any]:
        """One array for each of the model's `outputs`, from one for each of its `inputs`."""
        if self._state is None:
            return self._model.run_flat(values)
        return self._model._like(values, self._state.run(values, self._model.threads))

    def reset(self) -> None:
        """Go back to the state that the model was imported with. The memory is kept for the next stream."""
        if self._state is not None:
            self._state.reset()

    def __reduce__(self) -> NoReturn:
        raise InputError("A session cannot be copied or pickled. Keep its model, and make its calls again.")


def _unpickle(members: dict[str, bytes], threads: int) -> CompiledModel:
    """The one name that a pickle holds, so it must not move. The rest is in the artifact's own format."""
    try:
        return CompiledModel(Artifact.from_members(members), threads)
    except ArtifactError as error:
        raise ArtifactError(f"Cannot load a pickled model: {str(error).removesuffix('.')}.") from None


def load(path: str | os.PathLike[str], threads: int | None = None) -> CompiledModel:
    """Load an artifact, after checking that it is whole and that this machine can run it.

    An artifact holds machine code: load only those that you trust.
    """
    model = CompiledModel(Artifact.read(path), threads)
    model._load()
    return model
