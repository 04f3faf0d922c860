"""The float networks that the workloads are made of, with random weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sine(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return torch.sin(100 * z)


def siren() -> nn.Module:
    net = nn.Sequential(nn.Linear(1, 256), Sine(), nn.Linear(256, 256), Sine(), nn.Linear(256, 1))
    with torch.no_grad():  # Keep 100 * z within a few periods, as a trained SIREN does.
        for layer, gain in ((net[0], 0.05), (net[2], 0.025)):
            layer.weight *= gain
            layer.bias *= gain
    return net


class Scores(nn.Module):
    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        return torch.matmul(q, k.transpose(-2, -1))


def conv_bn(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, relu: bool = False
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([nn.ReLU()] if relu else []))


class Residual(nn.Module):
    def __init__(self, body: nn.Module, skip: nn.Module | None = None, relu: bool = True) -> None:
        super().__init__()
        self.body, self.skip, self.relu = body, skip or nn.Identity(), relu

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x) + self.skip(x)
        return F.relu(y) if self.relu else y


def head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def resnet(depths: Sequence[int], bottleneck: bool) -> nn.Module:
    layers, width = [conv_bn(3, 64, 7, 2, relu=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            mid, stride = 64 << stage, 2 if stage and not block else 1
            out = mid * 4 if bottleneck else mid
            if bottleneck:
                body = [
                    conv_bn(width, mid, 1, relu=True),
                    conv_bn(mid, mid, 3, stride, relu=True),
                    conv_bn(mid, out, 1),
                ]
            else:
                body = [conv_bn(width, mid, 3, stride, relu=True), conv_bn(mid, out, 3)]
            skip = conv_bn(width, out, 1, stride) if (stride, width) != (1, out) else None
            layers.append(Residual(nn.Sequential(*body), skip))
            width = out
    return nn.Sequential(*layers, *head(width))


def mobilenet_v2() -> nn.Module:
    layers, width = [conv_bn(3, 32, 3, 2, relu=True)], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2)]
    for expand, out, repeats, first_stride in [*stages, (6, 320, 1, 1)]:
        for block in range(repeats):
            stride, mid = 1 if block else first_stride, width * expand
            body = nn.Sequential(
                *([conv_bn(width, mid, 1, relu=True)] if expand > 1 else []),
                conv_bn(mid, mid, 3, stride, mid, relu=True),
                conv_bn(mid, out, 1),
            )
            layers.append(Residual(body, relu=False) if (stride, width) == (1, out) else body)
            width = out
    return nn.Sequential(*layers, conv_bn(width, 1280, 1, relu=True), *head(1280))


class UNet(nn.Module):
    """One level, with those below it inside."""

    def __init__(self, inputs: int, width: int, levels: int) -> None:
        super().__init__()

        def pair(channels: int) -> nn.Module:
            return nn.Sequential(conv_bn(channels, width, 3, relu=True), conv_bn(width, width, 3, relu=True))

        self.enter, self.below = pair(inputs), None
        if levels > 1:
            up = (
                nn.ConvTranspose2d(2 * width, width, 2, 2)
                if levels % 2
                else nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), conv_bn(2 * width, width, 1))
            )
            self.below = nn.Sequential(nn.MaxPool2d(2), UNet(width, 2 * width, levels - 1), up)
            self.leave = pair(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return x if self.below is None else self.leave(torch.cat([x, self.below(x)], 1))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, tokens: int, batch: int = 1) -> None:
        super().__init__()
        self.split, self.join = (batch, tokens, heads, width // heads), (batch, tokens, width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.n1, self.n2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).reshape(self.split).transpose(1, 2) for f in (self.q, self.k, self.v))
        weights = torch.softmax(torch.matmul(q, k.transpose(-2, -1)) * self.split[-1] ** -0.5, -1)
        x = self.n1(x + self.o(torch.matmul(weights, v).transpose(1, 2).reshape(self.join)))
        return self.n2(x + self.down(F.gelu(self.up(x))))


class DistilBert(nn.Module):
    """The pretrained sentiment classifier from Hugging Face, returning its logits."""

    NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(self.NAME)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    @classmethod
    def tokens(cls, batch: int, length: int) -> tuple[Tensor, Tensor]:
        from transformers import AutoTokenizer

        text = "The film starts slowly, but its last hour is warm, funny and well worth the wait. " * length
        encoded = AutoTokenizer.from_pretrained(cls.NAME)(
            [text] * batch, max_length=length, truncation=True, return_tensors="pt"
        )
        return encoded["input_ids"], encoded["attention_mask"]
