"""The true weights inside PyTorch's packed objects, whose own `unpack` is wrong for some layers.

A packed object caches details of its first call: the shape, the scales, a fused ReLU. So the check repeats
the model's own call with random elements, and leaves the object as an ordinary first call would.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from bridge.frontend.pytorch import schemas
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded
from bridge.relay_ops.errors import UnsupportedModelError

quantized = torch.ops.quantized
Arguments = dict[str, Any]
_WORKAROUND = "import the model before `convert`, or after convert_to_reference_fx or convert_pt2e"


@dataclass
class Unpacked:
    packed: Any
    """Kept alive so that no other object gets its hash, which is the cache key."""
    weight: Tensor
    bias: Tensor | None
    is_checked: bool = False
    reduces_range: bool = True
    """Whether the engine that packed it honours `reduce_range`. QNNPACK does not."""


@unrecorded
def unpack(packed: Any) -> Unpacked:
    known = ACTIVE.get().unpacked
    if hash(packed) not in known:
        try:
            is_table = _kind(packed) == "Embedding"
            weight, bias = (quantized.embedding_bag_unpack(packed), None) if is_table else packed.unpack()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise UnsupportedModelError(
                f"PyTorch cannot unpack its weights ({cause}); {_WORKAROUND}"
            ) from error
        if not is_table:  # Some engines give the very tensor that they compute with.
            weight = weight.clone(memory_format=torch.contiguous_format)
        ACTIVE.get().owned.add(weight.untyped_storage())
        known[hash(packed)] = Unpacked(packed, weight, bias)
    return known[hash(packed)]


def check(op: OpOverload, arguments: Arguments, compute: Callable[[Arguments], Tensor]) -> None:
    """Check unpacked weights against the op's kernel, and correct them. `compute` runs the op from them."""
    names = [name for name, value in arguments.items() if isinstance(value, torch.ScriptObject)]
    if len(names) != 1 or (layer := unpack(arguments[names[0]])).is_checked:
        return
    layer.is_checked = True
    probe = _probe(op, arguments, layer)
    try:
        theirs = _call(op, probe)
    except RuntimeError:  # PyTorch cannot run this layer, so its weights can only be taken as they are.
        return
    if probe.get("reduce_range"):
        layer.reduces_range = not _identical(theirs, _call(op, probe | {"reduce_range": False}))
    if _close(compute(probe), theirs):
        return
    # If the same weights give the same wrong result when packed again, the fault is in PyTorch's kernel.
    for repacked in _packed_again(layer):
        with contextlib.suppress(RuntimeError):
            if _identical(theirs, _call(op, probe | {names[0]: repacked})):
                return
    layer.weight = _measured(layer)


def _kind(packed: Any) -> str:
    """One of "Linear", "Conv2d", "Conv3d" and "Embedding"."""
    return str(packed._type().name()).removesuffix("PackedParamsBase")


@unrecorded
def _call(op: OpOverload, arguments: Arguments) -> Tensor:
    args, kwargs = schemas.split(op, arguments)
    return op(*args, **kwargs)


def _random_codes(shape: Any) -> Tensor:
    """7-bit codes, so that PyTorch's 16-bit partial sums cannot saturate."""
    return torch.randint(128, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@unrecorded
def _probe(op: OpOverload, arguments: Arguments, layer: Unpacked) -> Arguments:
    tape, is_transposed = ACTIVE.get(), _kind(layer.packed).startswith("Conv") and layer.packed.transpose()

    def other(x: Tensor) -> Tensor:
        if _kind(layer.packed) == "Embedding":
            return tape.example(x)
        codes = _random_codes(tape.at_example(tuple(x.shape)))
        if "dynamic" in op.name():
            codes.view(-1)[:1] = 255  # The rest then keep to 7 bits under either range.
            return codes / 255
        codes_of = tape.value(x).quantization if x.is_quantized else None
        scale, zero_point = (float(codes_of.scale), int(codes_of.zero_point)) if codes_of else (1 / 64, 64)
        if x.dtype == torch.qint8:
            codes = codes.to(torch.int8)
        # With another zero point, FBGEMM would read sums that it made for the size of its first image.
        return torch._make_per_tensor_quantized_tensor(codes, scale, 0 if is_transposed else zero_point)

    return {name: other(value) if isinstance(value, Tensor) else value for name, value in arguments.items()}


@unrecorded
def _identical(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.dequantize(), b.dequantize())


@unrecorded
def _close(ours: Tensor, theirs: Tensor) -> bool:
    ours, real = ACTIVE.get().example(ours).dequantize(), theirs.dequantize()
    if ours.shape != real.shape or not real.numel():
        return ours.shape == real.shape
    step = theirs.q_scale() if theirs.is_quantized else 0.01 * float(real.abs().max())
    return bool((ours - real).abs().max() <= 1.5 * step)


def _packed_again(layer: Unpacked) -> Iterator[Any]:
    """Repack the weights under every engine, since a packed object does not say which one made it."""
    packed, kind, current = layer.packed, _kind(layer.packed), torch.backends.quantized.engine
    options: list[Any] = [layer.bias]
    if kind == "Embedding":
        pack, options = quantized.embedding_bag_prepack, []
    elif kind == "Linear":
        pack = quantized.linear_prepack if layer.weight.is_quantized else quantized.linear_prepack_fp16
    else:
        extra = [packed.output_padding()] if packed.transpose() else []
        pack = getattr(quantized, f"conv{'_transpose' * len(extra)}{kind[-2:]}_prepack")
        options += [packed.stride(), packed.padding(), *extra, packed.dilation(), packed.groups()]
    for engine in dict.fromkeys([current, *torch.backends.quantized.supported_engines]):
        try:
            torch.backends.quantized.engine = engine
            repacked = unrecorded(pack)(layer.weight, *options)
        except RuntimeError:
            continue
        finally:
            torch.backends.quantized.engine = current
        yield repacked


@unrecorded
def _measured(layer: Unpacked) -> Tensor:
    """Recover a transposed convolution's weights from its impulse response on each input channel.

    The images have one row and come one at a time, since FBGEMM's kernel goes wrong on any more.
    """
    packed, like = layer.packed, layer.weight
    wrong = UnsupportedModelError(f"PyTorch unpacks other weights than it computes with; {_WORKAROUND}")
    is_plain = _kind(packed) == "Conv2d" and packed.transpose() and packed.groups() == 1
    if not is_plain or any(packed.padding()) or max(packed.dilation()) > 1:
        raise wrong
    (inputs, _, height, width), scale, zero_point = like.shape, like.q_scale(), like.q_zero_point()
    largest_bias = 0 if layer.bias is None else float(layer.bias.abs().max())
    gain = 2.0 ** math.ceil(math.log2(1 + 1000 * largest_bias / scale))  # The bias then rounds to nothing.

    def convolve(codes: Tensor, step: float, zero: int) -> Tensor:
        image = torch._make_per_tensor_quantized_tensor(codes[None, :, None].to(torch.uint8), gain, 0)
        return quantized.conv_transpose2d(image, packed, step, zero)

    stride = packed.stride()[1]
    gap = -(-width // stride)
    impulses = F.pad(torch.eye(inputs)[:, :, None], (0, gap - 1)).flatten(1)
    rows = convolve(impulses, gain * scale, zero_point + 128).int_repr()[0, :, :height]
    filters = rows.unfold(2, width, gap * stride)[:, :, :inputs].permute(2, 0, 1, 3)
    codes = (filters.int() - 128).to(torch.int8).contiguous()
    weight = torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)

    noise = _random_codes((inputs, 8))
    expected = F.conv_transpose2d(
        noise[None, :, None] * gain,
        weight.dequantize(),
        layer.bias,
        packed.stride(),
        0,
        packed.output_padding(),
    )
    if not _close(expected, convolve(noise, max(float(expected.abs().max()) / 127, gain * scale), 128)):
        raise wrong
    return weight
