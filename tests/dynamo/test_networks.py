"""torchao's models, and whole networks from other libraries."""

import copy
import logging
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao import quantization as ao

from tests.dynamo.models import check, compiled, needs_entry_point, quantized
from tests.pytorch import flows
from tests.pytorch.decoders import WORDS, decoder

CONFIGS = {
    "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
    "4 bits": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}


def perceptron(config, dtype=torch.float32):
    return quantized(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 7)).to(dtype), config)


def products(seen):
    return sum(op.startswith("qnn.") and ("dense" in op or "conv" in op) for op in seen.ops)


@pytest.mark.parametrize(("config", "dtype"), [("dynamic", torch.float32), ("4 bits", torch.bfloat16)])
def test_torchao_is_one_part_and_follows_its_weights(config, dtype, seen):
    model, x = perceptron(CONFIGS[config], dtype), torch.randn(5, 64, dtype=dtype)
    fast, tolerance = compiled(model, dynamic=True), 1e-2
    check(fast, model, x, tolerance=tolerance)
    check(fast, model, x[:3], tolerance=tolerance)
    assert (seen.compiled, products(seen), seen.stayed) == (1, 4, "")
    weight = model[0].weight
    edited = copy.deepcopy(weight)
    edited.qdata[5] = edited.qdata[6]  # No sample of the memory has this row.
    weight.copy_(edited)
    check(fast, model, x, tolerance=tolerance)
    assert seen.compiled == 2


def test_a_torchao_model_without_no_grad_is_compiled_and_has_gradients(seen):
    model, x = perceptron(CONFIGS["4 bits"]), torch.randn(5, 64)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(run(x).sum(), model[0].bias) for run in (compiled(model), model))
    torch.testing.assert_close(ours, theirs)
    assert products(seen) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google/vit-base-patch16-224"])
def test_a_pretrained_transformer_is_one_part(name, seen):
    transformers = pytest.importorskip("transformers")
    exact = transformers.AutoModel.from_pretrained(name).eval()
    model = quantized(copy.deepcopy(exact))
    text = torch.randint(1000, 9000, (2, 24)), (torch.arange(24) < torch.tensor([[24], [17]])).long()
    inputs = (torch.randn(1, 3, 224, 224),) if "vit" in name else text
    flows.assert_within_bound(*(run(*inputs).last_hidden_state for run in (compiled(model), model, exact)))
    assert (len(seen.runs), seen.stayed) == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, seen):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    model = quantized(transformers.LlamaForCausalLM(config), CONFIGS["4 bits"])
    settings = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    prompts = [torch.randint(3, 96, (1, length)) for length in (5, 9, 12)]
    expected = [model.generate(ids, cache_implementation=cache, **settings).logits for ids in prompts]
    model.forward = compiled(model.forward)
    found = [model.generate(ids, cache_implementation=cache, **settings).logits for ids in prompts]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert products(seen) >= 15 * 8 * len(prompts)


@pytest.mark.slow
def test_a_detector_runs_whole(seen):
    detection = pytest.importorskip("torchvision.models.detection")
    exact = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=5)
    images = torch.rand(4, 3, 320, 320)
    for module in exact.modules():  # Its own initial weights would make every activation vanish.
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    exact.head(list(exact.backbone(images * 2 - 1).values()))
    model, x = copy.deepcopy(exact.eval()), images[:1] * 2 - 1
    model.backbone = flows.pt2e(exact.backbone, (x,))
    model.head = flows.pt2e(exact.head, (list(exact.backbone(x).values()),))

    heads = []
    for each in (exact, model):
        each.head.register_forward_hook(lambda _module, _inputs, outputs: heads.append(outputs))
    [found], _, _ = (run([images[0]]) for run in (compiled(model), model, exact))
    for name in ("bbox_regression", "cls_logits"):
        flows.assert_within_bound(*(outputs[name] for outputs in heads))
    assert products(seen) == sum(isinstance(module, nn.Conv2d) for module in exact.modules())
    # Random weights give near ties, so NMS is compared on the same scores.
    exact.head.register_forward_hook(lambda *_: heads[0])
    torch.testing.assert_close([found], exact([images[0]]))
    assert len(found["boxes"]) > 10


@pytest.mark.slow
@needs_entry_point
def test_tutorial(seen, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bridge.dynamo"), "handlers", [])
    runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / "torch_compile.py"))
    assert (seen.compiled, len(seen.runs)) == (2, 4)
    assert "known only when it runs" in seen.stayed


def test_generate_through_a_compiled_forward(seen):
    model, prompt = decoder("llama"), torch.randint(3, WORDS, (2, 6))
    options = {"attention_mask": (torch.arange(6) >= torch.tensor([[0], [2]])).long(), "min_new_tokens": 8}
    expected = model.generate(prompt, max_new_tokens=8, **options)
    model.forward = compiled(model.forward, dynamic=True)
    assert torch.equal(model.generate(prompt, max_new_tokens=8, **options), expected)
    assert (seen.compiled, products(seen), seen.stayed) == (2, 8 * 15, "")
