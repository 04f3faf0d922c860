"""What capture knows about a tensor."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import fx

from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.sizes import Shape


@dataclass(frozen=True, eq=False)
class Table:
    """Every value that a function of one 8-bit tensor can take."""

    source: Hashable
    """Equal for two tables whose tensors are functions of the same code at each position."""
    quantization: Quantization
    """The quantization of the 8-bit source tensor."""
    entries: torch.Tensor

    @staticmethod
    def identity(source: Hashable, quantization: Quantization) -> Table:
        codes = torch.arange(quantization.low, quantization.high + 1)
        return Table(source, quantization, (codes - int(quantization.zero_point)) * float(quantization.scale))

    def fitting_quantization(self) -> Quantization:
        """The source's quantization if it is exact, as after a ReLU; else one that spans the finite entries."""
        if torch.isin(self.entries, Table.identity(None, self.quantization).entries).all():
            return self.quantization
        finite = self.entries[self.entries.isfinite()].numpy()
        return quantization_for_range(float(finite.min(initial=0)), float(finite.max(initial=0)))


def quantization_for_range(least: float, most: float) -> Quantization:
    """uint8 codes over a range that holds 0."""
    scale = max((most - least) / 255, float(np.finfo("float32").tiny))
    return Quantization.of(scale, round(-least / scale))


@dataclass(frozen=True, eq=False)
class Value:
    node: fx.Node
    number: int
    """Its value number: equal for values computed in the same way from the same inputs and constants."""
    compute: Callable[[], torch.Tensor]
    strides: tuple[int, ...]
    """The strides of a new tensor with the same memory format as PyTorch's result."""
    varies: bool = True
    """Whether it depends on an input."""
    quantization: Quantization | None = None
    """Set if the elements are dequantized codes."""
    table: Table | None = None

    @cached_property
    def example(self) -> torch.Tensor:
        """Its elements in this call. Never of a quantized dtype, and never written to."""
        with torch._C._DisableTorchDispatch():
            return self.compute()

    @property
    def shape(self) -> torch.Size:
        return self.node.meta["val"].shape

    @property
    def extents(self) -> Shape:
        """`shape` is that of the example. This has the open axes."""
        return self.node.meta.get("extents") or tuple(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.meta["val"].dtype

    @property
    def size(self) -> int:
        return self.shape.numel()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as integers, among which NaN equals itself and 0.0 does not equal -0.0."""
    return tensor.resolve_neg().view(_SAME_WIDTH[tensor.itemsize]) if tensor.is_floating_point() else tensor


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) == (b.shape, b.dtype) and all(
        x.is_contiguous() and not (x.is_neg() or x.is_conj()) for x in (a, b)
    ):
        return same_memory(a.data_ptr(), b.data_ptr(), a.nbytes)
    return torch.equal(bits(a), bits(b))


def same_memory(a: int, b: int, size: int) -> bool:
    """Ten times as fast as `torch.equal`, and weights are compared on every call."""
    return not _MEMCMP(a, b, size)


_MEMCMP = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


HALVES = (torch.bfloat16, torch.float16)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


CODE_DTYPES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
QUANTIZED_DTYPES = {dtype_name(codes): quantized for quantized, codes in CODE_DTYPES.items()}


def quantization_of(tensor: torch.Tensor) -> Quantization:
    """The quantization of a per-tensor quantized tensor."""
    return Quantization.of(tensor.q_scale(), tensor.q_zero_point(), dtype_name(CODE_DTYPES[tensor.dtype]))
