"""Time single ops on one thread, beside the engine that they come from."""

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao import quantization as tq

import bridge
from benchmarks import onnx_files, workloads
from benchmarks.bounds import Row, report
from benchmarks.contest import WrongAnswerError
from bridge import peers
from bridge.runtime import timing

Case = tuple[nn.Module, tuple[Tensor, ...]]
_TOLERANCE = 0.02
"""Of the relative distance from the source. The tests hold each op to far less."""


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class _BesideCodes(nn.Module):
    """A model is imported only if something in it is quantized, so this adds one quantized number."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, number: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _first(self.model(*inputs)), torch.fake_quantize_per_tensor_affine(number, 0.1, 0, -128, 127)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def _assign(x: Tensor, y: Tensor) -> Tensor:
    x = x * 2
    x[:, 8:40, 4:60] = y
    return x


def _resize(channels: int, size: int, factor: int) -> Case:
    resize = functools.partial(F.interpolate, scale_factor=factor, mode="bilinear")
    return _Function(resize), (torch.randn(1, channels, size, size),)


def _grid_sample(channels: int) -> Case:
    inputs = torch.randn(1, channels, 128, 128), torch.rand(1, 128, 128, 2) * 2.4 - 1.2
    return _Function(functools.partial(F.grid_sample, align_corners=False)), inputs


def _bags(is_quantized: bool) -> Case:
    bags = nn.EmbeddingBag(50_000, 64, mode="sum", include_last_offset=True)
    bags.qconfig = tq.float_qparams_weight_only_qconfig
    model = torch.ao.nn.quantized.EmbeddingBag.from_float(bags) if is_quantized else bags
    return model, (torch.randint(50_000, (20 * 1024,)), torch.arange(1025) * 20)


def _static(layer: nn.Module, channels: int, size: int) -> Case:
    inputs = (torch.randn(1, channels, size, size),)
    return workloads.fx(nn.Sequential(layer).eval(), inputs), inputs


def _circular() -> Case:
    layer, inputs = nn.Conv2d(32, 32, 3, padding=1, padding_mode="circular"), (torch.randn(1, 32, 56, 56),)
    return workloads.converted_by_pt2e(nn.Sequential(layer).eval(), [inputs]), inputs


def _recurrent(kind: type[nn.Module], is_quantized: bool = False) -> Case:
    model = nn.Sequential(kind(128, 256)).eval()
    return tq.quantize_dynamic(model) if is_quantized else model, (torch.randn(200, 1, 128),)


def _attention(is_causal: bool) -> Case:
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal)
    return _Function(attend), tuple(torch.randn(3, 1, 6, 1500, 64))


_BOTH: dict[str, Callable[[], Case]] = {
    "bilinear resize, 21 x 32 x 32 by 8": lambda: _resize(21, 32, 8),
    "bilinear resize, 64 x 64 x 64 by 2": lambda: _resize(64, 64, 2),
    "grid_sample, 3 x 128 x 128": lambda: _grid_sample(3),
    "grid_sample, 32 x 128 x 128": lambda: _grid_sample(32),
    **{
        f"{kind.__name__}, 200 steps": functools.partial(_recurrent, kind)
        for kind in (nn.LSTM, nn.GRU, nn.RNN)
    },
}
_PYTORCH: dict[str, Callable[[], Case]] = {
    "dynamic LSTM, 200 steps": lambda: _recurrent(nn.LSTM, True),
    "dynamic GRU, 200 steps": lambda: _recurrent(nn.GRU, True),
    "float attention, 1,500 tokens": lambda: _attention(False),
    "float attention, causal": lambda: _attention(True),
    "EmbeddingBag, 1,024 bags": lambda: _bags(False),
    "quantized EmbeddingBag": lambda: _bags(True),
    "slice assignment": lambda: (_Function(_assign), (torch.randn(32, 64, 64), torch.randn(32, 32, 56))),
    "depthwise transposed convolution": lambda: _static(
        nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64), 64, 56
    ),
    "circular-padded convolution": _circular,
    **{
        f"1x1 convolution, {a} to {b} channels": functools.partial(
            lambda a, b: _static(nn.Conv2d(a, b, 1), a, 128), a, b
        )
        for a, b in ((1, 1), (1, 32), (32, 1))
    },
}


def _race(name: str, mod: Any, inputs: tuple[Tensor, ...], theirs: Callable[[], Any], seconds: float) -> Row:
    ours = functools.partial(bridge.compile(mod, threads=1), *(tensor.numpy() for tensor in inputs))
    found, expected = (np.asarray(_first(call())) for call in (ours, theirs))
    if not np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected):
        raise WrongAnswerError(f"{name} differs from its source")
    own, other = (each.median_ms for each in timing.interleave([ours, theirs], seconds, 0.2))
    return Row(name, f"{own:.3g} ms", f"{other:.3g} ms", other / own, 1, True)


def beside_pytorch(seconds: float) -> Iterator[Row]:
    for name, make in (_BOTH | _PYTORCH).items():
        torch.manual_seed(0)
        model, inputs = make()
        mod = bridge.from_pytorch_quantized(_BesideCodes(model), given := (torch.zeros(1), *inputs))
        yield _race(f"{name}, PyTorch", mod, given, peers.pytorch_call(model, inputs, 1), seconds)


def beside_onnxruntime(seconds: float) -> Iterator[Row]:
    for name, make in _BOTH.items():
        torch.manual_seed(0)
        (model, inputs), number = make(), torch.zeros(1)
        with tempfile.TemporaryDirectory() as folder:
            path = onnx_files.export(
                _BesideCodes(model), given := (number, *inputs), Path(folder, "model.onnx")
            )
            mod, theirs = (
                bridge.from_onnx_quantized(path),
                peers.onnxruntime_call(path, onnx_files.onnx_feed(given), 1),
            )
        yield _race(f"{name}, ONNX Runtime", mod, given, theirs, seconds)


if __name__ == "__main__":
    sys.exit(report({"pytorch": beside_pytorch, "onnxruntime": beside_onnxruntime}, "ops", __doc__, "ours"))
