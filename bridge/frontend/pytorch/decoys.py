"""Fill a handle's memory, to detect code that reads it without going through the dispatcher.

The first call sees the true elements. Later calls see decoys: very large values, then very small ones. A model
that reads the memory, in any way or from any thread, then computes something else, and is refused.
"""

import torch

from bridge.frontend.pytorch.memory import Region
from bridge.frontend.pytorch.open_tensors import OpenTensor
from bridge.frontend.pytorch.tape import Tape, unrecorded
from bridge.frontend.pytorch.values import CODE_DTYPES

TRUE, HIGH, LOW = 0, 1, -1
_FAR_FLOAT, _FAR_INTEGER = 1e9, 10**6


@unrecorded
def fill(tape: Tape, handle: torch.Tensor, decoy: int) -> None:
    if isinstance(handle, OpenTensor):
        return
    tape.unfilled.discard(handle.untyped_storage())
    dtype = CODE_DTYPES.get(handle.dtype, handle.dtype)
    once = tuple(slice(None if stride else 1) for stride in handle.stride())
    memory = Region.of(handle).within(torch.empty(0, dtype=dtype).set_(handle.untyped_storage()))[once]
    if decoy == TRUE:
        example = tape.example(handle)
        memory.copy_((example.int_repr() if example.is_quantized else example)[once])
    elif dtype == torch.bool or dtype.is_complex:
        memory.fill_(decoy == HIGH)
    else:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        far = decoy * (_FAR_FLOAT if dtype.is_floating_point else _FAR_INTEGER)
        far = max(limits.min, min(far, limits.max))
        memory.fill_(far)
        if memory.numel() > 1:  # One element differs, so that an argmax or a variance changes too.
            memory[(-1,) * memory.ndim] = far // 3 or 1
