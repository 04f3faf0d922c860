"""The shim in a process of its own, since a process binds to a driver once."""

import contextlib
import ctypes
import math
import pickle
import re
import struct
import subprocess
import sys
import traceback
from dataclasses import dataclass

import cloudpickle

from tests.cuda.shim import HERE, build_driver, load_driver
from tests.cuda.shim.translate import compile_for_host, kernels_in

_COUNTS = "launches graphs_built graph_launches nodes_changed waits allocations modules bank_conflicts"
_SOURCE = re.compile(rb"\ntypedef signed char int8_t;[^\0]*")


class KernelFaultError(AssertionError):
    """Something did what a card forbids, or what it would get away with only by luck."""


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

    def call(self, function, *arguments):
        """The function's result for a `Shim` and the arguments. It runs in a process that has no PyTorch."""
        cloudpickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()
        answer = pickle.load(self._process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def run(self, artifact, inputs, **options):
        return self.session(artifact, [inputs], **options)[0]

    def session(self, artifact, calls, *, arch=None, mutation=None):
        """A `Run` for each call. `mutation` is a pattern in the CUDA source, and what to put in its place."""
        return self.call(_observed_calls, artifact, calls, arch, mutation)

    def close(self):
        self._process.communicate()


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in _COUNTS.split()]


class Shim:
    """It makes itself this process's driver."""

    def __init__(self, folder):
        self.folder, self.driver = folder, load_driver(folder)
        self.driver.shim_take_fault.restype = ctypes.c_char_p
        self.driver.shim_counts.restype = self.driver.shim_new_stream.restype = ctypes.c_void_p
        self.counts = Counts.from_address(self.driver.shim_counts())
        self._translator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)(self._translate)
        self.driver.shim_set_translator(self._translator)
        self.reset()

    def reset(self):
        self.sources, self.images, self.mutation, self.error = {}, [], None, None
        self.driver.cuCtxSetCurrent(ctypes.c_long(0))
        self.driver.shim_limit_memory(ctypes.c_long(2**40))
        self.set_archs(90, 90)

    def set_archs(self, *archs):
        for card, arch in enumerate(archs):
            self.driver.shim_set_arch(card, arch)

    def current_card(self):
        return None if self.driver.cuCtxGetDevice(ctypes.byref(card := ctypes.c_int())) else card.value

    @contextlib.contextmanager
    def counting(self):
        """Gives `Counts`, which after the block has what it added."""
        counted = Counts.from_buffer_copy(self.counts)
        yield counted
        for name in _COUNTS.split():
            setattr(counted, name, getattr(self.counts, name) - getattr(counted, name))

    def know(self, library):
        """Machine code is run by way of the source that it was made from, which a library holds too."""
        self.sources |= {kernels_in(text): text for text in map(bytes.decode, _SOURCE.findall(library))}

    def model(self, artifact):
        from bridge.runtime.model import CompiledModel

        self.know(artifact.library)
        if not artifact.manifest.cuda_code:
            import tvm

            tvm.register_global_func(
                "tvm_callback_cuda_compile", lambda text: b"source:" + text.encode() + b"\0", override=True
            )
        return CompiledModel(artifact)

    def _translate(self, image, arch):
        try:
            source = self._source_of(image, arch)
            if self.mutation:
                source, count = re.subn(*self.mutation, source)
                assert count, f"the source has no {self.mutation[0]!r}"
            self._path = ctypes.create_string_buffer(compile_for_host(source, self.folder))
        except Exception as error:
            self.error = error
            return None
        return ctypes.addressof(self._path)

    def _source_of(self, image, arch):
        """It notes the kind and the architecture of the image, which must suit the card."""
        if ctypes.string_at(image, 4) == b"\x7fELF":
            sections, flags, count = struct.unpack("<40xQI8xH", ctypes.string_at(image, 62))
            names = re.findall(rb"\0\.text\.(\w+)", ctypes.string_at(image, sections + 64 * count))
            kind, built = "cubin", flags >> 8 & 255
        elif (text := ctypes.string_at(image)).startswith(b"source:"):
            return text.removeprefix(b"source:").decode()
        else:
            kind, built, names = (
                "ptx",
                int(re.search(rb"\.target sm_(\d+)", text)[1]),
                re.findall(rb"\.entry (\w+)", text),
            )
        assert built <= arch and (kind == "ptx" or built // 10 == arch // 10), (
            f"sm_{arch} cannot run this {kind}"
        )
        self.images.append((kind, built))
        return self.sources[frozenset(map(bytes.decode, names))]

    def declare(self, tensors, count, outputs):
        self.driver.shim_forget_tensors()
        for number, tensor in enumerate(tensors[:count] if count else ()):
            size = ctypes.c_long(math.prod(tensor.shape[: tensor.ndim]) * tensor.bits // 8)
            self.driver.shim_declare_tensor(ctypes.c_void_p(tensor.data), size, number >= count - outputs)


def serve(folder):
    sys.modules["torch"] = None  # Its CUDA builds bring a runtime of their own.
    shim = Shim(folder)
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        shim.reset()
        try:
            answer = function(shim, *arguments)
        except BaseException as error:  # A failure of pytest's own is no Exception.
            answer = type(error)(str(error)) if isinstance(error, Exception) else AssertionError(str(error))
            answer.add_note(traceback.format_exc())
        fault = shim.driver.shim_take_fault().decode()
        pickle.dump(shim.error or (KernelFaultError(fault) if fault else answer), sys.stdout.buffer)
        sys.stdout.flush()


def _observed_calls(shim, artifact, calls, arch, mutation):
    """Each launch is held to the bounds of its own tensors. Format 1 is held only to its allocations."""
    shim.set_archs(*[arch or artifact.manifest.cuda_arch] * 2)
    shim.mutation, model, found = mutation, shim.model(artifact), []
    library, session = model._load().library, model.session()
    with library.observed(shim.declare) if library else contextlib.nullcontext():
        for inputs in calls:
            with shim.counting() as counted:
                outputs = [output.copy() for output in session.run_flat(inputs)]
            found.append(Run(outputs, counted.bank_conflicts))
    return found
