"""Small quantized models, and the comparison with their own run."""

import importlib.metadata

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.utils._pytree import tree_leaves

from bridge.dynamo import backend
from tests.pytorch.flows import rounded

needs_entry_point = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tvm_qnn"),
    reason="the project is not installed",
)


class Layer(nn.Module):
    """A Linear as `convert_pt2e` leaves it. Its scales are powers of two, so its results are exact."""

    def __init__(self, inputs=8, outputs=8):
        super().__init__()
        self.register_buffer("codes", torch.randint(-20, 20, (outputs, inputs), dtype=torch.int8))
        self.bias = nn.Parameter(torch.randint(-20, 20, (outputs,)) / 16)

    def forward(self, x):
        weight = torch.ops.quantized_decomposed.dequantize_per_tensor(
            self.codes, 1 / 32, 0, -127, 127, torch.int8
        )
        return nn.functional.linear(rounded(x), weight, self.bias)


class Around(nn.Module):
    """`function(self, *inputs)`, with two quantized layers at hand."""

    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, Layer(), Layer()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def quantized(model, config=None):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model.eval(), config or Int8DynamicActivationInt8WeightConfig())
    return model


def compiled(model, **settings):
    return torch.compile(model, backend=backend, **settings)


def assert_same(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    for y, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if torch.is_tensor(y) and y.numel():
            assert [s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] == [
                s for s, n in zip(expected.stride(), y.shape, strict=True) if n > 1
            ]


def check(fast, model, *inputs, tolerance=1e-5):
    assert_same(fast(*inputs), model(*inputs), tolerance)
