"""Compile a network that calls an op of your own on a quantized tensor."""

import warnings

import torch
from torch import nn
from torch.ao import quantization

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.

# Seven bits, as PyTorch's own observers choose. With eight, its Linear saturates on a CPU without VNNI.
SCALE, ZERO_POINT = 1 / 63, 64

library = torch.library.Library("tutorial", "FRAGMENT")
library.define("wave(Tensor x, float pace) -> Tensor")
library.impl("wave", lambda x, pace: torch.cos(pace * x), "CPU")


def quantized_wave(x, pace):
    """The op's kernel, which could as well be C++: the compiler cannot see into it."""
    y = torch.from_numpy(pace * x.dequantize().numpy()).cos()
    return torch.quantize_per_tensor(y, SCALE, ZERO_POINT, torch.quint8)


library.impl("wave", quantized_wave, "QuantizedCPU")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.first, self.last = nn.Linear(64, 128), nn.Linear(128, 16)

    def forward(self, x):
        x = torch.ops.tutorial.wave(self.first(self.quant(x)), 3.0)
        return self.dequant(self.last(x))


torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.randn(32, 64)
model = Network().eval()
model.qconfig = quantization.get_default_qconfig("x86")
quantization.prepare(model, inplace=True)
model(x)
quantization.convert(model, inplace=True)

try:
    bridge.from_pytorch_quantized(model, x)
except bridge.UnsupportedModelError as error:
    print(error)


def wave(x, pace):
    """What the op computes, in PyTorch's own ops. The import checks this against the kernel."""
    return torch.quantize_per_tensor(torch.cos(pace * x.dequantize()), SCALE, ZERO_POINT, torch.quint8)


bridge.register_op("tutorial::wave", wave)
mod = bridge.from_pytorch_quantized(model, x)
print("tables in the module:", str(mod).count("qnn.lookup"))

steps = ((bridge.compile(mod)(x) - model(x)).abs().max() / model.last.scale).round()
print(f"steps from PyTorch: {steps:.0f}")
assert steps <= 1

for target in ("llvm -mcpu=haswell", "cuda -arch=sm_90"):  # Compiling needs neither that CPU nor a card.
    launches = bridge.compile(mod, target).manifest.launches
    [fused] = [launch for launch in launches if "qnn.lookup" in launch.ops]
    print(f"{target}: one kernel ({fused.kernel}) runs {', '.join(fused.ops)}")
    assert "qnn.dense" in fused.ops
