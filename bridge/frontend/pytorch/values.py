"""What capture knows about a tensor."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from relay_ops.quantization import Quantization


@dataclass(frozen=True, eq=False)
class Table:
    """Every value that a function of one 8-bit tensor can take."""

    source: Hashable
    """Equal for two tables whose tensors are functions of the same code at each position."""
    quantization: Quantization
    """That of the 8-bit tensor."""
    entries: torch.Tensor

    @staticmethod
    def identity(source: Hashable, quantization: Quantization) -> Table:
        codes = torch.arange(quantization.low, quantization.high + 1)
        return Table(source, quantization, (codes - int(quantization.zero_point)) * float(quantization.scale))

    def fitting_quantization(self) -> Quantization:
        """The source's own if that loses nothing, as after a ReLU; else one over the finite entries."""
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
    example: torch.Tensor
    """Its elements in this run. Never of a quantized dtype, and never written to."""
    varies: bool = True
    """Whether it depends on an input."""
    quantization: Quantization | None = None
    """Set if the elements are dequantized codes."""
    table: Table | None = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


CODE_DTYPES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
QUANTIZED_DTYPES = {dtype_name(codes): quantized for quantized, codes in CODE_DTYPES.items()}


def quantization_of(tensor: torch.Tensor) -> Quantization:
    """The parameters of a tensor quantized as a whole."""
    return Quantization.of(tensor.q_scale(), tensor.q_zero_point(), dtype_name(CODE_DTYPES[tensor.dtype]))
