"""A compiled model takes what its source took, and answers as it did."""

import collections
import dataclasses
import pickle
import types

import pytest
import torch
from torch import nn

import bridge
from tests.pytorch import flows

A, B, C = torch.linspace(-1, 1, 24).view(3, 2, 4)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Like a transformers output: a field that is None is left out of the keys."""

    loss: torch.Tensor = None
    logits: torch.Tensor = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, xs, gain, extra, config=None, use_cache=True):
        return Output(logits=self.fc(xs[0] - xs[1]) * gain + extra[7] * extra["sign"] + config.shift)


def config(shift=1.0):
    return types.SimpleNamespace(shift=torch.tensor(shift), dtype=torch.float32)


EXAMPLE = {"xs": [A, B], "gain": 2.0, "extra": {7: C, "sign": -1}, "config": config(), "use_cache": False}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model, path = flows.dynamic(Model()), tmp_path_factory.mktemp("calling") / "model.tar"
    bridge.compile(bridge.from_pytorch_quantized(model, EXAMPLE)).save(path)
    return model, pickle.loads(pickle.dumps(bridge.load(path)))


def test_every_way_to_call(pair):
    model, compiled = pair
    extra = {"sign": -1, 7: A}
    expected = model([C, B], 2.0, extra, config()).logits
    for result in (
        compiled([C, B], 2.0, extra, config(), False),
        compiled((C, B), 2, extra),
        compiled(xs=[C, B], extra=extra, use_cache=False),
        compiled(C, B, A),
        compiled(C, extra_7=A, xs_1=B),
    ):
        torch.testing.assert_close(result.logits, expected)


def test_an_output_is_read_by_key_attribute_or_position(pair):
    result = pair[1](**EXAMPLE)
    assert result.logits is result["logits"] is result[0] is result.to_tuple()[0]
    assert result.loss is None and list(result) == ["logits"] and isinstance(result, dict)
    assert not hasattr(result, "hidden") and pickle.loads(pickle.dumps(result)).loss is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_cache": True}, "use_cache is True, and the model was compiled with False"),
        ({"gain": 2.5}, "gain is 2.5"),
        ({"gain": A}, "gain is array"),
        ({"config": config(2.0)}, "config is SimpleNamespace"),
        ({"extra": {7: C, "sign": 1}}, r"extra\['sign'\] is 1"),
        ({"extra": {7: C, "sign": -1, 8: C}}, "extra must be a dict of 7, 'sign'"),
        ({"xs": [A, B, C]}, "xs must be a list or tuple of 2"),
        ({"xs": A}, "xs must be a list"),
        ({"xs": [A, B[0]]}, "'xs_1' has the shape"),
        ({"mask": A}, "no argument named 'mask'"),
    ],
)
def test_another_call_is_refused_by_name(pair, change, message):
    with pytest.raises(bridge.InputError, match=message):
        pair[1](**EXAMPLE | change)


def test_a_missing_argument(pair):
    with pytest.raises(bridge.InputError, match="'extra' is missing"):
        pair[1]([A, B])


def test_a_tensor_with_the_negative_bit():
    model, negated = flows.dynamic(nn.Sequential(nn.Linear(4, 4))), torch._neg_view(A)
    compiled = bridge.compile(bridge.from_pytorch_quantized(model, negated))
    torch.testing.assert_close(compiled(negated), model(-A))
