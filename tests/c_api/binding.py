"""bridge.h through ctypes, as a C program would see it."""

import ctypes
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint8, c_void_p
from pathlib import Path

import numpy as np
from tvm_ffi import libinfo

import bridge
from bridge.runtime.dlpack import DLTensor

SOURCES = Path(bridge.__file__).parent / "runtime" / "c"
API = sorted((SOURCES / "api").glob("*.c"))
INPUT_ERROR, ARTIFACT_ERROR, TARGET_ERROR = 1, 2, 3


def cc(*arguments):
    folders = (SOURCES, libinfo.find_dlpack_include_path(), libinfo.find_include_path())
    flags = ["-O2", "-Wall", "-Werror", *(f"-I{folder}" for folder in folders)]
    subprocess.run(["gcc", *flags, *arguments, "-lcrypto", "-lpthread", "-ldl"], check=True)


class Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_uint8 * 4), ("ndim", c_int32), ("shape", POINTER(c_int64)))


class Argument(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("tensor", POINTER(DLTensor)))


class CallError(Exception):
    """Its text begins with the status."""


def tensor(array, **changes):
    shape = (c_int64 * array.ndim)(*array.shape)
    strides = (c_int64 * array.ndim)(*(step // array.itemsize for step in array.strides))
    code = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}[array.dtype.kind]
    made = DLTensor(array.ctypes.data, (1, 0), array.ndim, code, 8 * array.itemsize, 1, shape)
    made.strides, made.kept = ctypes.addressof(strides), (array, strides)
    for name, value in changes.items():
        setattr(made, name, value)
    return made


def _arguments(pairs):
    tensors = [(name, value if isinstance(value, DLTensor) else tensor(value)) for name, value in pairs]
    return (Argument * len(pairs))(*(Argument(name.encode(), ctypes.pointer(x)) for name, x in tensors)), len(
        pairs
    )


class Model:
    def __init__(self, api, path, threads=0):
        self.api, self.handle = api, c_void_p(1)
        status = api.bridge_open(bytes(path), threads, byref(self.handle))
        assert bool(status) != bool(self.handle)
        self._check(status)

    def ports(self, kind):
        count, port = (getattr(self.api, f"bridge_{kind}{end}") for end in ("_count", ""))
        port.restype = POINTER(Port)
        assert not port(self.handle, -1) and not port(self.handle, count(self.handle))
        found = (port(self.handle, i).contents for i in range(count(self.handle)))
        return [(each.name.decode(), *each.dtype[:2], each.shape[: each.ndim]) for each in found]

    def run(self, inputs, outputs):
        """Each is a list of names with arrays or DLTensors."""
        self._check(self.api.bridge_run(self.handle, *_arguments(inputs), *_arguments(outputs)))

    def output_shape(self, inputs, index):
        shape = (c_int64 * 8)(*[-1] * 8)
        self._check(self.api.bridge_output_shape(self.handle, *_arguments(inputs), index, shape))
        return tuple(size for size in shape if size != -1)

    def axes(self, kind, index):
        port = getattr(self.api, f"bridge_{kind}")
        port.restype, self.api.bridge_axis.restype = POINTER(Port), c_char_p
        found = port(self.handle, index)
        return [self.api.bridge_axis(self.handle, found, axis) for axis in range(found.contents.ndim)]

    def close(self):
        self.api.bridge_close(self.handle)

    def _check(self, status):
        self.api.bridge_error.restype = c_char_p
        if status:
            raise CallError(f"{status} {self.api.bridge_error().decode()}")


class Session:
    def __init__(self, model):
        self.api, self.handle, self._check = model.api, c_void_p(), model._check
        self._check(self.api.bridge_session_open(model.handle, byref(self.handle)))

    def __call__(self, **inputs):
        """For a model whose one output is a matrix of floats."""
        given, shape = _arguments(list(inputs.items())), (c_int64 * 2)()
        self._check(self.api.bridge_session_output_shape(self.handle, *given, 0, shape))
        result = np.empty(tuple(shape), "float32")
        self._check(self.api.bridge_session_run(self.handle, *given, *_arguments([("output_0", result)])))
        return result

    def reset(self):
        self._check(self.api.bridge_session_reset(self.handle))

    def close(self):
        self.api.bridge_session_close(self.handle)
