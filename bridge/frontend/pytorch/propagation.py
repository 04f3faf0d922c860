"""How a value's quantization and table pass through an op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized_decomposed ops.

from bridge.frontend.pytorch.primitives import ON_EXAMPLES
from bridge.frontend.pytorch.schemas import find_each, map_each
from bridge.frontend.pytorch.values import Table, Value, dtype_name
from bridge.relay_ops.quantization import BYTE_DTYPES, Quantization

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

RESHAPING = (aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor)
# Each element of these ops' results is an element of their first argument.
_SELECTING = (
    *RESHAPING,
    aten.index_select.default,
    aten.max_pool1d.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
)
# These are elementwise, though PyTorch does not tag them so.
_POINTWISE = (aten._to_copy.default, aten.hardswish.default, aten.gelu.default, aten.floor_divide.default)


def quantization_and_table(
    result: Value, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Quantization | None, Table | None]:
    """The quantization and the table of an op's result, where it has them."""
    op, first = result.node.target, args[0]
    if op is decomposed.dequantize_per_tensor.default:
        _, scale, zero_point, low, high, dtype = args
        codes = Quantization.of(scale, zero_point, dtype_name(dtype), None, low, high)
        return codes, Table.identity(result.number, codes) if codes.dtype in BYTE_DTYPES else None
    if op in _SELECTING:
        options = repr(map_each(Value, lambda value: value.number, args[1:]))
        table = first.table and replace(first.table, source=(first.table.source, op, options))
        return first.quantization, table
    operands = [value for value in find_each(Value, args) if value.varies or value.size != 1]
    tables = [value.table for value in operands if value.table and value.varies]
    is_pointwise = torch.Tag.pointwise in op.tags or op in _POINTWISE
    if not is_pointwise or len(tables) != len(operands) or len({table.source for table in tables}) != 1:
        return None, None
    entries = map_each(
        Value, lambda value: value.table.entries if value.varies else value.example.flatten(), args
    )
    return None, replace(tables[0], entries=ON_EXAMPLES.get(op, op)(*entries, **kwargs))
