"""A function for each of the benchmarks' models, which gives its module. Some download weights."""

import functools
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import bridge
from benchmarks import networks, real_models, workloads
from benchmarks.gpu.__main__ import NAMES
from benchmarks.sources import Sources

imported = bridge.from_pytorch_quantized


def workload(name, batch):
    network, inputs = workloads.workload(name, batch)
    return imported(workloads.best_pytorch_int8(name, network, inputs), inputs)


def real_model(name):
    pytest.importorskip("timm")
    with tempfile.TemporaryDirectory() as folder:
        return bridge.from_onnx_quantized(Sources(name, 1, Path(folder)).onnx_file("static"))


def low_bit(scheme, model):
    from transformers import AutoModel

    from benchmarks import low_bit

    if model in low_bit.PRETRAINED:
        x = torch.randint(1000, 9000, (1, 128)) if model == "minilm" else torch.randn(1, 3, 224, 224)
        source = low_bit.LastHiddenState(AutoModel.from_pretrained(low_bit.PRETRAINED[model]))
    else:  # The stack repeats its first two layers.
        layers = low_bit.float_layers()
        x, source = torch.randn(model, low_bit.WIDTH), nn.Sequential(next(layers), next(layers))
    return imported(low_bit.quantized(source, low_bit.SCHEMES[scheme].config), x)


def open_minilm():
    from huggingface_hub import hf_hub_download

    return bridge.from_onnx_quantized(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def open_resnet50():
    network, inputs = workloads.workload("resnet50")
    return imported(workloads.fx(network, inputs), inputs, dynamic_shapes=({0: Dim("batch")},))


def open_unet():
    inputs = (torch.randn(1, 3, 128, 128),)
    network = workloads.settle(nn.Sequential(networks.UNet(3, 32, 5), nn.Conv2d(32, 2, 1)), inputs)
    return imported(
        workloads.fx(network, inputs), inputs, dynamic_shapes=({2: Dim("height"), 3: Dim("width")},)
    )


def decoder(bits):
    from benchmarks.generation import models

    return models.imported(models.language_model(bits))


MODELS = {
    f"{make.__name__} {' '.join(map(str, arguments))}".strip(): functools.partial(make, *arguments)
    for make, *arguments in [
        *((workload, name, batch) for name in (*NAMES, "axis1", "distilbert") for batch in (1, 32)),
        *((real_model, name) for name in real_models.MODELS),
        *(
            (low_bit, scheme, model)
            for scheme in ("a8w8", "a8w4", "w8", "w4")
            for model in (1, 16, 256, "minilm", "vit")
        ),
        *((make,) for make in (open_minilm, open_resnet50, open_unet)),
        *((decoder, bits) for bits in (8, 4)),
    ]
}
