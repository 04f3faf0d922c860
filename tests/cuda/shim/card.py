"""The shim in a process of its own, since TVM binds to a driver once, when it is imported."""

import contextlib
import ctypes
import math
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from tests.cuda.shim import HERE, build_driver, load_driver
from tests.cuda.shim.translate import compile_for_host


class KernelFaultError(AssertionError):
    """A kernel did what a card forbids, or what it would get away with only by luck."""


@dataclass(frozen=True)
class Run:
    outputs: list
    bank_conflicts: int


class Card:
    def __init__(self, folder):
        build_driver(folder)
        self.folder = folder
        command = [
            sys.executable,
            "-c",
            "import sys, tests.cuda.shim.card as card; card.serve(sys.argv[1])",
            folder,
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=HERE.parents[2]
        )

    def run(self, artifact, inputs, *, arch=None, mutation=None):
        """`mutation` is a pattern in the CUDA source, and what to put in its place."""
        pickle.dump((artifact, inputs, arch or artifact.manifest.cuda_arch, mutation), self._process.stdin)
        self._process.stdin.flush()
        answer = pickle.load(self._process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self):
        self._process.communicate()


def install(folder):
    """Make the shim this process's card. It needs no PyTorch, whose CUDA builds bring a runtime of their own."""
    sys.modules["torch"] = None
    return load_driver(folder)


def serve(folder):
    driver = install(folder)
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                answer = _run(driver, scratch, *request)
        except Exception as error:
            fault = re.search(r"CUDALaunch Error: (.*)", str(error))
            answer = KernelFaultError(fault[1]) if fault else type(error)(str(error))
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


def _run(driver, folder, artifact, inputs, arch, mutation):
    import tvm

    from bridge.runtime.model import CompiledModel

    def assemble(source):
        if mutation:
            source, count = re.subn(*mutation, source)
            assert count, f"the source has no {mutation[0]!r}"
        return compile_for_host(source, folder)

    def declare(tensors, count, outputs):
        driver.shim_forget_tensors()
        for number, tensor in enumerate(tensors[:count] if count else ()):
            size = ctypes.c_long(math.prod(tensor.shape[: tensor.ndim]) * tensor.bits // 8)
            driver.shim_declare_tensor(ctypes.c_void_p(tensor.data), size, number >= count - outputs)

    tvm.register_global_func("tvm_callback_cuda_compile", assemble, override=True)
    driver.shim_set_arch(arch)
    driver.shim_take_bank_conflicts()
    model = CompiledModel(artifact)
    library = model._load().library  # Format 1 has none, and is held only to its allocations.
    with library.observed(declare) if library else contextlib.nullcontext():
        outputs = model.run_flat(inputs)
    return Run([output.copy() for output in outputs], driver.shim_take_bank_conflicts())
