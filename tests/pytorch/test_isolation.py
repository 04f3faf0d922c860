"""An import leaves no trace on the model, on torch's flags or on other threads."""

import concurrent.futures
import copy
import queue
import random
import threading
import time
import warnings

import pytest
import torch
from torch import nn

import bridge
from bridge.frontend.pytorch import capture_model
from tests.pytorch import flows
from tests.pytorch.capturing import X, after_a_layer, assert_stands_for_every_call
from tests.pytorch.test_escapes import in_a_thread


class Adapter(nn.Module):
    """Folds a low-rank update into its weight for inference, as LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.weight, self.update = nn.Parameter(torch.randn(2**17, 4)), torch.randn(1, 4)
        self.is_merged = False

    def train(self, mode=True):
        if not mode and not self.is_merged:
            self.weight.data += self.update
            self.weight.requires_grad, self.is_merged = False, True
        return super().train(mode)

    def forward(self, x):
        return x @ self.weight[:4]


def test_an_override_of_train_is_honoured_and_undone():
    model = nn.Sequential(flows.dynamic(nn.Sequential(nn.Linear(4, 4))), Adapter())
    weight = model[1].weight.clone()
    assert_stands_for_every_call(model, copy.deepcopy(model).eval())
    assert torch.equal(model[1].weight, weight) and model[1].weight.requires_grad
    assert model.training and model[1].training and not model[1].is_merged and not model[0].training


def test_a_lazy_layer_stays_lazy():
    model = after_a_layer(lambda m, y: m.lazy(y), lazy=nn.LazyLinear(3))
    with pytest.raises(bridge.BridgeError):
        capture_model(model, X)
    assert model.culprit.lazy.has_uninitialized_params() and model(X).shape == (2, 3)


def test_imports_beside_each_other_leave_everything_as_it_was():
    def flags():
        return (
            torch.compiler.is_compiling(),
            torch.compiler.is_exporting(),
            torch.backends.mha.get_fastpath_enabled(),
            list(warnings.filters),
            [(module.training, set(vars(module))) for module in model.modules()],
        )

    model = after_a_layer(lambda _, y: time.sleep(0.01) or y.sin()).train()
    failing = after_a_layer(lambda _, y: time.sleep(0.02) or y.view(3))
    capture_model(model, X)
    before, start = flags(), threading.Barrier(4)

    def imported(source):
        start.wait()
        return bridge.from_pytorch_quantized(source, X)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(imported, source) for source in (model, failing, model, model)]
    assert isinstance(futures.pop(1).exception(), bridge.InputError)
    assert all(flows.ops_of(future.result())["sin"] == 1 for future in futures)
    assert flags() == before


def test_another_thread_can_run_the_model_meanwhile():
    def forward(_, y):
        if threading.get_ident() == importer:
            results.put(in_a_thread(lambda: (model(X), random.random())))
        return y.sin()

    importer, results = threading.get_ident(), queue.SimpleQueue()
    model = after_a_layer(forward)
    capture_model(model, X)
    for _ in range(3):
        output, number = results.get_nowait()
        assert torch.equal(output, model.fc(X).sin()) and isinstance(number, float)
