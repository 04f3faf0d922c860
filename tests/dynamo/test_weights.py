"""Weights that change, and gradients."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests.dynamo.models import Around, Layer, assert_same, check, compiled

CHANGES = {
    "one element": lambda layer: layer.codes[7, 50].add_(30),
    "load_state_dict": lambda layer: layer.load_state_dict(Layer(128, 64).state_dict()),
    "new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
    "new data": lambda layer: setattr(layer.codes, "data", layer.codes.flip(0)),
    "through data": lambda layer: layer.codes.data.neg_(),
    "through NumPy": lambda layer: layer.bias.detach().numpy().put(41, 9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, seen):
    model, x = Layer(128, 64), torch.randn(4, 128)
    fast = compiled(model, options={"cache_dir": None})
    before = fast(x)
    CHANGES[change](model)
    for _ in range(2):
        check(fast, model, x)
    assert not torch.equal(before, model(x))
    assert (seen.compiled, len(seen.runs)) == (2, 3)


def test_inference_mode(seen):
    with torch.inference_mode():
        model, x = Around(lambda m, x: x.add_(m.a(x))), torch.randn(4, 8)
        fast = compiled(model)
        for _ in range(2):
            assert_same(fast(x.clone()), model(x.clone()))
            model.a.load_state_dict(Layer().state_dict())
    assert len(seen.runs) == 2


def test_modules_that_share_a_graph_keep_their_own_weights(seen):
    models, x = [Layer() for _ in range(4)], torch.randn(4, 8)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for model in models * 2:
            check(compiled(model), model, x)
    assert (seen.compiled, len(seen.runs)) == (4, 8)
    for model in models:  # One change to each is not weights that keep changing.
        model.codes.neg_()
        check(compiled(model), model, x)
    assert seen.compiled == 8 and not seen.lines("keep changing")
    codes, artifact = weakref.ref(models[0].codes), weakref.ref(seen.runs[8])
    seen.runs.clear()
    del models[0]
    gc.collect()
    assert codes() is None and artifact() is None


def test_threads_share_one_compilation(seen):
    model, inputs = Layer().requires_grad_(False), torch.randn(4, 4, 8).unbind()
    fast = compiled(model)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), list(map(model, inputs)))
    assert seen.compiled == 1


def test_state_that_is_replaced_on_each_call_becomes_an_input(seen):
    def step(m, x):
        m.state = m.a(x + m.state).clamp(-2, 2)
        return m.state

    model, x = Around(step), torch.randn(4, 8)
    results = []
    for run in (model, compiled(model)):
        model.state = torch.zeros(4, 8)
        results.append([run(x) for _ in range(12)])
    assert_same(*results)
    assert (seen.compiled, len(seen.runs)) == (4, 12)
    assert seen.lines("keep changing")


def test_weights_that_settle_are_frozen_again(seen):
    model, x = Layer(), torch.randn(4, 8)
    fast = compiled(model)
    for _ in range(8):
        model.codes.add_(1)
        check(fast, model, x)
    assert seen.compiled == 4
    check(fast, model, x)
    assert seen.compiled == 5 and len(seen.runs[-1].inputs) == 1


def beside_a_layer(m, x, y):
    with torch.no_grad():
        fixed = m.b(x)
    return (m.a(x.detach()) * y.sin() * x).t() * 2, fixed


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
def test_gradients_are_pytorchs(seen):
    def gradients(run):
        x = start.clone().requires_grad_()
        y, fixed = run(x, x * 3)
        assert not fixed.requires_grad
        first = torch.autograd.grad(y.mul_(2).sum(), [x, model.a.bias], create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), x)

    model, start = Around(beside_a_layer), torch.randn(4, 8)
    with torch.enable_grad():
        torch.testing.assert_close(gradients(compiled(model)), gradients(model))
    assert seen.ops.count("qnn.dense") == 2


def test_backward_raises_if_an_input_has_changed(seen):
    x = torch.randn(4, 8)
    with torch.enable_grad():
        y = compiled(Layer())(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="changed in place before the backward pass"):
            y.sum().backward()
    assert len(seen.runs) == 1


def test_tangents_are_kept():
    model, x = Around(lambda m, x, y: m.a(x) * y), torch.randn(4, 8)
    fast = compiled(model)
    fast(x, x + 1)
    with forward_ad.dual_level():
        y = fast(x, forward_ad.make_dual(x + 1, torch.ones(4, 8)))
        assert_same(forward_ad.unpack_dual(y).tangent, model.a(x))
