"""Published architectures, as their libraries build them. Only minilm and whisper_encoder have trained weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]
Draw = Callable[[], Inputs]
"""Gives new random inputs."""

TRANSFORMERS = ("vit_tiny", "minilm", "whisper_encoder")
NORMALIZED_BY_LAYER = (*TRANSFORMERS, "convnext_atto")
"""Quantizers are told to leave the norms and the softmax of these in float."""


class _Picked(nn.Module):
    """One output of a model that returns several."""

    def __init__(self, model: nn.Module, key: Any) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[self.key]


def _vision(model: nn.Module, size: int = 224) -> tuple[nn.Module, Draw]:
    """With random weights, activations die out unless the batch norms have seen some data."""

    def draw() -> Inputs:
        return (torch.randn(1, 3, size, size),)

    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    for _ in range(2):
        model.train()(torch.cat([*draw(), *draw()]))
    return model, draw


def _timm(name: str) -> tuple[nn.Module, Draw]:
    import timm

    return _vision(timm.create_model(name))


def _torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _pretrained(name: str, **options: Any) -> Any:
    import transformers

    return transformers.AutoModel.from_pretrained(name, attn_implementation="eager", **options)


def _text() -> Inputs:
    return torch.randint(1000, 20000, (1, 128)), torch.ones(1, 128, dtype=torch.long)


MODELS: dict[str, Callable[[], tuple[nn.Module, Draw]]] = {
    "efficientnet_b0": lambda: _timm("efficientnet_b0"),
    "mobilenet_v3": lambda: _vision(_torchvision("mobilenet_v3_large")),
    "shufflenet_v2": lambda: _vision(_torchvision("shufflenet_v2_x1_0")),
    "convnext_atto": lambda: _timm("convnext_atto"),
    "vit_tiny": lambda: _timm("vit_tiny_patch16_224"),
    "minilm": lambda: (
        _Picked(_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False), 0),
        _text,
    ),
    "whisper_encoder": lambda: (
        _Picked(_pretrained("openai/whisper-tiny").encoder, 0),
        lambda: (torch.randn(1, 80, 3000) * 0.4,),
    ),
    "lraspp": lambda: _vision(
        _Picked(_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None), "out"), 256
    ),
}


def real_model(name: str) -> tuple[nn.Module, list[Inputs]]:
    """The float model and four inputs, the same on every call."""
    torch.manual_seed(0)
    with torch.no_grad():
        model, draw = MODELS[name]()
    return model.eval(), [draw() for _ in range(4)]
