"""A model and checks for tests that one recorded call stands for every call."""

import collections

import pytest
import torch
from torch import nn

import bridge
from bridge.frontend.pytorch import capture_model
from tests.pytorch import flows
from tests.pytorch.flows import Fn

X = torch.linspace(-1, 1, 8).view(2, 4)


def after_a_layer(function, **attributes):
    """`function(self, y)` is the forward of the layer "culprit"."""
    model = flows.dynamic(nn.Sequential(collections.OrderedDict(fc=nn.Linear(4, 4))))
    model.culprit = Fn(function, **attributes).eval()
    return model


def refusal(model, example=X):
    with pytest.raises(bridge.UnsupportedModelError) as raised:
        capture_model(model, example)
    return str(raised.value)


def assert_stands_for_every_call(model, twin):
    graph = capture_model(model, torch.zeros_like(X)).module
    for _ in range(5):
        x = torch.randn_like(X)
        torch.testing.assert_close(graph(x)[0], twin(x), rtol=1e-3, atol=1e-3)
