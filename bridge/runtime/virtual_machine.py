"""Run an artifact in TVM's virtual machine, as one of format 1 must be run, and one for a card with no `cuda_code`."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine
from tvm.support import nvcc
from tvm_ffi.libinfo import load_lib_ctypes

from bridge.relay_ops.errors import ArtifactError, InputError, TargetError
from bridge.runtime.arrays import Port, is_on_card, is_torch, plain_torch
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import Manifest
from bridge.runtime.library import Library, check_cpu, extracted
from bridge.runtime.tvm_threads import run_on
from bridge.targets import host

BAD_VALUE = (IndexError, ZeroDivisionError)
"""What a kernel raises for a value that it cannot take."""
tvm_ffi.register_error("ZeroDivisionError", ZeroDivisionError)

_LEGACY_DEFAULT_STREAM = 1
_CUDA_ALIGNMENT = 64
_CUDA_NEEDS = ", and the CUDA source needs this package's `cuda` extra, and a CUDA 13 toolkit at CUDA_PATH"


class VmEngine:
    def __init__(self, artifact: Artifact) -> None:
        manifest = artifact.manifest
        _check_version(manifest)
        check_cpu(manifest)
        self._card = tvm.cuda() if manifest.cuda_arch else None
        if self._card is not None:
            _check_card(manifest.cuda_arch)
            if not tvm.runtime.enabled("llvm"):
                tvm.register_global_func("tvm_callback_cuda_compile", _assemble, override=True)
        with extracted(
            artifact.library_chunks(host.architecture()),
            _CUDA_NEEDS * bool(manifest.cuda_arch and not manifest.cuda_code),
        ) as path:
            self._module = tvm_ffi.load_module(path, keep_module_alive=False)
            self.library = Library(path) if manifest.format_version > 1 else None
        self._inputs = [Port(spec) for spec in manifest.inputs]
        # A virtual machine runs one call at a time, so each call in flight takes one from here.
        self._idle = [self.new_machine()["main"]]

    def new_machine(self) -> VirtualMachine:
        return VirtualMachine(self._module, self._card or tvm.cpu())

    def resident(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self._inputs, values, strict=True)
        return [
            port.on_host(value) if self._card is None else _on_card(port, value, self._card)
            for port, value in pairs
        ]

    def run(self, values: Sequence[Any], threads: int, main: Callable[..., Any] | None = None) -> list[Any]:
        arguments = self.resident(values)
        try:
            function = main or self._idle.pop()
        except IndexError:
            function = self.new_machine()["main"]
        try:
            result = run_on(threads, function, arguments) if self._card is None else function(*arguments)
            self.finish()
        except BAD_VALUE as error:
            raise InputError(str(error).strip().splitlines()[-1]) from None
        finally:
            if main is None:
                self._idle.append(function)
        flat = list(result) if type(result) is tvm_ffi.Array else [result]
        if self._card is not None and not (values and is_on_card(values[0])):
            return [tensor.copyto(tvm.cpu()) for tensor in flat]
        return flat

    def finish(self) -> None:
        """Wait for the card."""
        if self._card is not None:
            self._card.sync()


def _on_card(port: Port, value: Any, card: tvm.runtime.Device) -> Any:
    if not is_on_card(value):
        return tvm.runtime.tensor(port.as_numpy(value), card)
    if is_torch(value):
        value = plain_torch(value).contiguous()
    # Naming our stream makes the producer order its pending work before ours.
    tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=_LEGACY_DEFAULT_STREAM))
    port.check(tensor.shape, str(tensor.dtype))
    if not tensor.is_contiguous():
        raise InputError(f"Input {port.spec.name!r} is a strided CUDA tensor. Make it contiguous.")
    if tensor.device != card or tensor.data_ptr() % _CUDA_ALIGNMENT:
        return tensor.copyto(card)
    return tensor


def _check_version(manifest: Manifest) -> None:
    built, installed = (
        ".".join(version.split(".")[:2]) for version in (manifest.tvm_version, tvm.__version__)
    )
    if built != installed:
        raise ArtifactError(
            f"The model was compiled with TVM {manifest.tvm_version}, and TVM {tvm.__version__} is "
            f"installed. Install TVM {built}, or compile the model again."
        )


def _check_card(arch: int) -> None:
    card, reason = tvm.cuda(), ""
    if not card.exist:
        try:  # TVM does not load this without its compiler, nor say why if it cannot.
            load_lib_ctypes(
                "tvm", "tvm_runtime_cuda", "RTLD_LOCAL", extra_lib_paths=tvm.libinfo.package_lib_paths()
            )
        except (OSError, RuntimeError) as error:
            reason = f" ({error})"
    if not card.exist:
        raise TargetError(
            f"The model was compiled for a CUDA card (sm_{arch}), and this machine has no card or no "
            f'NVIDIA driver for CUDA 13{reason}. Run it on a machine with both, or compile it with the target "llvm".'
        )
    found = int(card.compute_version.replace(".", ""))
    if found < arch:
        raise TargetError(
            f"The model was compiled for sm_{arch}, and the {card.device_name} is sm_{found}. "
            f'Compile it with the target "cuda -arch=sm_{found}".'
        )


def _assemble(source: str) -> bytearray:
    """TVM's own callback asks its compiler library for the architecture, and so fails without it."""
    return nvcc.compile_cuda(source, "cubin", "sm_" + tvm.cuda().compute_version.replace(".", ""))
