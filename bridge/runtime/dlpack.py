"""DLPack for what NumPy neither exports nor imports: bfloat16, which passes it as uint16, and a card's memory."""

import ctypes
import math
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

import numpy as np

from bridge.relay_ops.dtypes import numpy_dtype

CUDA = 2
"""DLPack's device type."""
_UINT, _BFLOAT = 1, 4
_KINDS = {0: "int", _UINT: "uint", 2: "float", _BFLOAT: "bfloat", 6: "bool"}
_LEGACY_DEFAULT_STREAM = 1
_VERSIONED_HEADER = 32
"""The bytes before the tensor in a DLManagedTensorVersioned."""
_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int32 * 2), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(
            ("shape", ctypes.POINTER(c_int64)),
            ("strides", c_void_p),
            ("byte_offset", c_uint64),
        ),
    )


def _described(capsule: Any) -> DLTensor:
    name = _name_of(capsule)
    header = _VERSIONED_HEADER if name == b"dltensor_versioned" else 0
    return DLTensor.from_address(_pointer_in(capsule, name) + header)


class _Relabelled:
    """The same memory, with 16-bit elements of one type code exported under another."""

    def __init__(self, tensor: Any, old: int, new: int) -> None:
        self._tensor, self._old, self._new = tensor, old, new
        self.is_changed = False

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        described = _described(capsule)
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


class Borrowed(NamedTuple):
    capsule: Any
    """The memory lasts as long as this."""
    address: int
    shape: tuple[int, ...]
    dtype: str
    is_contiguous: bool


def borrow(tensor: Any) -> Borrowed:
    """Another library's tensor on a card. That library orders its pending work before the default stream's."""
    found = _described(capsule := tensor.__dlpack__(stream=_LEGACY_DEFAULT_STREAM))
    shape, kind = tuple(found.shape[: found.ndim]), _KINDS.get(found.code, "other")
    strides = ctypes.cast(found.strides, ctypes.POINTER(c_int64))
    axes = [at for at, extent in enumerate(shape) if extent != 1] if strides and all(shape) else []
    in_order = all(strides[at] == math.prod(shape[at + 1 :]) for at in axes)
    dtype = kind if kind == "bool" else f"{kind}{found.bits}"
    return Borrowed(capsule, (found.data or 0) + found.byte_offset, shape, dtype, in_order)


class _Memory:
    """For NumPy to describe, and never to read."""

    def __init__(self, address: int, shape: tuple[int, ...], typestr: str) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "typestr": typestr,
        }


class CardArray:
    """A finished result on a card, for any library's `from_dlpack`."""

    def __init__(
        self,
        card: int,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        copy: Callable[[int, int, int], None],
    ) -> None:
        self.shape, self.dtype, self._card, self._address, self._copy = shape, dtype, card, address, copy
        self.memory = _Memory(address, shape, "<u2" if dtype.name == "bfloat16" else dtype.str)
        """Whatever is made from the array holds this."""

    def numpy(self) -> np.ndarray:
        """A copy."""
        array = np.empty(self.shape, self.dtype)
        self._copy(array.ctypes.data, self._address, array.nbytes)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._card

    def __dlpack__(self, *, max_version: Any = None, **_: Any) -> Any:
        capsule = exportable(np.asarray(self.memory).view(self.dtype)).__dlpack__(max_version=max_version)
        _described(capsule).device[:] = self.__dlpack_device__()
        return capsule
