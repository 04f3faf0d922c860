"""Values that the recording cannot follow are refused: those read into Python, and random ones."""

import concurrent.futures
import ctypes
import io
import os
import pickle
import random
import time
from random import random as draw

import numpy as np
import pytest
import torch

from tests.pytorch.capturing import X, after_a_layer, refusal


def in_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def saved_and_loaded(y):
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_an_array(y):
    array = np.zeros((2, 4), "float32")
    torch.from_numpy(array).copy_(y)
    return torch.tensor(array)


@pytest.mark.parametrize(
    "escape",
    [
        lambda y: y.new([y.max()]),
        lambda y: torch.Tensor([[y.max()]]),
        lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)),
        lambda y: pickle.loads(pickle.dumps(y)),
        saved_and_loaded,
        through_an_array,
        lambda y: float(f"{y.max():.3f}"),
        lambda y: float(f"{y.max()}") > 1000,
        lambda y: float(f"{y.max()}") < -1000,
        lambda y: len(str(y)),
        lambda y: ctypes.c_float.from_address(y.data_ptr()).value,
        lambda y: in_a_thread(lambda: y * 2),
        lambda y: in_a_thread(lambda: int(y.argmax())),
        lambda y: in_a_thread(lambda: bool((y > 1000).any())),
        lambda y: time.perf_counter_ns() % 1000003,
        lambda y: os.urandom(3)[0] + int.from_bytes(os.urandom(3)),
    ],
)
def test_a_value_that_escapes(escape):
    text = refusal(after_a_layer(lambda _, y: y + escape(y)), torch.zeros_like(X))
    assert "culprit" in text and "reads it into Python" in text and "test_escapes.py:" in text


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, y: y + random.random(),
        lambda _, y: y + draw(),
        lambda _, y: -y if random.random() < 1e-9 else y,
        lambda _, y: y[random.choice([0, 1])],
        lambda _, y: y[(order := [0, 1], random.shuffle(order), order)[0]],
        lambda _, y: -y if np.random.rand() < 1e-9 else y,
        lambda _, y: y + torch.from_numpy(np.random.randn(4)).float(),
        lambda _, y: y + torch.randn(4),
    ],
)
def test_random_numbers_are_refused_and_the_generators_left_alone(forward):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), draw

    model = after_a_layer(forward)
    before, text = generators(), refusal(model)
    assert "culprit" in text and "random numbers" in text and "test_escapes.py:" in text
    assert generators() == before
