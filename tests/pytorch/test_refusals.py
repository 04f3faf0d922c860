"""What cannot be compiled with the right answers ends in an error that names the cause."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

import bridge
from bridge import InputError, UnsupportedModelError
from bridge.frontend.pytorch import load_model
from tests.pytorch import flows
from tests.pytorch.flows import Fn

X = torch.linspace(-1, 1, 32).view(1, 2, 4, 4)


def after_a_layer(**layers):
    model = nn.Sequential(nn.Linear(4, 4))
    for name, layer in layers.items():
        model.add_module(name, layer if isinstance(layer, nn.Module) else Fn(lambda _, x, f=layer: f(x)))
    return flows.dynamic(model)


def refusal(model, example=X, error=UnsupportedModelError):
    with pytest.raises(error) as raised:
        bridge.from_pytorch_quantized(model, example)
    return str(raised.value)


def test_all_unsupported_ops_come_at_once_with_their_paths():
    model = after_a_layer(
        encoder=nn.Sequential(nn.ReLU(), Fn(lambda _, x: torch.linalg.matrix_exp(x))),
        head=lambda x: x if x.sum() > 0 else -x,
        gamma=torch.lgamma,
    )
    first, *rows = refusal(model).splitlines()
    assert first == "3 operations cannot be converted"
    assert sorted(row.split()[:2] for row in rows) == [
        ["encoder.1", "aten.linalg_matrix_exp"],
        ["gamma", "aten.lgamma"],
        ["head", "aten.is_nonzero"],
    ]
    assert any("test_refusals.py:" in row and "torch.where" in row for row in rows)


def test_a_repeated_refusal_is_one_row_with_a_count():
    model = after_a_layer(**{f"layer{n}": lambda x: x.lgamma().lgamma() for n in range(6)})
    (row,) = refusal(model).splitlines()[1:]
    assert "layer0, layer1, layer2 and 3 more" in row and row.endswith("(12 times)")


def test_a_failure_inside_tvm_is_one_line_that_names_the_layer(monkeypatch):
    def fail(*_):
        raise RuntimeError("Check failed: (a == b) is false: no such thing\n" + "R.Tensor((1, 2))\n" * 99)

    mod = bridge.from_pytorch_quantized(after_a_layer(), X)
    monkeypatch.setattr("bridge.targets.passes.write_kernels._ModuleWriter.add", fail)
    with pytest.raises(
        UnsupportedModelError, match=r"^cannot compile .* in layer '0' \(no such thing\).*it$"
    ):
        bridge.compile(mod)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.max().item(), "reads it into Python"),
        (lambda x: x * x.flatten().tolist()[0], "reads it into Python"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "reads it into Python"),
        (lambda x: torch.tensor([x.max(), x.min()]), "reads it into Python"),
        (lambda x: torch.FloatTensor([x.max()]), "reads it into Python"),
        (lambda x: x[..., : x.argmax() % 3 + 1], "reads it into Python"),
        (lambda x: x[:, [x.argmax() % 2]], "reads it into Python"),
        (lambda x: x.tensor_split(x.argmax().view(1) % 2, 1)[1], "reads it into Python"),
        (lambda x: x * torch.equal(x, X), "reads it into Python"),
        (lambda x: x[x > 0], "shape depends on an input's value"),
        (lambda x: x * len(x.nonzero()), "shape depends on an input's value"),
        (lambda x: x * len(x.unique()), "shape depends on an input's value"),
        (lambda x: x + torch.randn(4), "random"),
        (lambda x: x + torch.empty(4).uniform_(), "random"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: F.dropout(x, 0.5, training=True), "random"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "indices of a pool"),
        (lambda x: x.view(torch.int32), "bits"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), "float8_e4m3fn is not supported"),
        (lambda x: torch.quantize_per_tensor(x, x.max(), torch.tensor(0), torch.quint8), "scale depends"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, float("nan"), 0, 0, 255), "positive and finite"),
    ],
)
def test_what_one_run_cannot_stand_for(function, message):
    text = refusal(after_a_layer(culprit=function))
    assert "culprit" in text and message in text


def test_printing_and_unused_results_do_no_harm():
    model = after_a_layer(extra=lambda x: (torch.lgamma(x), print(x), x.sin())[2])
    assert flows.ops_of(bridge.from_pytorch_quantized(model, X))["sin"] == 1


def test_cond_in_an_exported_program():
    model = Fn(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert "torch.where" in refusal(torch.export.export(model, (X,)))


class Branching(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else torch.lgamma(x)


class Listing(nn.Module):
    def forward(self, x):
        values: list[float] = x.flatten().tolist()
        return x * values[0]


@pytest.mark.parametrize(
    ("layer", "message"),
    [(Branching(), "culprit .* branches"), (Listing(), "tolist")],
)
def test_scripts_are_refused_alike(layer, message):
    script = flows.script_function("script")(after_a_layer(culprit=layer))
    with pytest.raises(UnsupportedModelError, match=message):
        bridge.from_pytorch_quantized(script, X)


def test_a_bad_scale_names_its_layer():
    model = flows.eager(nn.Sequential(nn.Linear(4, 4)), (X,))
    model[1][0].scale = 0.0
    assert "1.0" in refusal(model) and "positive and finite" in refusal(model)


@pytest.mark.parametrize("prepare", [tq.prepare, lambda model: tq.prepare_qat(model.train())])
def test_an_observer_that_has_seen_no_data(prepare):
    qconfig = None if prepare is tq.prepare else tq.get_default_qat_qconfig("x86")
    text = refusal(prepare(flows.with_stubs(nn.Linear(4, 4), qconfig)))
    assert "1.activation_post_process" in text and "seen no data" in text


def test_what_is_not_a_quantized_model():
    layer = nn.Linear(4, 4)
    assert "nothing in this model is quantized" in refusal(layer)
    assert "nothing in this model is quantized" in refusal(flows.with_stubs(layer))
    assert "state_dict" in refusal(layer.state_dict())
    assert "nn.Module" in refusal(torch.relu)
    assert "returns a set" in refusal(after_a_layer(last=lambda x: {x}))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "give example_inputs"),
        ((1, 4), "holds no tensor"),
        (torch.zeros(3, 5), "fails in layer '0'"),
        (torch.zeros(3, 4, dtype=torch.float64), "float32"),
        (torch.zeros(3, 4).to_sparse(), "dense tensor"),
        ((X, X), "positional"),
        ({"wrong": X}, "wrong"),
        ([("x", (1, -1))], "whole numbers"),
        ([("x", "1,4")], "whole numbers"),
        ([("x", ((1, 4), "floot"))], "unknown dtype"),
        ([("x", (1, 4)), ("x", (1, 4))], "twice"),
        ([("x", (10**9, 10**9))], "too large"),
    ],
)
def test_bad_example_inputs(example, message):
    assert message in refusal(after_a_layer(), example, bridge.BridgeError)


def test_an_export_takes_only_its_own_shapes():
    program = bridge.export_quantized(after_a_layer(), X)
    assert "export the model again" in refusal(program, torch.zeros(2, 2, 4, 4), InputError)
    assert "takes ['input']" in refusal(program, (X, X), InputError)


class NeverUnpickled:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(nn.Linear(2, 2).state_dict(), path),
        lambda path: torch.save(NeverUnpickled(), path),
        lambda path: torch.save(NeverUnpickled(), path, _use_new_zipfile_serialization=False),
        lambda path: path.write_bytes(pickle.dumps(NeverUnpickled())),
    ],
)
def test_a_pickle_is_refused_unread(write, tmp_path):
    write(tmp_path / "model.pt")
    with pytest.raises(UnsupportedModelError, match=r"state_dict.*torch\.export\.save"):
        load_model(tmp_path / "model.pt")


def test_damaged_and_foreign_files(tmp_path):
    path = tmp_path / "model.pt2"
    with pytest.raises(InputError, match="cannot read"):
        load_model(path)
    torch.export.save(bridge.export_quantized(after_a_layer(), X), path)
    with pytest.raises(UnsupportedModelError, match="is a pt2 file"):
        load_model(path, "torchscript")
    whole = path.read_bytes()
    flipped = whole.replace(b"quantize_per_tensor", b"quantize_per_tensoR", 1)
    for content, message in (
        (whole[:-99], "truncated"),
        (flipped, "damaged"),
        (b"", "empty"),
        (b"hi", "not a PyTorch"),
    ):
        path.write_bytes(content)
        with pytest.raises(UnsupportedModelError, match=message):
            load_model(path)


def test_complex_numbers_are_refused_wherever_they_come_from():
    model = flows.dynamic(nn.Sequential(Fn(lambda _, x: x.to(torch.complex64).abs()), nn.Linear(4, 4)))
    assert "complex64 is not supported" in refusal(model)
    assert "pass its real and imaginary parts" in refusal(model, X.to(torch.complex64))
