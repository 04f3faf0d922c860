"""Whole models from transformers and torchao, against their sources and against x86."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torchao import quantization as ao

import bridge
from benchmarks.gpu.cases import distance
from bridge.relay_ops.errors import InputError
from tests.cuda.harness import kernels_of
from tests.pytorch import configs
from tests.pytorch.decoders import WORDS, cache_for, decoder, stream


def for_card(mod, arch=80):
    return bridge.compile(mod, f"cuda -arch=sm_{arch}")._artifact


def test_a_text_model_with_open_axes_and_a_scale_for_each_token(card):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    model = hf.BertModel(
        hf.BertConfig(vocab_size=WORDS, initializer_range=0.2, **sizes), add_pooling_layer=False
    ).eval()
    exact = copy.deepcopy(model)
    ao.quantize_(model, configs.INT8["rows"])

    def call(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(WORDS, mask.shape), "attention_mask": mask}

    axes = {name: {0: Dim("batch"), 1: Dim("tokens")} for name in call(1)}
    packed = for_card(bridge.from_pytorch_quantized(model, call(5, 3), dynamic_shapes=axes))
    kernels, calls = kernels_of(packed), [call(1), call(9, 2, 7), call(70)]
    assert sum("dense by mma" in each for each in kernels) >= 4 and any(
        "attention" in each for each in kernels
    )
    found = card.session(packed, [[x.numpy() for x in each.values()] for each in calls])
    for given, done in zip(calls, found, strict=True):
        source, truth = (each(**given).last_hidden_state.detach().numpy() for each in (model, exact))
        assert (
            distance(done.outputs[0], source) < distance(truth, source) / 2
        )  # A few codes round the other way.


def logits_of(model, cache, calls):
    return [model(**call, cache=cache).logits.detach().float().numpy() for call in calls]


def imported(model, cache):
    example = {"input_ids": torch.ones(1, 3, dtype=torch.long), "cache": cache}
    return bridge.from_pytorch_quantized(model, example, dynamic_shapes={"input_ids": {1: Dim("tokens")}})


def one_layer(quantization, dtype=torch.float32):
    model = decoder("qwen", None).to(dtype)
    ao.quantize_(model, quantization)
    return model


def test_a_4_bit_decoders_session(card):
    model = one_layer(configs.DynamicIntx(torch.int4, ao.PerGroup(32)))
    packed, calls = (
        for_card(imported(model, cache_for(model))),
        list(stream(model, [9], [1, 1, 6, 1], has_mask=False)),
    )
    assert sum("thin" in each and "4-bit" in each for each in kernels_of(packed)) >= 5
    assert any("direct if few" in each for each in kernels_of(packed))
    found = card.session(packed, [[call["input_ids"].numpy()] for call in calls])
    for done, expected in zip(found, logits_of(model, cache_for(model), calls), strict=True):
        assert distance(done.outputs[0], expected) < 0.02


def test_a_bfloat16_decoder_writes_its_static_cache_in_place_and_can_undo_that(shim):
    model = one_layer(configs.Intx(torch.int4, ao.PerGroup(32)), torch.bfloat16)
    packed = for_card(imported(model, hf.StaticCache(model.config, 12)))
    assert sum("by mma on bfloat16" in each for each in kernels_of(packed)) >= 5
    calls = list(stream(model, [6], [1, 2, 1], has_mask=False))
    ids = [call["input_ids"].numpy() for call in calls]

    def scenario(shim):
        session, found = shim.model(packed).session(), []
        for each in ids:
            found.append(session(each)["logits"].astype("float32"))
            for bad in (np.ones((1, 7), "int64"), np.array([[1, WORDS]])):
                with pytest.raises(InputError):
                    session(bad)
        return found

    expected = logits_of(model, hf.StaticCache(model.config, 12), calls)
    assert max(map(distance, shim.call(scenario), expected)) < 0.02


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(8, 24, 3), nn.Linear(24, 40)
        self.quantized = configs.quantized(nn.Linear(40, 40), configs.WEIGHT_ONLY["rows"])

    def forward(self, x):
        y = self.quantized(self.dense(self.conv(x).flatten(2).mT))[:, None]
        return nn.functional.scaled_dot_product_attention(y, y, y)


@pytest.mark.parametrize(("arch", "dtype"), [(80, "float16"), (80, "bfloat16"), (75, "float16")])
def test_16_bit_products_use_tensor_cores_and_are_as_near_the_truth_as_pytorchs(card, arch, dtype):
    torch.manual_seed(0)
    model, x = Mixed().eval().to(getattr(torch, dtype)), torch.randn(2, 8, 7, 8).to(getattr(torch, dtype))
    mod = bridge.from_pytorch_quantized(model, x)
    packed, given = for_card(mod, arch), bridge.runtime.arrays.to_numpy(x)
    assert sum("by mma" in each for each in kernels_of(packed)) == (4 if arch == 80 else 0)
    found, in_float32 = card.run(packed, [given]).outputs[0], bridge.compile(mod)(given).astype("float32")
    assert distance(found.astype("float32"), in_float32) < 1.5 * distance(
        model(x).detach().float().numpy(), in_float32
    )
