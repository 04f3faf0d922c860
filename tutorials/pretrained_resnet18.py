"""Quantize timm's ResNet-18 with PT2E, compile it and classify photographs. Needs the `pretrained` extra."""

import json
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")
torch.set_grad_enabled(False)


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """What timm.create_model("resnet18") builds, written out so that neither timm nor torchvision is needed."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(image))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def photograph(name):
    pixels = torch.from_numpy(getattr(data, name)()).permute(2, 0, 1)[None] / 255
    pixels = F.interpolate(pixels, (224, 224), mode="bilinear", antialias=True).contiguous()
    return (pixels - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor(
        [0.229, 0.224, 0.225]
    ).view(3, 1, 1)


model = ResNet18().eval()
model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
images = {name: photograph(name) for name in ("chelsea", "coffee", "rocket", "astronaut")}

quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
observed = prepare_pt2e(torch.export.export(model, (images["coffee"],)).module(), quantizer)
for image in images.values():  # A real calibration would use a hundred or so.
    observed(image)
quantized = convert_pt2e(observed)

compiled = bridge.compile(bridge.from_pytorch_quantized(quantized))

ours, theirs, exact = (
    torch.cat([run(image) for image in images.values()]) for run in (compiled, quantized, model)
)
for name, index in zip(images, ours.argmax(1).tolist(), strict=True):
    print(f"{name:10} {labels[str(index)]}")
our_error, their_error = ((side - exact).norm() / exact.norm() for side in (ours, theirs))
print(f"distance from the float model: {our_error:.1%} compiled, {their_error:.1%} in PyTorch")
assert our_error <= 1.2 * their_error
