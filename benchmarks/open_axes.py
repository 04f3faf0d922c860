"""Time one artifact with open axes at many sizes, on one thread: beside its static builds, and beside peers."""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import bridge
from benchmarks import networks, workloads
from benchmarks.bounds import Row, milliseconds, ms, report
from benchmarks.contest import openvino_model
from benchmarks.fresh import measure
from benchmarks.serving import probes
from bridge import cli, peers

TEXTS = [(1, 9), (1, 40), (1, 128), (8, 77), (1, 512)]
CALLS = 100_000

Shape = tuple[int, ...]


def tokens(shape: Shape) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 9000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def images(shape: Shape) -> dict[str, np.ndarray]:
    return {"input": np.random.default_rng(0).standard_normal(shape, "float32")}


@functools.cache
def float_minilm() -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def float_answer(model: nn.Module, feed: dict[str, np.ndarray]) -> np.ndarray:
    with torch.no_grad():
        return np.asarray(pytree.tree_leaves(model(**{name: torch.tensor(x) for name, x in feed.items()}))[0])


@functools.cache
def onnx_minilm() -> tuple[Path, bridge.CompiledModel]:
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    with tempfile.TemporaryDirectory() as folder:
        cli.main(["compile", path, "-o", f"{folder}/model.tar"])
        return Path(path), bridge.load(f"{folder}/model.tar", 1)


def beside_peers(seconds: float) -> Iterator[Row]:
    """OpenVINO counts in the faster of float32 and its default precision."""
    path, ours = onnx_minilm()
    vinos = [openvino_model(path, 1, INFERENCE_PRECISION_HINT="f32"), openvino_model(path, 1)]
    for shape in TEXTS:
        feed = tokens(shape)
        runtime = peers.onnxruntime_call(path, feed, 1)
        calls: list[Callable[[], Any]] = [
            functools.partial(ours, **feed),
            runtime,
            *(functools.partial(each, feed) for each in vinos),
        ]
        own, onnxruntime, *vino = milliseconds(calls, float_answer(float_minilm(), feed), seconds)
        for name, other in (("ONNX Runtime", onnxruntime), ("OpenVINO", min(vino))):
            yield Row(f"ONNX MiniLM {_named(shape)}, {name}", ms(own), ms(other), other / own, 1.3, True)


def beside_static(
    name: str,
    original: nn.Module,
    source: nn.Module,
    feed: Callable[[Shape], dict[str, np.ndarray]],
    axes: dict[int, Any],
    shapes: Sequence[Shape],
    bound: float,
    seconds: float,
) -> Iterator[Row]:
    """The first shape is the example."""

    def compiled(shape: Shape, is_open: bool) -> tuple[bridge.CompiledModel, float]:
        example, start = feed(shape), time.perf_counter()
        dims = dict.fromkeys(example, axes) if is_open else None
        mod = bridge.from_pytorch_quantized(source, example, dynamic_shapes=dims)
        return bridge.compile(mod, threads=1), time.perf_counter() - start

    def first_output(model: bridge.CompiledModel, values: dict[str, np.ndarray]) -> Callable[[], Any]:
        flat = [values[spec.name] for spec in model.inputs]
        return lambda: model.run_flat(flat)[0]

    compiled(shapes[0], False)  # A process's first compile also loads TVM's parts.
    (ours, own), (_, other) = compiled(shapes[0], True), compiled(shapes[0], False)
    yield Row(f"{name}, compiling", f"{own:.1f} s", f"{other:.1f} s", own / other, 2)
    for shape in shapes:
        models = (ours, compiled(shape, False)[0])
        calls = [first_output(model, feed(shape)) for model in models]
        own, other = milliseconds(calls, float_answer(original, feed(shape)), seconds)
        yield Row(f"{name} {_named(shape)}, static", ms(own), ms(other), own / other, bound)


def minilm(seconds: float) -> Iterator[Row]:
    source = torch.ao.quantization.quantize_dynamic(float_minilm())
    axes = {0: Dim("batch"), 1: Dim("tokens", max=512)}
    return beside_static("MiniLM", float_minilm(), source, tokens, axes, [(2, 64), *TEXTS], 1.15, seconds)


def resnet50(seconds: float) -> Iterator[Row]:
    model, example = workloads.workload("resnet50")
    source = workloads.fx(model, example)
    shapes = [(batch, 3, 224, 224) for batch in (1, 3, 8)]
    return beside_static("resnet50", model, source, images, {0: Dim("batch")}, shapes, 1.15, seconds)


def unet(seconds: float) -> Iterator[Row]:
    torch.manual_seed(0)
    example = (torch.randn(1, 3, 128, 128),)
    model = workloads.settle(nn.Sequential(networks.UNet(3, 32, 5), nn.Conv2d(32, 2, 1)), example)
    shapes = [(1, 3, 128, 128), (1, 3, 48, 80), (1, 3, 240, 320)]
    axes = {2: Dim("height"), 3: Dim("width")}
    return beside_static("U-Net", model, workloads.fx(model, example), images, axes, shapes, 1.3, seconds)


def memory(_seconds: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        onnx_minilm()[1].save(path := Path(folder, "model.tar"))
        found = measure(probes.random_shapes, path, CALLS)
    for what, name, bound in (("one call at 1x9", "short", 0.5), (f"{CALLS:,} random calls", "peak", 1.1)):
        own, other = found[name], found["largest"]
        yield Row(
            f"Peak memory, {what}, beside one at 4x512",
            f"{own:.0f} MB",
            f"{other:.0f} MB",
            own / other,
            bound,
        )


def _named(shape: Shape) -> str:
    return "x".join(map(str, shape))


PARTS = {"peers": beside_peers, "minilm": minilm, "resnet50": resnet50, "unet": unet, "memory": memory}


if __name__ == "__main__":
    sys.exit(report(PARTS, "open_axes", __doc__, "open"))
