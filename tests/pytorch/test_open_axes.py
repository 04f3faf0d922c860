"""`dynamic_shapes`: no size is baked in, whatever the model does with it."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import bridge
from benchmarks import networks, workloads
from tests.pytorch import flows, test_float_ops
from tests.pytorch.flows import Fn

BATCH, TOKENS = Dim("batch"), Dim("tokens")
SEQUENCES = ({0: BATCH, 1: TOKENS},)
X = torch.zeros(2, 5, 4)


def after_rounding(function):
    model = nn.Sequential(Fn(lambda _, x: flows.rounded(x)))
    model.culprit = Fn(lambda _, x: function(x))
    return model


def compiled(model, example=X, axes=SEQUENCES):
    return bridge.compile(bridge.from_pytorch_quantized(model, example, dynamic_shapes=axes))


def assert_agree(ours, model, *shapes):
    for shape in shapes:
        x = torch.randn(shape)
        found, expected = tree_leaves(ours(x)), [torch.as_tensor(leaf) for leaf in tree_leaves(model(x))]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def written_in_place(x):
    y = x.clone()
    y[:, 0] += 1
    y[..., ::2].mul_(2)
    return y


def test_sizes_as_numbers_masks_positions_and_views():
    table = torch.randn(64, 4)

    def uses(x):
        batch, tokens, width = x.shape
        causal = torch.ones(tokens, tokens, dtype=torch.bool).tril()
        return (
            x + table[:tokens],
            table[torch.arange(tokens)].expand(batch, -1, -1),
            x.sum(1) / tokens * math.sqrt(width),
            (x @ x.mT).masked_fill(~causal, -math.inf).softmax(-1),
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
            F.scaled_dot_product_attention(x, x, x, causal.mT, is_causal=tokens > 1 and causal is None),
            x.reshape(batch * tokens, 2, 2).transpose(0, 1),
            x[:, tokens // 2 :],
            x[:, -1],
            torch.cat([x.new_zeros(batch, 1, width), x], 1),
            written_in_place(x),
        )

    model = after_rounding(uses)
    ours = compiled(model)
    assert_agree(ours, model, (2, 5, 4), (1, 1, 4), (3, 64, 4), (0, 2, 4))
    with pytest.raises(bridge.InputError, match=r"'tokens' is 65, but .*culprit"):
        ours(torch.zeros(1, 65, 4))


def test_positions_after_a_convolution():
    filters = torch.randn(3, 4, 6)

    def uses(x):
        y = F.conv1d(x.mT, filters, stride=2)
        return y + torch.arange(y.shape[-1])[None, None, :]

    model = after_rounding(uses)
    assert_agree(compiled(model, torch.zeros(2, 20, 4)), model, (1, 6, 4), (3, 37, 4))


def test_a_branch_on_a_size_is_checked_on_each_call():
    model = after_rounding(lambda x: x * 2 if x.shape[1] > 3 else x)
    ours = compiled(model)
    assert_agree(ours, model, (1, 4, 4), (3, 50, 4))
    with pytest.raises(bridge.InputError, match=r"'tokens' is 3, but .*culprit"):
        ours(torch.zeros(1, 3, 4))


def test_a_branch_inside_pytorch_on_a_remainder_is_checked_too():
    model = after_rounding(lambda x: x.tensor_split(2, 1))
    ours = compiled(model)
    assert_agree(ours, model, (1, 9, 4))
    with pytest.raises(bridge.InputError, match="'tokens' is 8"):
        ours(torch.zeros(1, 8, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(2, 20),
        lambda x: sum(x[:, i] for i in range(x.shape[1])),
        lambda x: x * int(x.shape[1]),
        lambda x: torch.stack(x.unbind(1)),
        lambda x: x + torch.ones(5, 1),
    ],
)
def test_what_would_fix_a_size_is_refused_by_layer_and_axis(function):
    with pytest.raises(
        bridge.UnsupportedModelError, match=r"(?s)(?=.*culprit)(?=.*tokens)(?!.*conditions.py)"
    ):
        bridge.from_pytorch_quantized(after_rounding(function), X, dynamic_shapes=({1: TOKENS},))


def test_auto_axes_are_fixed_where_the_model_needs_it():
    model = after_rounding(lambda x: x + torch.ones(5, 1))
    ours = compiled(model, axes={"input": [Dim.AUTO, Dim.AUTO, Dim.STATIC]})
    assert ours.inputs[0].extents == ["input[0]", 5, 4]
    assert_agree(ours, model, (7, 5, 4))


def test_unnamed_axes_are_tied_by_the_checks_of_a_layer():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x, mask):
            torch._assert(x.shape[0] == mask.shape[0], "one mask for each sequence")
            return self.attention(*[flows.rounded(x)] * 3, key_padding_mask=mask)[0]

    model, x, mask = Attention().eval(), torch.randn(3, 7, 4), torch.randn(3, 7)
    ours = compiled(model, [("x", (None, None, 4)), ("mask", (None, None))], None)
    torch.testing.assert_close(ours(x, mask), model(x, mask))
    with pytest.raises(bridge.InputError, match=r"'mask\[1\]' is 6"):
        ours(x, mask[:, 1:])


def test_bounds_and_derived_axes():
    model = after_rounding(torch.neg)
    ours = compiled(model, axes=({0: Dim("batch", min=2), 1: 2 * Dim("pairs") + 1},))
    assert_agree(ours, model, (2, 9, 4))
    for shape in ((1, 5, 4), (2, 6, 4)):
        with pytest.raises(bridge.InputError, match="dynamic_shapes needs"):
            ours(torch.zeros(shape))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"y": {0: BATCH}}, "by their names"),
        (({3: BATCH},), "has 3 axes"),
        (({0: "batch"},), "give a torch.export.Dim"),
        (({0: BATCH, 1: BATCH},), "both 2 and 5"),
        (({1: Dim("tokens", max=4)},), "give one that fits"),
    ],
)
def test_bad_dynamic_shapes(axes, message):
    with pytest.raises(bridge.InputError, match=message):
        bridge.from_pytorch_quantized(after_rounding(torch.neg), X, dynamic_shapes=axes)


FLOWS = {
    "eager": flows.eager,
    "fx": flows.fx,
    "observed": flows.fx_observed,
    "dynamic": flows.dynamic,
    "traced": lambda model, inputs: flows.traced(flows.fx(model, inputs), inputs),
    "pt2e": lambda model, inputs: flows.pt2e(model, inputs, dynamic_shapes=SEQUENCES),
}


@pytest.mark.parametrize("flow", FLOWS)
def test_each_flow_gives_the_static_builds_bits(flow):
    source = FLOWS[flow](
        nn.Sequential(nn.Linear(4, 20), nn.ReLU(), nn.Linear(20, 3)), (torch.randn(2, 50, 4),)
    )
    x = torch.randn(3, 11, 4)
    assert torch.equal(compiled(source)(x), flows.run(source, x))


def test_an_exported_programs_own_axes_stay_open():
    model, axes = after_rounding(lambda x: x.cumsum(1)), ({0: BATCH, 1: Dim("tokens", max=9)},)
    program = torch.export.export(model, (X,), dynamic_shapes=axes)
    ours = bridge.compile(bridge.from_pytorch_quantized(program))
    assert ours.inputs[0].shape == X.shape
    assert_agree(ours, model, (1, 1, 4), (4, 9, 4))
    with pytest.raises(bridge.InputError, match="is 10, but the exported program"):
        ours(torch.zeros(1, 10, 4))
    assert not bridge.compile(bridge.from_pytorch_quantized(program, X)).inputs[0].axes
    assert "Tensor[(2, 5, 4)" in bridge.to_relay(bridge.from_pytorch_quantized(program))


def test_a_unet_takes_the_images_that_pytorch_takes():
    example = (torch.randn(1, 3, 16, 16),)
    model = workloads.settle(networks.UNet(3, 8, 3), example)
    source = flows.fx(model, example)
    ours = compiled(source, example, ({2: Dim("height"), 3: Dim("width")},))
    for x in (torch.randn(1, 3, 4, 36), torch.randn(1, 3, 28, 20)):
        flows.assert_within_bound(ours(x), source(x), model(x))
    with pytest.raises(bridge.InputError, match="'height' is 18"):
        ours(torch.zeros(1, 3, 18, 16))


CATALOGUE = [(kind, at) for kind, functions in test_float_ops.CASES.items() for at in range(len(functions))]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "number"), CATALOGUE)
def test_every_float_op_is_right_at_every_size_that_it_takes(kind, number):
    """The batch and the image are open wherever the op allows it."""
    model, auto = after_rounding(test_float_ops.CASES[kind][number]), Dim.AUTO
    ours = compiled(model, test_float_ops.X, ([auto, None, auto, auto],))
    assert_agree(ours, model, test_float_ops.X.shape)
    for sizes in [(3, 4, 9, 11), (1, 4, 8, 6), (2, 4, 1, 1), (5, 4, 20, 70)]:
        shape = [
            own if type(own) is int else size for own, size in zip(ours.inputs[0].extents, sizes, strict=True)
        ]
        with contextlib.suppress(bridge.InputError):
            assert_agree(ours, model, shape)
