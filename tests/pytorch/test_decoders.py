"""Decoders from transformers, unedited, against their sources step by step."""

import copy

import pytest
import torch
import transformers as hf
from torch.export import Dim

import bridge
from tests.harness import updates_in_place
from tests.pytorch.configs import DYNAMIC_INTX, INT8
from tests.pytorch.decoders import WORDS, cache_for, decoder, open_axes, stream


def imported(model, *, has_mask):
    example = next(stream(model, [5, 3], [], has_mask=has_mask))
    given = example | {"cache": cache_for(model)}
    return bridge.from_pytorch_quantized(model, given, dynamic_shapes=open_axes(example))


def assert_follows(session, model, cache, calls):
    for call in calls:
        found, expected = session(**call)["logits"], model(**call, cache=cache).logits
        mask = next((each for name, each in call.items() if "mask" in name), torch.ones(expected.shape[:2]))
        is_real = mask[:, -expected.shape[1] :].bool()
        assert found.shape == expected.shape
        assert (found - expected)[is_real].norm() < 2e-5 * expected[is_real].norm()


@pytest.mark.parametrize("family", ["llama", "qwen", "gpt2", "t5", "whisper"])
def test_prompts_of_several_lengths_and_a_padded_batch(family):
    model = decoder(family)
    mod = imported(model, has_mask=True)
    assert updates_in_place(mod)[-1] == (4 if family == "llama" else 2)
    session = bridge.compile(mod).session()
    for lengths in ([1], [2], [19], [7, 3, 5]):
        session.reset()
        assert_follows(session, model, cache_for(model), stream(model, lengths, [1, 1, 3, 1], has_mask=True))


@pytest.mark.parametrize("quantization", [INT8["rows"], DYNAMIC_INTX["int4"]], ids=["8 bits", "4 bits"])
def test_quantized_activations(quantization):
    """One code that rounds the other way moves what follows it, so both are held against the float model."""
    exact, model = decoder("llama", None), decoder("llama", quantization)
    compiled = bridge.compile(imported(model, has_mask=False))
    assert compiled.manifest.phases == 1
    session, calls = compiled.session(), list(stream(model, [9] * 4, [1] * 8, has_mask=False))
    found = torch.cat([session(**call)["logits"] for call in calls], 1)
    ids = torch.cat([call["input_ids"] for call in calls], 1)
    truth = exact(ids).logits
    for part in (slice(9), slice(9, None)):
        assert (found - truth)[:, part].norm() < 1.2 * (model(ids).logits - truth)[:, part].norm()
        assert (found - model(ids).logits)[:, part].norm() < 0.04 * truth[:, part].norm()


def test_a_sliding_window():
    model = decoder("mistral")
    session = bridge.compile(imported(model, has_mask=False)).session()
    for lengths in ([2], [9, 9]):
        session.reset()
        assert_follows(session, model, cache_for(model), stream(model, lengths, [1] * 8, has_mask=False))


def test_a_static_cache_is_written_in_place_and_refuses_to_overflow():
    model = decoder("llama")
    example = {
        "input_ids": torch.ones(1, 3, dtype=torch.long),
        "past_key_values": hf.StaticCache(model.config, 12),  # The argument's older name.
    }
    mod = bridge.from_pytorch_quantized(model, example, dynamic_shapes={"input_ids": {1: Dim("tokens")}})
    assert updates_in_place(mod)[-1] == 4
    session, cache = bridge.compile(mod).session(), hf.StaticCache(model.config, 12)
    calls = list(stream(model, [6], [1, 2, 1, 2], has_mask=False))
    assert_follows(session, model, cache, calls[:3])
    for ids in (torch.ones(1, 4, dtype=torch.long), torch.tensor([[1, WORDS]])):
        with pytest.raises(bridge.InputError):
            session(input_ids=ids)
    assert_follows(session, model, cache, calls[3:])


def test_a_cache_that_the_model_makes_itself_is_refused_with_the_remedy():
    with pytest.raises(bridge.UnsupportedModelError, match="pass its cache in"):
        bridge.from_pytorch_quantized(decoder("gpt2"), torch.ones(1, 3, dtype=torch.long))


def test_each_stream_starts_after_what_the_cache_held_at_import():
    model = decoder("gpt2")
    (opening, *calls), cache = stream(model, [4], [3, 1, 1], has_mask=False), cache_for(model)
    with torch.no_grad():
        model(**opening, cache=cache)
    axes = {"input_ids": {1: Dim("tokens")}}
    session = bridge.compile(
        bridge.from_pytorch_quantized(model, calls[0] | {"cache": cache}, dynamic_shapes=axes)
    ).session()
    for _ in range(2):
        assert_follows(session, model, copy.deepcopy(cache), calls)
        session.reset()
