"""`bridge.register_op`: a user's own op, said in PyTorch's terms."""

import itertools

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import bridge
from bridge.frontend.pytorch import capture_model
from tests.pytorch import flows
from tests.pytorch.flows import Fn

pytestmark = pytest.mark.usefixtures("no_definitions")

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(1))
WAVE = "wave(Tensor x, float pace) -> Tensor"
_NUMBERS = itertools.count()


def wave(x, pace):
    return torch.cos(pace * x.dequantize())


def as_codes(x):
    return torch.quantize_per_tensor(x, 1 / 127, 128, torch.quint8)


def opaque_wave(x, pace):
    y = torch.from_numpy(np.cos(np.float32(pace) * x.dequantize().numpy()))
    return as_codes(y) if x.is_quantized else y


class Namespace:
    """A namespace of ops that no other test uses."""

    def __init__(self):
        self.name = f"mine{next(_NUMBERS)}"
        self.library = torch.library.Library(self.name, "FRAGMENT")

    def define(self, schema, definition=None, **kernels):
        self.library.define(schema)
        name = schema.partition("(")[0]
        for key, kernel in kernels.items():
            self.library.impl(name, kernel, key)
        if definition:
            bridge.register_op(f"{self.name}::{name}", definition)
        return getattr(getattr(torch.ops, self.name), name.partition(".")[0])


@pytest.fixture
def mine():
    return Namespace()


def on_codes(function):
    """A model that gives the function its input as a quantized tensor."""
    return Fn(lambda _, x: function(torch.quantize_per_tensor(x, 0.03, 120, torch.quint8)))


def on_floats(function):
    return on_codes(lambda codes: function(codes.dequantize()))


def assert_computes(model, expected=None):
    """Captured on one input, the graph gives what PyTorch does on another."""
    other = X.flip(0) * 0.7
    wanted = torch.utils._pytree.tree_leaves((expected or model)(other))
    wanted = [x.dequantize() if x.is_quantized else x for x in wanted]
    torch.testing.assert_close(list(capture_model(model, X).module(other)), wanted)


def refusal(model):
    with pytest.raises(bridge.UnsupportedModelError) as caught:
        bridge.from_pytorch_quantized(model, X)
    return str(caught.value)


def between_layers(op):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 8)

        def forward(self, x):
            return self.last(op(self.first(x), 3.0))

    return Network().eval()


FLOWS = {
    "eager": lambda model: flows.eager(model, (X,)),
    "observed": lambda model: flows.eager_observed(model, (X,)),
    "fx": lambda model: flows.fx(model, (X,)),
    "traced": lambda model: flows.traced(flows.eager(model, (X,)), (X,)),
    "scripted": lambda model: flows.script_function("script")(flows.eager(model, (X,))),
    "pt2e": lambda model: flows.pt2e(model, (X,)),
    "exported": lambda model: torch.export.export(flows.pt2e(model, (X,)), (X,)),
}


@pytest.mark.parametrize("keys", [("CPU", "QuantizedCPU"), ("CPU",), ()], ids=["quantized", "float", "none"])
@pytest.mark.parametrize("flow", FLOWS)
def test_every_kind_of_model_with_any_kernels(flow, keys, mine):
    exact = between_layers(mine.define(WAVE))
    # Calibrating, tracing and exporting need kernels, which the import does not.
    with torch.library._scoped_library(mine.name, "FRAGMENT") as library:
        library.impl("wave", opaque_wave, "CPU")
        library.impl("wave", opaque_wave, "QuantizedCPU")
        library.impl("wave", lambda x, _: torch.empty_like(x), "Meta")
        model, expected = FLOWS[flow](exact), exact(X)
    for key in keys:
        mine.library.impl("wave", opaque_wave, key)
    assert f'bridge.register_op("{mine.name}::wave", function)' in refusal(model)
    bridge.register_op(f"{mine.name}::wave", lambda x, pace: torch.cos(pace * x.dequantize()))
    mod = bridge.from_pytorch_quantized(model, X)
    ops = flows.ops_of(mod)
    tables = 0 if flow in ("pt2e", "exported") else 1  # That quantizer leaves the op's input in float.
    assert (ops["qnn.lookup"], ops["qnn.dense"], ops["cos"]) == (tables, 2, 1 - tables)
    assert flows.distance(bridge.compile(mod)(X), expected) < 0.08


def test_an_exported_program_that_quantizes_the_input_gets_one_table(mine):
    op = mine.define(WAVE, wave, CPU=opaque_wave, Meta=lambda x, _: torch.empty_like(x))

    def rounded(x, scale):
        decomposed, codes = torch.ops.quantized_decomposed, (scale, 128, 0, 255, torch.uint8)
        return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *codes), *codes)

    model = Fn(lambda _, x: rounded(op(rounded(x, 0.03), 3.0), 1 / 127))
    mod = bridge.from_pytorch_quantized(torch.export.export(model, (X,)))
    assert flows.ops_of(mod)["qnn.lookup"] == 1
    assert flows.steps_apart(bridge.compile(mod)(X), model(X), 1 / 127).max() == 0


@pytest.mark.parametrize(
    "key", ["CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CUDA", None]
)
@pytest.mark.parametrize("model_of", [on_codes, on_floats])
def test_any_kernel_or_none(key, model_of, mine):
    op = mine.define(WAVE, **({key: wave} if key else {}))
    model = model_of(lambda x: op(x, 2.0))
    assert f'bridge.register_op("{mine.name}::wave", function)' in refusal(model)
    bridge.register_op(op, wave)
    assert_computes(model, model_of(lambda x: wave(x, 2.0)))


@pytest.mark.parametrize("model_of", [on_codes, on_floats])
def test_custom_op_decorator(model_of, mine):
    @torch.library.custom_op(f"{mine.name}::wave", mutates_args=())
    def op(x: Tensor, pace: float = 2.0) -> Tensor:
        return opaque_wave(x.dequantize(), pace)

    bridge.register_op(op, wave)
    assert_computes(model_of(op))


def test_a_quantized_result_keeps_its_scale(mine):
    op = mine.define(WAVE, lambda x, pace: as_codes(wave(x, pace)), CPU=wave, QuantizedCPU=opaque_wave)
    model = on_codes(lambda x: op(x, 3.0))
    assert flows.ops_of(bridge.from_pytorch_quantized(model, X))["qnn.lookup"] == 1
    assert flows.steps_apart(flows.run(model, X), model(X).dequantize(), 1 / 127).max() == 0


def test_export_needs_no_definition_afterwards(mine):
    op = mine.define(WAVE, wave)
    model = on_codes(lambda x: op(x, 3.0))
    program = bridge.export_quantized(model, X)
    assert mine.name not in str(program.graph)
    torch.testing.assert_close(program.module()(X), on_codes(lambda x: wave(x, 3.0))(X))


@pytest.mark.parametrize("runs", [True, False])
def test_compare(runs, mine):
    op = mine.define(WAVE, CPU=wave, **({"QuantizedCPU": opaque_wave} if runs else {}))
    model = flows.eager(between_layers(op), (X,))
    bridge.register_op(op, lambda x, pace: as_codes(wave(x, pace)))
    report = str(bridge.compare(model, X))
    assert "last" in report
    assert ("cannot run this model" not in report) == runs


def test_registering_before_the_op_exists_and_again(mine):
    bridge.register_op(f"{mine.name}::wave", lambda x, pace: x.dequantize() * pace)
    op = mine.define(WAVE)
    model = on_codes(lambda x: op(x, 2.0))
    assert_computes(model, on_floats(lambda x: x * 2))
    bridge.register_op(f"{mine.name}::wave", wave)
    assert_computes(model, on_floats(lambda x: wave(x, 2.0)))


def test_overloads(mine):
    op = mine.define("times(Tensor x, float by) -> Tensor")
    mine.define("times.Tensor(Tensor x, Tensor by) -> Tensor")
    model = on_floats(lambda x: (op.default(x, 2.0), op.Tensor(x, x)))
    bridge.register_op(op.default, torch.mul)
    assert f'register_op("{mine.name}::times.Tensor", function)' in refusal(model)
    bridge.register_op(f"{mine.name}::times", torch.add)
    assert_computes(model, on_floats(lambda x: (x + 2, x + x)))
    bridge.register_op(f"{mine.name}::times.Tensor", torch.mul)
    assert_computes(model, on_floats(lambda x: (x + 2, x * x)))


def test_defaults_keywords_lists_and_several_results(mine):
    def mix(xs, weights, bias, *, gain, dtype):
        mixed = sum(x.dequantize() * weight for x, weight in zip(xs, weights, strict=True)) * gain
        return (mixed if bias is None else mixed + bias).to(dtype), list(mixed.chunk(2)), len(xs)

    op = mine.define(
        "mix(Tensor[] xs, int[] weights=[1, 2], Tensor? bias=None, *, float gain=0.5, ScalarType dtype=float)"
        " -> (Tensor, Tensor[], int)",
        mix,
    )

    def calls(function, *defaults, **keywords):
        def forward(x):
            first, halves, count = function([x, x.dequantize().sin()], *defaults, **keywords)
            second, _, _ = function([x], [3], first, gain=2.0, dtype=torch.float64)
            return first * count, halves, second

        return on_codes(forward)

    assert_computes(calls(op), calls(mix, [1, 2], None, gain=0.5, dtype=torch.float32))


def doubling(mine):
    @torch.library.custom_op(f"{mine.name}::double", mutates_args=["x"])
    def double(x: Tensor) -> None:
        x.numpy()[...] *= 2

    def forward(_, x):
        y = x.sin()
        double(y[:4])
        return torch.fake_quantize_per_tensor_affine(y, 0.02, 128, 0, 255)

    return double, Fn(forward)


def test_an_op_that_writes_to_its_argument(mine):
    double, model = doubling(mine)
    assert f'register_op("{mine.name}::double", function)' in refusal(model)
    bridge.register_op(double, lambda x: x * 2)
    assert "disagree on what it leaves in 'x'" in refusal(model)
    bridge.register_op(double, lambda x: x.mul_(2))
    assert_computes(model)


def test_a_write_in_a_functionalized_program(mine):
    double, _ = doubling(mine)

    def forward(_, x):
        y = torch.ops.quantized_decomposed.dequantize_per_tensor(
            (x * 9).to(torch.int8), 0.1, 0, -128, 127, torch.int8
        )
        double(y[:4])
        return y

    program = torch.export.export(Fn(forward), (X,)).run_decompositions({})
    assert "auto_functionalized" in str(program.graph)
    bridge.register_op(double, lambda x: x.mul_(2))
    assert_computes(program, Fn(forward))


def test_a_write_to_a_buffer_is_state_and_is_undone(mine):
    double, _ = doubling(mine)
    bridge.register_op(double, lambda x: x.mul_(2))
    inner = on_floats(lambda x: x)
    model = Fn(lambda self, x: (double(self.gain), inner(x) * self.gain)[1])
    model.register_buffer("gain", torch.ones(16))
    session = bridge.compile(bridge.from_pytorch_quantized(model, X)).session()
    assert model.gain.eq(1).all()
    for _ in range(3):
        torch.testing.assert_close(session(X), model(X))


def test_in_place_and_out_forms_need_definitions_of_their_own(mine):
    def wave_(x, pace):
        return x.copy_(wave(x, 2 * pace))

    def wave_out(x, pace, *, out):
        return out.copy_(wave(x, pace))

    op = mine.define(WAVE, wave)
    in_place = mine.define("wave_(Tensor(a!) x, float pace) -> Tensor(a!)", CPU=wave_)
    mine.define("wave.out(Tensor x, float pace, *, Tensor(a!) out) -> Tensor(a!)", CPU=wave_out)
    model = on_floats(lambda x: (op.out(x, 2.0, out=torch.empty(8, 16)), in_place(x, 3.0), x))
    text = refusal(model)
    for name, definition in {"wave_": wave_, "wave.out": wave_out}.items():
        assert f'register_op("{mine.name}::{name}", function)' in text
        bridge.register_op(f"{mine.name}::{name}", definition)
    assert_computes(model)


@pytest.mark.parametrize("definition", [lambda x: x, lambda x: x.add_(1).sub(1)])
def test_a_definition_shares_no_memory_with_the_model(definition, mine):
    op = mine.define("same(Tensor x) -> Tensor", definition, CPU=torch.clone)
    assert_computes(on_floats(lambda x: (op(x).mul_(2), x)))


def test_constants_need_no_kernel_and_weights_keep_their_codes(mine):
    op = mine.define("unpack(Tensor codes, float scale) -> Tensor")
    codes = torch.randint(-127, 128, (8, 16), dtype=torch.int8)
    model = on_floats(lambda x: as_codes(nn.functional.linear(x, op(codes, 0.001))))
    assert f'register_op("{mine.name}::unpack", function)' in refusal(model)
    bridge.register_op(
        op, lambda codes, scale: torch._make_per_tensor_quantized_tensor(codes, scale, 0).dequantize()
    )
    assert flows.ops_of(bridge.from_pytorch_quantized(model, X))["qnn.dense"] == 1
    assert_computes(model, on_floats(lambda x: as_codes(nn.functional.linear(x, codes * 0.001))))


def test_a_definition_may_call_another_op(mine):
    inner = mine.define(WAVE, CPU=wave)
    outer = mine.define("twice(Tensor x) -> Tensor", lambda x: inner(inner(x, 2.0), 3.0))
    model = on_floats(outer)
    assert "which its definition calls (test_register_op.py:" in refusal(model)
    assert f'register_op("{mine.name}::wave", function)' in refusal(model)
    bridge.register_op(inner, wave)
    assert_computes(model, on_floats(lambda x: wave(wave(x, 2.0), 3.0)))
    bridge.register_op(inner, lambda x, _: outer(x))
    assert f"the definition of {mine.name}::twice calls that op itself" in refusal(model)


def test_an_aten_op_without_a_converter_can_be_defined():
    model = on_floats(lambda x: torch.lgamma(x.abs() + 5))
    assert 'bridge.register_op("aten::lgamma", function)' in refusal(model)
    bridge.register_op(
        "aten::lgamma", lambda x: (x - 0.5) * x.log() - x + 0.9189385 + 1 / (12 * x) - x**-3 / 360
    )
    assert_computes(model)
    assert_computes(on_floats(lambda x: (x.abs() + 5).lgamma_()))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda x, pace: 1 / 0, "its definition raises ZeroDivisionError: division by zero"),
        (lambda x: x, "::wave(Tensor x, float pace) -> Tensor"),
        (lambda x, pace: None, "its definition returns None"),
        (lambda x, pace: NotImplemented, "its definition returns NotImplementedType"),
        (lambda x, pace: (x, x), "its definition returns (Tensor, Tensor)"),
        (lambda x, pace: x.lgamma(), "no converter for aten::lgamma, which its definition calls"),
        (lambda x, pace: x + torch.rand(16), "draws random numbers"),
        (lambda x, pace: x if x.sum() > 0 else -x, "branches on an input's value"),
        (lambda x, pace: torch.tensor((x * pace).tolist()), "reads it into Python"),
        (lambda x, pace: torch.from_numpy((x * pace).numpy()), "reads it into Python"),
        (lambda x, pace: x + torch.tensor([(x * pace).sum()]), "reads it into Python"),
        (lambda x, pace: x + float(f"{(x * pace).sum():.3f}"), "reads it into Python"),
    ],
)
def test_a_faulty_definition_is_refused_without_a_kernel(definition, message, mine):
    op = mine.define(WAVE, definition)
    assert message in refusal(on_floats(lambda x: op(x, 2.0)))


@pytest.mark.parametrize(
    ("model_of", "definition", "message"),
    [
        (on_floats, lambda x, pace: wave(x, pace).T, "shape [16, 8], not [8, 16]"),
        (on_floats, lambda x, pace: wave(x, pace).double(), "float64, not float32"),
        (on_floats, lambda x, pace: as_codes(wave(x, pace)), "zero point 128, not float32"),
        (on_floats, lambda x, pace: wave(x, pace) * 1.05, "of 128 values on the example"),
        (on_floats, lambda x, pace: wave(x, pace) * torch.nan, "as in nan, not"),
        (on_codes, lambda x, pace: wave(x, 1.0), "of 128 values on the example"),
        (
            on_codes,
            lambda x, pace: torch.quantize_per_tensor(wave(x, pace), 0.01, 128, torch.quint8),
            "scale 0.01",
        ),
    ],
)
def test_a_definition_is_held_to_the_kernel(model_of, definition, message, mine):
    op = mine.define(WAVE, definition, CPU=opaque_wave, QuantizedCPU=opaque_wave)
    text = refusal(model_of(lambda x: op(x, 2.0)))
    assert "its definition and its kernel disagree on the result" in text
    assert message in text


def test_a_fake_kernel_checks_shapes(mine):
    op = mine.define(WAVE, lambda x, pace: wave(x, pace)[0], Meta=lambda x, _: torch.empty_like(x))
    assert "shape [16], not [8, 16]" in refusal(on_floats(lambda x: op(x, 2.0)))


@pytest.mark.parametrize(
    ("kernel", "definition"),
    [
        (lambda x: nn.functional.gelu(x, approximate="tanh"), nn.functional.gelu),
        (lambda x: as_codes(x.sin()).dequantize(), torch.sin),
        (lambda x: x.log(), torch.log),
        (lambda x: x[:0].clone(), lambda x: x[:0]),
    ],
    ids=["approximate", "rounded", "not a number", "empty"],
)
def test_an_honest_definition_is_taken(kernel, definition, mine):
    op = mine.define("f(Tensor x) -> Tensor", definition, CPU=kernel)
    ours, *_ = capture_model(on_floats(lambda x: (op(x), x)), X).module(X)
    torch.testing.assert_close(ours, on_floats(definition)(X), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "definition", "message"),
    [
        (3, wave, "is not an op; give a name"),
        (wave, "mine::wave", "is not an op; give a name"),
        ("wave", wave, 'as in "mine::wave"'),
        ("a::b::c", wave, "is not the name of an op"),
        ("torch.ops.lab.ripple", wave, 'as in "lab::ripple"'),
        ("mine::wave", None, "give a function"),
        ("aten::no_such_op", wave, "PyTorch has no op"),
        *(
            (name, wave, "is converted already")
            for name in (
                *("aten::cos", "aten::relu_", "aten::add.Tensor", "aten::conv2d", "aten::t"),
                *("quantized::linear", torch.ops.quantized_decomposed.quantize_per_tensor),
            )
        ),
    ],
)
def test_bad_arguments(name, definition, message):
    with pytest.raises(bridge.InputError, match=message):
        bridge.register_op(name, definition)
