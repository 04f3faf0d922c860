"""Whole models under QEMU, against this machine."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torchao import quantization as ao

import bridge
from benchmarks import networks, workloads
from benchmarks.arm import models
from benchmarks.arm.__main__ import report_model
from benchmarks.gpu.cases import distance
from tests.arm.harness import each_level, needs_qemu, session
from tests.pytorch import configs
from tests.pytorch.decoders import WORDS, cache_for, decoder

pytestmark = needs_qemu


def mobilenet_v2():
    x = (torch.randn(2, 3, 32, 32),)
    source = workloads.fx(workloads.settle(networks.mobilenet_v2(), x), x)
    return bridge.from_pytorch_quantized(source, x), [x], 0


def text_encoder():
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    model = hf.BertModel(
        hf.BertConfig(vocab_size=WORDS, initializer_range=0.2, **sizes), add_pooling_layer=False
    )
    ao.quantize_(model.eval(), configs.WEIGHT_ONLY["rows"])
    calls = [
        (torch.randint(WORDS, (2, n)), (torch.arange(n) < torch.tensor([[n], [2]])).long())
        for n in (5, 3, 70)
    ]
    axes = {1: Dim("tokens")}
    return bridge.from_pytorch_quantized(model, calls[0], dynamic_shapes=(axes, axes)), calls, 1e-5


def four_bit_decoder():
    model = decoder("qwen", configs.DynamicIntx(torch.int4, ao.PerGroup(32)))
    example = {"input_ids": torch.ones(1, 3, dtype=torch.long), "cache": cache_for(model)}
    mod = bridge.from_pytorch_quantized(model, example, dynamic_shapes={"input_ids": {1: Dim("tokens")}})
    return (
        mod,
        [[torch.randint(WORDS, (1, tokens))] for tokens in (9, 1, 3, 6, 1)],
        0.02,
    )  # A few codes differ.


def recurrent_layers():
    model, x = nn.Sequential(nn.LSTM(10, 21, bidirectional=True)).eval(), torch.randn(6, 3, 10)
    return bridge.from_pytorch_quantized(torch.ao.quantization.quantize_dynamic(model), x), [[x]], 1e-5


@functools.cache
def with_results(make):
    torch.manual_seed(0)
    mod, calls, tolerance = make()
    here, calls = bridge.compile(mod).session(), [[x.numpy() for x in call] for call in calls]
    return mod, [(call, here.run_flat(call)[0]) for call in calls], tolerance


@each_level
@pytest.mark.parametrize("make", [mobilenet_v2, text_encoder, four_bit_decoder, recurrent_layers])
def test_small_ones(make, isa):
    mod, calls, tolerance = with_results(make)
    there = session(isa, mod)
    for call, expected in calls:
        assert distance(there.run_flat(call)[0], expected) <= tolerance and np.ptp(expected) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", models.MODELS)
def test_real_ones(name):
    assert report_model(name)
