"""A layer norm that a model spells out gets the layer norm's kernel, and nothing else does."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq

import bridge
from tests.harness import ops

GENERATOR = torch.Generator().manual_seed(0)
X, GAMMA, BETA = (torch.randn(shape, generator=GENERATOR) for shape in ((3, 24, 24), (24,), (1, 1, 24)))


def mean(x, axis=-1):
    return x.mean(axis, keepdim=True)


def spread(x, axis=-1):
    return torch.sqrt(mean((x - mean(x, axis)) ** 2, axis) + 1e-3)


NORMS = {
    "divided": lambda x: GAMMA * ((x - mean(x)) / spread(x)) + BETA,
    "rsqrt": lambda x: BETA + torch.rsqrt(1e-3 + mean((x - mean(x)).square())) * (x - mean(x)) * GAMMA,
    "var": lambda x: (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-3).sqrt() * GAMMA,
    "sums": lambda x: (x - x.sum(-1, keepdim=True) / 24) * (1 / spread(x)),
    "power": lambda x: (x - mean(x)) * (mean((x - mean(x)) ** 2) + 1e-3) ** -0.5,
    "unsqueezed": lambda x: (x - x.mean(-1)[..., None]) / spread(x) + BETA,
}
OTHERS = {
    "unbiased": lambda x: (x - mean(x)) / (x.var(-1, keepdim=True) + 1e-3).sqrt(),
    "another axis": lambda x: (x - mean(x, 1)) / spread(x, 1),
    "a mean along the wrong axis": lambda x: (x - x.mean(-1)[:, None]) / spread(x),
    "not centered": lambda x: (x - mean(x)) / torch.sqrt(mean(x * x) + 1e-3),
    "another count": lambda x: (x - x.sum(-1, keepdim=True) / 23) / spread(x),
}
PARTLY = {
    "a gain after the shift": lambda x: ((x - mean(x)) / spread(x) + BETA) * GAMMA,
    "a gain by row": lambda x: (x - mean(x)) / spread(x) * GAMMA[:, None],
}


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(24, 24), norm

    def forward(self, x):
        return self.linear(x), self.norm(x)


@pytest.mark.parametrize("name", NORMS | OTHERS | PARTLY)
def test_a_spelled_out_norm(name):
    norm = (NORMS | OTHERS | PARTLY)[name]
    mod = bridge.from_pytorch_quantized(tq.quantize_dynamic(Model(norm).eval()), X)
    compiled = bridge.compile(mod)
    torch.testing.assert_close(compiled(X)[1], norm(X), atol=1e-5, rtol=1e-5)
    assert ("nn.layer_norm" in ops(mod)) == (name not in OTHERS)
    assert (ops(mod)[-1] == "nn.layer_norm") == (name in NORMS)
