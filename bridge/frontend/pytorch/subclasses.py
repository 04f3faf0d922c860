"""Tensors that wrap others and say themselves what each op does, as torchao's quantized weights do."""

from typing import Any

import torch

from bridge.frontend.pytorch.schemas import find_each
from bridge.frontend.pytorch.values import dtype_name
from bridge.relay_ops.errors import UnsupportedModelError


def is_wrapper(tensor: torch.Tensor) -> bool:
    return tensor.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def require_no_small_floats(arguments: Any) -> None:
    """Refuse floats of 8 bits or fewer where they first appear. Folded, such weights would grow to float32."""
    for found in find_each((torch.Tensor, torch.dtype), arguments):
        if isinstance(found, torch.Tensor) and is_wrapper(found):
            with torch._C.DisableTorchFunction():
                require_no_small_floats([part for part in vars(found).values() if torch.is_tensor(part)])
        dtype = found if isinstance(found, torch.dtype) else found.dtype
        if dtype.is_floating_point and dtype.itemsize == 1:
            raise UnsupportedModelError(
                f"{dtype_name(dtype)} is not supported, nor is any other float8, MX or NVFP4 type; "
                "quantize to integers, as Int8DynamicActivationInt8WeightConfig and IntxWeightOnlyConfig do"
            )
