"""DLPack for bfloat16, which NumPy neither exports nor imports. It passes NumPy as uint16."""

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from bridge.relay_ops.dtypes import numpy_dtype

_UINT, _BFLOAT = 1, 4
_VERSIONED_HEADER = 32
"""The bytes before the tensor in a DLManagedTensorVersioned."""
_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int32 * 2), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", ctypes.POINTER(c_int64)), ("strides", c_void_p), ("byte_offset", c_uint64)),
    )


class _Relabelled:
    """The same memory, with 16-bit elements of one type code exported under another."""

    def __init__(self, tensor: Any, old: int, new: int) -> None:
        self._tensor, self._old, self._new = tensor, old, new
        self.is_changed = False

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _name_of(capsule)
        header = _VERSIONED_HEADER if name == b"dltensor_versioned" else 0
        described = DLTensor.from_address(_pointer_in(capsule, name) + header)
        if (described.code, described.bits) == (self._old, 16):
            described.code, self.is_changed = self._new, True
        return capsule


def from_dlpack(tensor: Any) -> np.ndarray:
    source = _Relabelled(tensor, _BFLOAT, _UINT)
    array = np.from_dlpack(source)
    return array.view(numpy_dtype("bfloat16")) if source.is_changed else array


def exportable(tensor: Any) -> Any:
    """What any library's `from_dlpack` takes."""
    if isinstance(tensor, np.ndarray) and tensor.dtype.name == "bfloat16":
        return _Relabelled(tensor.view("uint16"), _UINT, _BFLOAT)
    return tensor
