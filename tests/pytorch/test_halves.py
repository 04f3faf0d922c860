"""bfloat16 and float16 models take and return their dtype, and compute in float32."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import bridge
from bridge.frontend.pytorch import capture_model
from tests.pytorch import configs, test_float_ops
from tests.pytorch.configs import DEPTH, float_weights, linears, products, quantized
from tests.pytorch.flows import Fn, distance, ops_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_quantized_layers_are_as_near_to_float_as_torchaos(dtype):
    chosen = {
        "w8a8": configs.INT8["asymmetric_rows"],
        "w8": configs.WEIGHT_ONLY["rows"],
        "packed": configs.WEIGHT_ONLY["packed"],
        "w4a8": configs.DYNAMIC_INTX["int4"],
    }
    with torch.random.fork_rng():
        exact = linears(dict.fromkeys(chosen), dtype).float()
    model, x = linears(chosen, dtype), torch.randn(7, 5, DEPTH).to(dtype)
    mod = bridge.from_pytorch_quantized(model, x[:2], dynamic_shapes=({0: Dim("batch")},))
    assert [side for _, side, _ in products(mod).values()] == ["int8", "float32", "float32", "int8"]
    ours, theirs, exact = bridge.compile(mod)(x), model(x), exact(x.float())
    for name in chosen:
        assert ours[name].dtype == dtype
        assert distance(ours[name].float(), theirs[name].float()) < 0.012
        assert distance(ours[name].float(), exact[name]) < 1.05 * distance(theirs[name].float(), exact[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_a_table_stays_at_16_bits_and_only_the_output_is_rounded(dtype):
    table, norm = nn.Embedding(50, DEPTH, dtype=dtype), nn.RMSNorm(DEPTH, 1e-5, dtype=dtype)
    head = quantized(nn.Linear(DEPTH, 9, dtype=dtype), configs.WEIGHT_ONLY["int4"])
    model, ids = nn.Sequential(table, norm, head), torch.arange(50).view(2, 25)
    mod = bridge.from_pytorch_quantized(torch.export.export(model, (ids,)))
    assert not float_weights(mod)
    assert (ops_of(mod)["qnn.widen"], ops_of(mod)["qnn.narrow"]) == (1, 1)
    weight = head.weight.qdata * head.weight.scale.float()
    exact = copy.deepcopy(model[:2]).float()(ids) @ weight.T + head.bias.float()
    ours = bridge.compile(mod)(ids)
    torch.testing.assert_close(ours, exact.to(dtype))
    assert (ours == exact.to(dtype)).float().mean() > 0.98


def test_the_model_sees_its_own_dtypes_and_numbers():
    def forward(self, x):
        assert (x * 2).dtype == self.layer(x).dtype == torch.bfloat16
        lowest = torch.finfo(x.dtype).min
        return (
            x == 0.1,
            x.masked_fill(x > 0, lowest),
            (x / 0).nan_to_num(),
            x * torch.ones(DEPTH),
            self.layer(x),
        )

    model = Fn(forward, layer=linears({"w": configs.WEIGHT_ONLY["rows"]}, torch.bfloat16)["w"])
    x = torch.tensor([0.1, -2.0, 0.0, 3.0]).repeat(2, DEPTH // 4).bfloat16()
    torch.testing.assert_close(capture_model(model, x).module(x)[:-1], model(x)[:-1], rtol=0, atol=0)


CASES = {kind: cases for kind, cases in test_float_ops.CASES.items() if kind != "recurrent"} | {
    "convolutions": [lambda x: torch.conv2d(x, test_float_ops.W.bfloat16().to(x.dtype), groups=2)]
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_each_op_gives_pytorchs_dtype_and_the_float32_result(kind):
    x, tried = test_float_ops.X.bfloat16(), 0
    for function in CASES[kind]:
        try:
            narrow, wide = (tree_leaves(function(given)) for given in (x, x.float()))
        except RuntimeError:  # The case has float32 weights, or PyTorch has no such kernel.
            continue
        found = capture_model(test_float_ops.Applied([function]), x).module(x)[:-1]
        expected = tuple(exact.to(like.dtype) for exact, like in zip(wide, narrow, strict=True))
        torch.testing.assert_close(found, expected, equal_nan=True)
        tried += 1
    assert tried
