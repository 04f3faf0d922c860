"""Multiply two quantized tensors in integers. PyTorch's eager mode fails on this, and FX mode uses float."""

import warnings

import torch
from torch import nn
from torch.ao import quantization

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant_q, self.quant_k = quantization.QuantStub(), quantization.QuantStub()
        self.dequant = quantization.DeQuantStub()

    def forward(self, q, k):
        return self.dequant(torch.matmul(self.quant_q(q), self.quant_k(k).transpose(-2, -1)))


torch.manual_seed(0)
q, k = torch.randn(2, 64, 3, 49, 32)
model = Scores().eval()
model.qconfig = quantization.default_qconfig
quantization.prepare(model, inplace=True)
exact = model(q, k)
quantization.convert(model, inplace=True)

mod = bridge.from_pytorch_quantized(model, (q, k))
assert "qnn.batch_matmul" in str(mod)
error = (bridge.compile(mod)(q=q, k=k) - exact).norm() / exact.norm()
print(f"distance from the float model: {error:.1%}")
assert error < 0.05
