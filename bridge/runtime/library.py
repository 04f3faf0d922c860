"""Check that this machine can run an artifact, then load its code."""

import tempfile
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support import nvcc
from tvm_ffi.libinfo import load_lib_ctypes

from bridge.relay_ops.errors import ArtifactError, TargetError
from bridge.runtime.formats.artifact import LIBRARY, Artifact
from bridge.runtime.formats.manifest import Manifest
from bridge.targets import host

BAD_VALUE = (IndexError, ZeroDivisionError)
"""What a kernel raises for a value that it cannot take."""
tvm_ffi.register_error("ZeroDivisionError", ZeroDivisionError)


def require_compiler() -> None:
    """Raise if TVM's compiler is missing, before an import fails deep inside TVM."""
    if not tvm.runtime.enabled("llvm"):
        raise TargetError(
            "TVM's compiler is not loaded, so artifacts can be run here but models cannot be read or compiled. "
            "Unset TVM_USE_RUNTIME_LIB, or install apache-tvm again."
        )


def _check_machine(manifest: Manifest) -> None:
    built, installed = (
        ".".join(version.split(".")[:2]) for version in (manifest.tvm_version, tvm.__version__)
    )
    if built != installed:
        raise ArtifactError(
            f"The model was compiled with TVM {manifest.tvm_version}, and TVM {tvm.__version__} is "
            f"installed. Install TVM {built}, or compile the model again."
        )
    if manifest.architecture != host.architecture():
        raise TargetError(
            f"The model was compiled for {manifest.architecture}, and this machine is "
            f'{host.architecture()}. Compile it here, with the target "llvm".'
        )
    if missing := [feature for feature in manifest.cpu_features if feature not in host.features()]:
        raise TargetError(
            f'The model was compiled for "{manifest.target}", and this CPU lacks {", ".join(missing)}. '
            'Compile it here with the target "llvm", or for an older CPU, as in "llvm -mcpu=haswell".'
        )
    if manifest.cuda_arch:
        _check_card(manifest.cuda_arch)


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


def load_library(artifact: Artifact) -> tvm.runtime.Module:
    _check_machine(artifact.manifest)
    if artifact.manifest.cuda_arch and not tvm.runtime.enabled("llvm"):
        tvm.register_global_func("tvm_callback_cuda_compile", _assemble, override=True)
    try:
        # A new path each time: the dynamic loader would answer an old path with the old library.
        with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
            path = Path(folder, LIBRARY)
            path.write_bytes(artifact.library)
            return tvm.runtime.load_module(str(path))
    except (OSError, RuntimeError) as error:
        needs = "TMPDIR must name a folder with free space whose files may be executed"
        if artifact.manifest.cuda_arch:
            needs += (
                ", and the CUDA source needs this package's `cuda` extra, and a CUDA 13 toolkit at CUDA_PATH"
            )
        raise ArtifactError(f"Cannot load the model's library: {str(error).strip()}. {needs}.") from error
