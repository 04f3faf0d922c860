"""Compile a quantized network that PyTorch cannot run, because it has no quantized sine."""

import warnings

import torch
from torch import nn
from torch.ao import quantization

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.


class Siren(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.first, self.second, self.last = nn.Linear(1, 256), nn.Linear(256, 256), nn.Linear(256, 1)

    def forward(self, x):
        x = torch.sin(100 * self.first(self.quant(x)))
        x = torch.sin(100 * self.second(x))
        return self.dequant(self.last(x))


torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.linspace(-1, 1, 1024)[:, None]
model = Siren()
for layer, gain in ((model.first, 0.05), (model.second, 0.025)):  # As small as a trained network's weights.
    layer.weight *= gain
    layer.bias *= gain
exact = model(x)

model.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
quantization.prepare_qat(model, inplace=True)
model(x)  # Training would go here.
quantization.convert(model.eval(), inplace=True)

try:
    model(x)
except RuntimeError as error:
    print("PyTorch:", str(error)[:60])

mod = bridge.from_pytorch_quantized(model, x)
print("tables in the module:", str(mod).count("qnn.lookup"))
error = (bridge.compile(mod)(x) - exact).norm() / exact.norm()
print(f"distance from the float model: {error:.1%}")
assert error < 0.25
