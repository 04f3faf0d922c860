"""Time models from torchao's `quantize_` on one thread, beside Inductor and ONNX Runtime's MatMulNBits."""

import functools
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import bridge
from benchmarks import peak
from benchmarks.bounds import Row, check_answer, ms, report, silence
from bridge import peers
from bridge.runtime import timing

WIDTH, HIDDEN, GROUP = 2048, 8192, 32
ROWS = (1, 16, 256)
PRETRAINED = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "vit": "google/vit-base-patch16-224"}
_FEWEST_LAYERS = 12
"""Which at 4 bits make 126 MB. There are more where that is under twice the last cache."""
_HOPELESS = 3
"""A peer that takes this many times as long as the fastest one is not timed further."""
_INDUCTOR = {
    "Inductor": {},
    "Inductor autotuned": {
        "max_autotune": True,
        "autotune_num_choices_displayed": 0,
        "max_autotune_report_choices_stats": False,
    },
}

Call = Callable[[], Any]


class Scheme(NamedTuple):
    bits: int
    quantizes_input: bool
    config: Any
    rival: Any = None
    """Another of torchao's configs for the same precision, with a kernel of its own."""


SCHEMES = {
    "a8w8": Scheme(8, True, ao.Int8DynamicActivationInt8WeightConfig()),
    "a8w4": Scheme(4, True, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(GROUP))),
    "w8": Scheme(8, False, ao.Int8WeightOnlyConfig()),
    "w4": Scheme(
        4,
        False,
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP)),
        PrototypeInt4WeightOnlyConfig(GROUP),
    ),
}


def float_layers() -> Iterator[nn.Module]:
    """One at a time, and the same on every call."""
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    cache = max((int(size.read_text().rstrip("K\n")) << 10 for size in caches), default=0)
    torch.manual_seed(0)
    for _ in range(max(_FEWEST_LAYERS // 2, -(-2 * cache // (WIDTH * HIDDEN)))):
        for depth, units in ((WIDTH, HIDDEN), (HIDDEN, WIDTH)):
            layer = nn.Linear(depth, units, bias=False).requires_grad_(False)
            layer.weight.normal_(0, depth**-0.5)
            yield layer


def quantized(model: nn.Module, config: Any) -> nn.Module:
    ao.quantize_(model, config)
    return model.eval()


def quantized_stack(config: Any) -> nn.Sequential:
    return nn.Sequential(*(quantized(nn.Sequential(layer), config)[0] for layer in float_layers())).eval()


def matmul_nbits(stack: nn.Sequential, scheme: Scheme, block: int, path: Path) -> Path:
    """Write the same codes and scales as an ONNX model. A channel's scale is repeated for each block."""
    nodes: list[Any] = []
    tensors: list[Any] = []
    for number, layer in enumerate(stack):
        (units, depth), names = layer.weight.shape, [f"x{number}", f"codes{number}", f"scales{number}"]
        codes = layer.weight.qdata.numpy().view("uint8") + np.uint8(2 ** (scheme.bits - 1))
        codes = codes[:, ::2] | codes[:, 1::2] << 4 if scheme.bits == 4 else codes
        scales = np.broadcast_to(layer.weight.scale.numpy().reshape(units, -1), (units, depth // block))
        tensors += map(numpy_helper.from_array, (codes.reshape(*scales.shape, -1), scales), names[1:])
        sizes = {"K": depth, "N": units, "bits": scheme.bits, "block_size": block}
        sizes["accuracy_level"] = 4 if scheme.quantizes_input else 1
        nodes.append(
            helper.make_node("MatMulNBits", names, [f"x{number + 1}"], domain="com.microsoft", **sizes)
        )
    ends = (
        [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["rows", WIDTH])]
        for n in (0, len(nodes))
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(
            helper.make_graph(nodes, "stack", *ends, tensors), opset_imports=opsets, ir_version=10
        ),
        path,
    )
    return path


def torch_compiled(model: nn.Module, x: torch.Tensor, **how: Any) -> Call:
    call = peers.pytorch_call(torch.compile(model, dynamic=False, **how), (x,), 1)
    with torch._inductor.config.patch(freezing=True):  # Dynamo reads it too, so it cannot be an option.
        call()
    return call


def under_inductor(model: nn.Module, x: torch.Tensor, suffix: str = "") -> dict[str, Call]:
    return {name + suffix: torch_compiled(model, x, options=options) for name, options in _INDUCTOR.items()}


def race(
    ours: Mapping[str, Call], others: Mapping[str, Call], exact: np.ndarray, seconds: float
) -> Iterator[Row]:
    """Each of `ours` beside the fastest of `others`, the first of which runs the source model."""
    for call in ours.values():
        check_answer([call, next(iter(others.values()))], exact)
    first = {name: 1000 * min(timing.sample(call, 0.2, 2)) for name, call in others.items()}
    calls = {
        **ours,
        **{name: others[name] for name in others if first[name] < _HOPELESS * min(first.values())},
    }
    timings = timing.interleave(list(calls.values()), seconds, 0.2)
    times = first | {name: each.median_ms for name, each in zip(calls, timings, strict=True)}
    print("; ".join(f"{name}: {ms(times[name])}" for name in (*ours, *others)), file=sys.stderr)
    best = min(others, key=times.__getitem__)
    for name in ours:
        yield Row(f"{name}, {best}", ms(times[name]), ms(times[best]), times[best] / times[name], 1.3, True)


def size_and_bandwidth(name: str, compiled: Any, ours: Call, size: int, seconds: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(artifact := Path(folder, "model.tar"))
        stored = artifact.stat().st_size
    yield Row(f"{name}, artifact", f"{stored / 1e6:.1f} MB", f"{size / 1e6:.1f} MB", stored / size, 1.15)
    timings = timing.interleave([ours, *peak.reading(size)], seconds, 0.2)
    own, *plain = (size / 1e6 / each.median_ms for each in timings)
    yield Row(f"{name}, reading", f"{own:.1f} GB/s", f"{max(plain):.1f} GB/s", own / max(plain), 0.8, True)


def stack(name: str, rows: int, seconds: float) -> Iterator[Row]:
    scheme, x = SCHEMES[name], torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1))
    exact = functools.reduce(lambda value, layer: layer(value), float_layers(), x).numpy()
    source = quantized_stack(scheme.config)
    compiled = bridge.compile(bridge.from_pytorch_quantized(source, x), threads=1)
    ours = functools.partial(compiled, x)
    if rows == 1:
        size = sum(each.weight.numel() * scheme.bits // 8 + each.weight.scale.nbytes for each in source)
        yield from size_and_bandwidth(name, compiled, ours, size, seconds)
    others = under_inductor(source, x)
    if scheme.rival:
        others |= under_inductor(quantized_stack(scheme.rival), x, ", packed")
    for block in [GROUP] if scheme.bits == 4 else [128, 256]:
        with tempfile.TemporaryDirectory() as folder:
            path = matmul_nbits(source, scheme, block, Path(folder, "model.onnx"))
            others[f"ONNX Runtime {block}"] = session = peers.onnxruntime_call(path, {"x0": x.numpy()}, 1)
        check_answer([session, ours], exact)  # So the file does hold the same model.
    yield from race({f"{name} x{rows}": ours}, others, exact, seconds)


class LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


def pretrained(title: str, name: str, seconds: float) -> Iterator[Row]:
    from transformers import AutoModel

    torch.manual_seed(0)
    x = torch.randint(1000, 9000, (1, 128)) if title == "minilm" else torch.randn(1, 3, 224, 224)
    model = LastHiddenState(AutoModel.from_pretrained(PRETRAINED[title])).eval()
    exact = peers.pytorch_call(model, (x,), 1)().numpy()
    source = quantized(model, SCHEMES[name].config)
    compiled = bridge.compile(bridge.from_pytorch_quantized(source, x), threads=1)
    by_backend = torch.compile(source, backend="tvm_qnn", options={"cache_dir": None})
    ours: dict[str, Call] = {
        f"{title} {name}": functools.partial(compiled, x),
        f"{title} {name} by the backend": peers.pytorch_call(by_backend, (x,), 1),
    }
    yield from race(ours, under_inductor(source, x), exact, seconds)


def _listed(part: Callable[..., Iterator[Row]], *arguments: Any) -> list[Row]:
    return list(part(*arguments))


def isolated(part: Callable[..., Iterator[Row]], *arguments: Any) -> list[Row]:
    """In a process of its own, since Inductor never frees the float copies that it makes of the weights."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence) as pool:
        return pool.submit(_listed, part, *arguments).result()


PARTS = {
    f"{name}x{rows}": functools.partial(isolated, stack, name, rows) for name in SCHEMES for rows in ROWS
}
PARTS |= {
    f"{title}-{name}": functools.partial(isolated, pretrained, title, name)
    for title in PRETRAINED
    for name in SCHEMES
}

if __name__ == "__main__":
    sys.exit(report(PARTS, "low_bit", __doc__, "ours"))
