"""Run and time artifacts inside TVM's runtime, on this machine or on one from an RPC pool."""

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from bridge.relay_ops.errors import BridgeError, InputError, TargetError
from bridge.runtime.arrays import Port
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import Manifest
from bridge.runtime.pool import Pool
from bridge.runtime.threads import thread_count
from bridge.runtime.timing import Timing
from bridge.runtime.tvm_threads import run_on
from bridge.runtime.virtual_machine import BAD_VALUE, VmEngine
from bridge.targets import host

_BIG_CORES = 1  # TVM's default affinity.
_ROUNDS, _SHORTEST_CALL = 5, 1e-6


class Machine:
    """A server stays borrowed until `close`."""

    def __init__(self, pool: Pool | None, threads: int | None, seconds: float | None = None) -> None:
        self.pool, self._session = pool, pool.borrow(seconds) if pool else None
        self._loaded: list[tuple[VirtualMachine, tvm.runtime.Device]] = []
        if self._session is None:
            self.threads = thread_count(threads)
            return
        with self._reporting():
            self._session.get_function("runtime.config_threadpool")(_BIG_CORES, threads or 0)
            self.threads = int(self._session.get_function("runtime.NumThreads")())
        if threads not in (None, self.threads):
            warnings.warn(
                f"Using {self.threads} threads, not {threads}: start {pool} with TVM_NUM_THREADS={threads}.",
                stacklevel=2,
            )

    def close(self) -> None:
        self._loaded.clear()
        if self._session is not None:
            self._session = None
            gc.collect()  # TVM ends a session only when its last handle goes.

    def load(self, artifact: Artifact, values: Sequence[Any]) -> int:
        """Put a model and its inputs in place. Returns its number."""
        manifest, session = artifact.manifest, self._session
        if manifest.phases:
            raise TargetError(
                "A model that keeps state does not run over RPC. Run tvmc on that machine itself."
            )
        arrays = [Port(spec).as_numpy(value) for spec, value in zip(manifest.inputs, values, strict=True)]
        with self._reporting():
            device = (session or tvm).cuda() if manifest.cuda_arch else (session or tvm).cpu()
            if session is None:
                machine = VmEngine(artifact).new_machine()
            else:
                self._check_server(manifest, device)
                machine = VirtualMachine(self._upload(artifact), device)
            machine.set_input("main", *(tvm.runtime.tensor(array, device) for array in arrays))
        self._loaded.append((machine, device))
        return len(self._loaded) - 1

    def _upload(self, artifact: Artifact) -> tvm.runtime.Module:
        """A server does not say which architecture it has, but its loader refuses the other's code."""

        def load(architecture: str) -> tvm.runtime.Module:
            assert self._session is not None
            name = f"model{len(self._loaded)}-{architecture}.so"
            self._session.upload(bytearray().join(artifact.library_chunks(architecture)), name)
            return self._session.load_module(name)

        *earlier, last = artifact.manifest.architectures
        for architecture in earlier:
            with contextlib.suppress(RuntimeError):
                return load(architecture)
        return load(last)

    def outputs(self, number: int) -> list[np.ndarray]:
        machine, _ = self._loaded[number]
        self._call(machine.invoke_stateful)
        with self._reporting():
            found = machine.get_outputs("main")
            return [tensor.numpy() for tensor in (found if isinstance(found, tuple) else [found])]

    def time(self, number: int, repeat: int, calls: int = 1) -> list[float]:
        """After one untimed call, `repeat` means of `calls` calls, in seconds by the machine's own clock."""
        machine, device = self._loaded[number]
        with self._reporting():
            evaluator = machine.time_evaluator("invoke_stateful", device, number=calls, repeat=repeat)
        return list(self._call(evaluator).results)

    def interleave(self, seconds: float, warmup: float) -> list[Timing]:
        """Time each loaded model for about `seconds` in all, in turns."""
        numbers = range(len(self._loaded))
        rates = [1 / max(min(self.time(number, 2)), _SHORTEST_CALL) for number in numbers]
        durations: list[list[float]] = [[] for _ in numbers]
        for number, rate in enumerate(rates):
            self.time(number, 1, math.ceil(warmup * rate))
        for _ in range(_ROUNDS):
            for number, rate in enumerate(rates):
                durations[number] += self.time(number, math.ceil(seconds / _ROUNDS * rate))
        return [Timing.of(seconds) for seconds in durations]

    def _call(self, function: Callable[[str], Any]) -> Any:
        with self._reporting():
            return function("main") if self.pool else run_on(self.threads, function, ["main"])

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BridgeError:
            raise
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2]
            # An error that crossed RPC is only text, which begins with its class.
            if isinstance(error, BAD_VALUE) or any(f"{kind.__name__}: " in reason for kind in BAD_VALUE):
                raise InputError(reason) from None
            if not isinstance(error, RuntimeError | OSError):
                if self.pool is None:
                    raise
                # A session that has ended answers with None, and TVM's client then fails in any way at all.
                reason = f"the session ended or ran out of time ({reason})"
            raise TargetError(
                f"The model failed on {self.pool or 'this machine'}: {reason:.400}. Check that its target "
                "suits that machine, and that TVM's version there is the same."
            ) from None

    def _check_server(self, manifest: Manifest, device: tvm.runtime.Device) -> None:
        """An illegal instruction would end the server for all of its users."""
        if manifest.cuda_arch and (
            not device.exist or int(device.compute_version.replace(".", "")) < manifest.cuda_arch
        ):
            raise TargetError(
                f"The model needs a CUDA card of sm_{manifest.cuda_arch} or later; {self.pool} has none."
            )
        cpu = self._server_cpu()
        if cpu is None or manifest.architecture != host.architecture():
            return
        if manifest.format_version > 1 or f"-mcpu={cpu}" in manifest.target.split():
            return  # From format 2 on, the library checks the CPU itself.
        codegen = tvm.target.codegen
        if cpu in codegen.llvm_get_cpu_archlist(tvm.target.Target("llvm")):
            present = codegen.llvm_get_cpu_features(tvm.target.Target({"kind": "llvm", "mcpu": cpu}))
            if missing := [feature for feature in manifest.cpu_features if feature not in present]:
                raise TargetError(
                    f'The model was compiled for "{manifest.target}", and {self.pool} is a {cpu}, which lacks '
                    f'{", ".join(missing)}. Compile it with the target "llvm -mcpu={cpu}".'
                )

    def _server_cpu(self) -> str | None:
        """LLVM's name for it, where both ends have TVM's compiler."""
        assert self._session is not None
        try:
            cpu = str(self._session.get_function("target.llvm_get_system_cpu")())
        except AttributeError:
            return None
        return cpu if cpu != "generic" and tvm.runtime.enabled("llvm") else None
