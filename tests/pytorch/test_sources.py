"""Every kind of model, and every form of inputs and outputs."""

import copy
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.utils._pytree import tree_leaves

import bridge
from benchmarks.networks import EncoderLayer
from benchmarks.workloads import settle
from bridge.frontend.pytorch import capture_model, load_model
from bridge.relay_ops.ir.graph import Graph
from tests.pytorch import flows
from tests.pytorch.flows import Fn, assert_within_bound, distance, float_products, ops_of, script_function


def small_network():
    x = torch.randn(4, 3, 8, 8)
    stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    head = nn.Sequential(nn.Dropout(), nn.Linear(72, 24))
    return settle(
        nn.Sequential(OrderedDict(stem=stem, pool=nn.MaxPool2d(2), flat=nn.Flatten(), head=head)), (x,)
    ), x


def product_layers(mod):
    return [node.layer for node in Graph(mod).nodes if node.op in ("qnn.conv2d", "qnn.dense")]


def input_names(mod):
    return [parameter.layer for parameter in Graph(mod).parameters]


def captured_output(model, example, *inputs):
    """What the captured graph computes. Quicker than compiling it, where only capture is in question."""
    return capture_model(model, example).module(*inputs)[0]


def saved(script, folder):
    script.save(folder / "model.pt")
    return folder / "model.pt"


def exported(model, x, folder):
    torch.export.save(bridge.export_quantized(model, x), folder / "model.pt2")
    return folder / "model.pt2"


def frozen(script):
    return script_function("freeze")(script.eval())


def run_often(script, x):
    for _ in range(4):
        script(x)
    return script


# Each gives the arguments of from_pytorch_quantized.
FORMS = {
    "traced": lambda model, x, _: [flows.traced(model, x)],
    "scripted": lambda model, x, _: [script_function("script")(model), x],
    "frozen": lambda model, x, _: [run_often(frozen(flows.traced(model, x)), x), x],
    "path of a trace": lambda model, x, folder: [saved(flows.traced(model, x), folder)],
    "reloaded": lambda model, x, folder: [load_model(saved(script_function("script")(model), folder)), x],
    "exported": lambda model, x, _: [bridge.export_quantized(model, x)],
    "path of an export": lambda model, x, folder: [exported(model, x, folder)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_model_is_the_same_graph(form, tmp_path):
    model, x = small_network()
    quantized = flows.fx(model, (x,))
    source, *example = FORMS[form](quantized, x, tmp_path)
    mod = bridge.from_pytorch_quantized(source, *example)
    assert product_layers(mod) == ["stem.0", "head.1"] and input_names(mod) == ["input"]
    assert ops_of(mod) == ops_of(bridge.from_pytorch_quantized(quantized, x))
    assert torch.equal(captured_output(source, example or None, x), captured_output(quantized, x, x))


def _pt2e_program(model, inputs):
    return torch.export.export(flows.pt2e(model, inputs), inputs)


FLOWS = {
    "eager": (flows.eager, flows.eager),
    "eager observed": (flows.eager_observed, flows.eager),
    "eager QAT": (flows.eager_qat, flows.eager_qat),
    "FX observed": (flows.fx_observed, flows.fx),
    "FX QAT": (flows.fx_qat, flows.fx_qat),
    "traced QAT": (lambda model, inputs: flows.traced(flows.fx_qat(model, inputs), inputs), flows.fx_qat),
    "reference": (flows.reference, flows.reference),
    "PT2E observed": (flows.pt2e_prepared, flows.pt2e),
    "PT2E program": (_pt2e_program, flows.pt2e),
    "PT2E QAT": (lambda *args: flows.pt2e(*args, is_qat=True), flows.pt2e),
}


@pytest.mark.parametrize("flow", [*list(FLOWS)[:-1], pytest.param("PT2E QAT", marks=pytest.mark.slow)])
def test_every_flow_gives_integer_products(flow):
    model, x = small_network()
    model.head[0].p = 0.0
    source, runnable = (make(model, (x,)) for make in FLOWS[flow])
    mod = bridge.from_pytorch_quantized(source, torch.zeros_like(x))
    assert [name.removeprefix("1.") for name in product_layers(mod)] == ["stem.0", "head.1"]
    assert not float_products(mod)
    assert_within_bound(bridge.compile(mod)(x), runnable(x), model(x))


def test_dynamic_pt2e():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)), torch.randn(2, 5, 16)
    quantized = flows.pt2e(model, (x,), is_dynamic=True)
    mod = bridge.from_pytorch_quantized(quantized)
    assert ops_of(mod)["qnn.choose_params"] == ops_of(mod)["qnn.dense"] == 2
    assert distance(bridge.compile(mod)(x * 3), quantized(x * 3)) < 1e-3


def test_pt2e_with_narrow_signed_codes_and_scales_on_axis_1():
    decomposed, scales = torch.ops.quantized_decomposed, torch.linspace(0.01, 0.02, 16)
    codes = torch.randint(-7, 8, (12, 16), dtype=torch.int8)

    def forward(_, x):
        narrow = (0.05, -3, -31, 31, torch.int8)
        x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *narrow), *narrow)
        return x @ decomposed.dequantize_per_channel(codes, scales, None, 1, -7, 7, torch.int8).T

    x = torch.randn(9, 16)
    mod = bridge.from_pytorch_quantized(torch.export.export(Fn(forward), (x,)))
    assert not float_products(mod)
    assert distance(bridge.compile(mod)(x), forward(None, x)) < 1e-3


def test_pytorchs_own_quantized_attention_and_lstm():
    def forward(self, x):
        x, _ = self.lstm(x)
        return self.attention(x, x, x)[0]

    model, x = (
        Fn(forward, lstm=nn.LSTM(8, 8), attention=nn.MultiheadAttention(8, 2)).eval(),
        torch.randn(3, 8, 8),
    )
    quantized = flows.eager(model, (x,), tq.default_qconfig)
    assert_within_bound(captured_output(quantized, x, x), quantized(x), model(x))


@pytest.mark.parametrize("prepare", [flows.eager_observed, flows.fx_observed, flows.fx_qat])
def test_the_model_is_left_as_it_was(prepare):
    model, x = small_network()
    source = prepare(model, (x,)).apply(tq.enable_observer).train()
    before = copy.deepcopy(source.state_dict())
    attributes = [set(vars(module)) for module in source.modules()]
    first = captured_output(source, x * 100, x)
    assert all(module.training for module in source.modules())
    assert attributes == [set(vars(module)) for module in source.modules()]
    torch.testing.assert_close(dict(source.state_dict()), dict(before), rtol=0, atol=0)
    assert torch.equal(first, captured_output(source, torch.zeros_like(x), x))


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 6)

    def forward(self, x, steps, gain: float = 2.0):
        return self.layer(x) * gain + steps


SEVERAL = (torch.linspace(-1, 1, 12).view(3, 4), torch.arange(6))


@pytest.mark.parametrize(
    ("example", "names"),
    [
        (SEVERAL, ["x", "steps"]),
        ([tensor.numpy() for tensor in SEVERAL], ["x", "steps"]),
        ({"steps": SEVERAL[1], "gain": 2.0, "x": SEVERAL[0]}, ["x", "steps"]),
        ([("steps", ((6,), "int64")), ("x", (3, 4))], ["steps", "x"]),
        ([("my input.é", [3, 4]), ("b-2", ([6], torch.int64))], ["my input.é", "b-2"]),
    ],
)
@pytest.mark.parametrize("form", [lambda model: model, lambda model: bridge.export_quantized(model, SEVERAL)])
def test_forms_of_example_inputs(example, names, form):
    model = flows.dynamic(Several())
    source = form(model)
    if source is not model and isinstance(example, dict):  # The export has the number built in.
        example = {name: value for name, value in example.items() if name != "gain"}
    captured = capture_model(source, example)
    if source is not model and names[0] == "steps":
        names = ["x", "steps"]
    assert list(captured.call.inputs) == names
    by_dtype = {tensor.dtype: tensor for tensor in SEVERAL}
    (output,) = captured.module(*(by_dtype[tensor.dtype] for tensor in captured.call.inputs.values()))
    torch.testing.assert_close(output, model(*SEVERAL))


def test_a_script_takes_names_in_order_and_keeps_its_dtypes():
    script = flows.traced(flows.dynamic(Several()), SEVERAL)
    compiled = bridge.compile(bridge.from_pytorch_quantized(script, [("steps", (3, 4)), ("x", (6,))]))
    torch.testing.assert_close(compiled(x=SEVERAL[1], steps=SEVERAL[0]), script(*SEVERAL))


def test_a_script_takes_keywords_and_defaults():
    script = script_function("script")(flows.dynamic(Several()))
    for extra in ({}, {"gain": 3.0}):
        example = dict(zip(("x", "steps"), SEVERAL, strict=True)) | extra
        torch.testing.assert_close(captured_output(script, example, *SEVERAL), script(**example))


def test_an_export_with_a_dynamic_batch_is_imported_at_one_size():
    x = torch.randn(4, 8)
    quantized = flows.pt2e(
        nn.Sequential(nn.Linear(8, 8)), (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    )
    assert Graph(bridge.from_pytorch_quantized(quantized)).outputs[0].shape == (4, 8)
    x = torch.randn(7, 8)
    torch.testing.assert_close(captured_output(quantized, [("input", (7, 8))], x), quantized(x))


def test_nested_inputs_and_structured_outputs():
    def forward(self, batch):
        y = self.layer(batch["images"][1]) + batch["shift"]
        return {
            "pair": Pair(y, y),
            "list": [y.argmax(), None],
            "input": batch["shift"],
            "fixed": (torch.ones(2),),
        }

    model = flows.dynamic(Fn(forward, layer=nn.Linear(4, 6)))
    batch = {"images": list(torch.randn(2, 3, 4)), "shift": torch.randn(6)}
    mod = bridge.from_pytorch_quantized(model, (batch,))
    assert input_names(mod) == ["x_images_0", "x_images_1", "x_shift"]
    result = bridge.compile(mod)(*tree_leaves(batch))
    torch.testing.assert_close(result, model(batch))
    assert result["pair"]._fields == Pair._fields and isinstance(result["list"], list)
    program = bridge.export_quantized(model, (batch,))
    torch.testing.assert_close(program.module()(*tree_leaves(batch)), model(batch))


def test_a_layer_called_twice_has_one_copy_of_its_weights():
    model = flows.dynamic(Fn(lambda self, x: self.layer(self.layer(x)), layer=nn.Linear(9, 9)))
    constants = capture_model(model, np.zeros((2, 9), "float32")).module.buffers()
    assert [constant.shape for constant in constants if constant.dtype == torch.int8] == [(9, 9)]


def test_a_program_decomposed_to_core_ops():
    x = torch.randn(1, 6, 16)
    program = bridge.export_quantized(flows.fx(EncoderLayer(16, 2, 6, 1), (x,)), x)
    decomposed = program.run_decompositions()
    assert not float_products(bridge.from_pytorch_quantized(decomposed))
    torch.testing.assert_close(captured_output(decomposed, None, x), program.module()(x))


def _symmetric(_, x):
    decomposed = torch.ops.quantized_decomposed
    parameters = (
        *decomposed.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
        -127,
        127,
        torch.int8,
    )
    return decomposed.dequantize_per_tensor.tensor(
        decomposed.quantize_per_tensor.tensor(x, *parameters), *parameters
    )


def _dynamic_convolution():
    mapping = {nn.Conv1d: torch.ao.nn.quantized.dynamic.Conv1d}
    return tq.quantize_dynamic(
        nn.Sequential(nn.Conv1d(4, 6, 3)), {nn.Conv1d: tq.default_dynamic_qconfig}, mapping=mapping
    )


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda: Fn(_symmetric), 1e-5),
        (lambda: Fn(lambda _, x: torch.quantize_per_tensor_dynamic(x, torch.qint8, True).dequantize()), 1e-5),
        (_dynamic_convolution, 0.1),  # PyTorch also rounds the result, to the input's scale.
    ],
)
def test_other_dynamic_quantization(make, tolerance):
    model, x = make(), torch.randn(2, 4, 9)
    assert distance(flows.run(model, x), model(x)) < tolerance
