"""State in the model itself: each session gives what the source gives, call after call."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import bridge
from tests.pytorch import flows
from tests.pytorch import test_state as patterns
from tests.pytorch.capturing import X, after_a_layer


def assert_follows(model, inputs, example=X, **options):
    twin = copy.deepcopy(model)
    session = bridge.compile(bridge.from_pytorch_quantized(model, example, **options)).session()
    for x in inputs:
        torch.testing.assert_close(session(x), twin(x), rtol=1e-4, atol=1e-4)
    return session


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.h = nn.LSTM(8, 16, 2, batch_first=True), nn.Linear(16, 4), None

    def forward(self, x):
        y, self.h = self.lstm(x, self.h)
        return self.head(y)


def test_a_streaming_lstm():
    model = torch.ao.quantization.quantize_dynamic(Streaming().eval())
    axes = ({0: Dim("batch"), 1: Dim("frames")},)
    compiled = bridge.compile(bridge.from_pytorch_quantized(model, torch.randn(2, 5, 8), dynamic_shapes=axes))
    assert model.h is None
    for batch in (1, 3):
        session, model.h = compiled.session(), None
        for frames in (4, 1, 9, 1):
            x = 3 * torch.randn(batch, frames, 8)
            found, expected = session(x), model(x)
            assert (found - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(bridge.InputError, match="batch"):
        session(x[:2])


@pytest.mark.parametrize(("forward", "initial"), patterns.FOR_SESSIONS)
def test_each_kind_of_state(forward, initial):
    model = after_a_layer(forward, s=copy.deepcopy(initial))
    assert_follows(model, torch.randn(120, *X.shape))


@pytest.mark.parametrize(("forward", "initial"), patterns.FOR_NOTHING)
def test_state_that_no_tensors_can_hold_is_refused(forward, initial):
    model = after_a_layer(forward, s=copy.deepcopy(initial))
    with pytest.raises(bridge.UnsupportedModelError, match=r"self\.culprit\.s|reads it into Python"):
        bridge.from_pytorch_quantized(model, X)
    assert repr(model.culprit.s) == repr(initial)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x):
        self.last = self.last + x
        return self.last


@pytest.mark.parametrize("layer", [patterns.Summing, Remembering])
def test_state_in_a_script(layer):
    model = flows.dynamic(nn.Sequential(nn.Linear(4, 4), layer()))
    session = bridge.compile(
        bridge.from_pytorch_quantized(flows.script_function("script")(model), X)
    ).session()
    for x in torch.randn(4, *X.shape):
        torch.testing.assert_close(session(x), model(x))


def test_an_open_size_that_is_added_to_a_constant_in_place():
    model = after_a_layer(lambda _, y: y + torch.zeros(()).add_(y.shape[0]))
    assert_follows(model, [torch.randn(rows, 4) for rows in (1, 7)], dynamic_shapes=({0: Dim("rows")},))


def test_calibration_takes_no_state():
    """The softmax's result has no scale."""
    layer = flows.Fn(lambda m, y: patterns.only_the_first_time(m, y).softmax(-1), s=None)
    model = flows.eager(nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 4)), (X,))
    model[1][1].s = None
    with pytest.raises(bridge.InputError, match="keeps state takes no calibration"):
        bridge.from_pytorch_quantized(model, X, calibration=[X])


def test_an_input_inside_an_argument_is_no_state():
    class Model(Streaming):
        def forward(self, pair):
            return super().forward(pair[0]) + pair[1]

    model = torch.ao.quantization.quantize_dynamic(Model().eval())
    pairs = [(torch.randn(1, 2, 8), torch.randn(4)) for _ in range(3)]
    session = bridge.compile(bridge.from_pytorch_quantized(model, {"pair": pairs[0]})).session()
    for pair in pairs:
        torch.testing.assert_close(session(pair), model(pair), rtol=0, atol=0.01)
