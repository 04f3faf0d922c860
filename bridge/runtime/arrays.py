"""Hand callers' arrays to a model and back, without a copy where their memory allows."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.relay_ops.dtypes import numpy_dtype
from bridge.relay_ops.errors import InputError
from bridge.runtime.dlpack import CUDA, CardArray, exportable, from_dlpack
from bridge.runtime.formats.manifest import TensorSpec


class _AnySize:
    """An open axis. The library checks its size."""

    def __eq__(self, other: object) -> bool:
        return True


class Port:
    """One input of a model. It checks a value and gives a contiguous NumPy array or torch tensor."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec, self.dtype = spec, numpy_dtype(spec.dtype)
        self.is_bfloat16 = spec.dtype == "bfloat16"
        self.shape = tuple(_AnySize() if isinstance(extent, str) else extent for extent in spec.extents)
        torch = sys.modules.get("torch")
        self._torch_type = getattr(torch, "Tensor", None)
        self._torch_dtype = getattr(torch, spec.dtype, None)
        self._torch_layout = getattr(torch, "strided", None)

    def on_host(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            if value.shape == self.shape and value.dtype == self.dtype and value.flags.carray:
                return value
        elif (
            kind is self._torch_type
            and value.dtype is self._torch_dtype
            and value.is_cpu
            and value.layout is self._torch_layout
            and value.shape == self.shape
            and value.is_contiguous()
            and not value.is_neg()
            and not value.data_ptr() % self.dtype.itemsize
        ):
            return value
        return self.as_numpy(value)

    def as_numpy(self, value: Any) -> np.ndarray:
        name = self.spec.name
        if is_torch(value):
            if not value.is_cpu:
                raise InputError(f"Input {name!r} is on the device {value.device}. Move it with .cpu().")
            value = plain_torch(value)
            self.check(value.shape, str(value.dtype).removeprefix("torch."))
            value = to_numpy(value)
        elif isinstance(value, np.ma.MaskedArray):
            raise InputError(f"Input {name!r} is a masked array. Fill its gaps with .filled().")
        elif isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value)
        elif hasattr(value, "__dlpack__"):
            try:
                value = from_dlpack(value)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise InputError(f"Input {name!r} cannot be read on the CPU: {error}") from error
        elif not self.shape and type(value) is type(self.dtype.type(0).item()):
            value = self.dtype.type(value)
        else:
            raise InputError(
                f"Input {name!r} is a {type(value).__name__}. Give a NumPy array, a torch tensor or "
                "another DLPack tensor."
            )
        self.check(value.shape, value.dtype.name)
        # TVM's DLPack import takes no read-only memory, though kernels never write to an input.
        return np.require(value, self.dtype, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE", "ENSUREARRAY"])

    def check(self, shape: Any, dtype: str) -> None:
        name = self.spec.name
        if tuple(shape) != self.shape:
            raise InputError(
                f"Input {name!r} has the shape {list(shape)}, and the model was compiled for "
                f"{self.spec.extents}. Compile the model again, for that shape or with the axis left open."
            )
        if dtype != self.spec.dtype:
            raise InputError(
                f"Input {name!r} has the dtype {dtype}, and the model takes {self.spec.dtype}. "
                f"Convert it to {self.spec.dtype}."
            )


def is_on_card(value: Any) -> bool:
    if is_torch(value):
        return bool(value.is_cuda)
    return (
        not isinstance(value, np.ndarray)
        and hasattr(value, "__dlpack__")
        and value.__dlpack_device__()[0] == CUDA
    )


def converter(given: Any) -> Callable[[Any], Any]:
    """The function that makes an output the same kind of array as `given`."""
    if type(given) is np.ndarray:
        return to_numpy
    if is_torch(given):
        return to_torch
    importer = _importer(given)
    if importer is None:
        return (lambda tensor: tensor) if is_on_card(given) else to_numpy
    return lambda tensor: importer(exportable(tensor))


def _importer(given: Any) -> Callable[[Any], Any] | None:
    """The `from_dlpack` of the library that an array is from."""
    tvm_ffi = sys.modules.get("tvm_ffi")
    if tvm_ffi is not None and isinstance(given, tvm_ffi.Tensor):
        return tvm_ffi.from_dlpack
    if isinstance(given, np.ndarray | np.generic | CardArray):
        return None
    if hasattr(given, "__array_namespace__"):
        return given.__array_namespace__().from_dlpack
    library = sys.modules.get(type(given).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", tvm_ffi.from_dlpack if tvm_ffi and is_on_card(given) else None)


def to_numpy(tensor: Any) -> np.ndarray:
    """The same memory. bfloat16 has the dtype of ml_dtypes."""
    if type(tensor) is np.ndarray:
        return tensor
    if not is_torch(tensor):
        return from_dlpack(tensor)
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()


def to_torch(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if type(tensor) is np.ndarray:
        if tensor.dtype.kind == "V":  # bfloat16
            return torch.from_numpy(tensor.view("uint16")).view(torch.bfloat16)
        return torch.from_numpy(tensor)
    # A TVM function that is given a torch tensor answers with torch tensors by itself.
    return tensor if isinstance(tensor, torch.Tensor) else torch.from_dlpack(tensor)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def plain_torch(tensor: Any) -> Any:
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense().resolve_neg()
