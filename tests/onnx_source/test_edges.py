"""Ops at the edges of their specs: NaN, infinities, a dtype's extremes, empty tensors and empty axes."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import bridge
from tests.onnx_source.graphs import Fed, imported, model_of, node, one_op, ours, theirs

INF, NAN, LONGEST = np.inf, np.nan, 2**63 - 1
SPECIAL = np.float32([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -2.5, 3, 100, -100, 1e17, -3e38, 3e9, 1e-30])
ROWS = np.float32([[-INF] * 3, [INF, 1, INF], [INF] * 3, [2, -1, 2], [-3.4028235e38] * 3])
IMAGE = np.random.default_rng(0).normal(size=(1, 5, 6, 7)).astype("float32")
NONE = np.ones((2, 0), "float32")
TABLE = np.arange(6, dtype="float32").reshape(2, 3)


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 1, 7, limits.max - 1, -1 if limits.min else 2], dtype)


def together(cases):
    """One graph of all the cases, which compiles far sooner than each alone."""
    nodes, feed, constants, outputs = [], {}, {}, []
    for number, (model, inputs) in enumerate(cases):
        graph = onnx.compose.add_prefix_graph(model.graph, f"{graph_label(model)}.{number}.")
        nodes += graph.node
        feed |= dict(zip((graph_input.name for graph_input in graph.input), inputs.values(), strict=True))
        constants |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        outputs += [output.name for output in graph.output]
    return model_of(nodes, feed, constants, outputs, cases[0][0].opset_import[0].version), feed


def graph_label(model):
    return model.graph.node[0].op_type


def by_the_standard(model, feed):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def assert_all_agree(cases, oracle=theirs):
    model, feed = together(cases)
    wrong = []
    for output, found, wanted in zip(
        model.graph.output, ours(imported(model), feed), oracle(model, feed), strict=True
    ):
        same = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        exact = found.dtype.kind != "f"
        if not same or not (
            np.array_equal(found, wanted) if exact else np.allclose(found, wanted, 1e-4, 1e-6, True)
        ):
            wrong.append(f"{output.name}: {found!r} != {wanted!r}")
    assert not wrong, "\n".join(wrong)


UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor HardSigmoid LeakyRelu Log Neg
    Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh ThresholdedRelu Celu IsInf IsNaN Shrink"""
REDUCTIONS = [
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "SumSquare", "Sum", "Mean", "Max", "Prod")
]


def test_functions_of_special_values():
    assert_all_agree([one_op(name, Fed(SPECIAL)) for name in UNARY.split()])


def test_sines_of_every_magnitude():
    angles = (np.float32(2) ** np.linspace(-20, 127.9, 4001, dtype="float32")) * np.float32([[1], [-1]])
    model, feed = together([one_op(name, Fed(angles)) for name in ("Sin", "Cos")])
    for found, function in zip(ours(imported(model), feed), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(found, function(angles.astype("float64")), rtol=6e-7)


def test_arithmetic_of_special_values():
    a, b = Fed(SPECIAL[:, None]), Fed(SPECIAL)
    cases = [one_op(name, a, b) for name in ("Div", "Pow", "Max", "Min", "Mod", "Less")]
    cases += [one_op("Mod", a, b, fmod=1), one_op("Clip", b, np.float32(-1), np.float32(2))]
    assert_all_agree(cases, lambda model, feed: _arithmetic(SPECIAL[:, None], SPECIAL))


def _arithmetic(a, b):
    with np.errstate(all="ignore"):
        functions = (np.divide, np.power, np.maximum, np.minimum, np.mod, np.less, np.fmod)
        return [*(function(a, b) for function in functions), np.clip(b, -1, 2)]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_at_their_extremes(dtype):
    values = extremes(dtype)
    a, b = values[:, None], values[values != 0]
    rows = np.stack([np.repeat(values[0], 6), np.repeat(values[1], 6), values])
    cases = [one_op("Mod", Fed(a), Fed(b)), one_op("Mod", Fed(a), b, fmod=1), one_op("Div", Fed(a), Fed(b))]
    cases += [one_op(name, Fed(values)) for name in ("Sign", "Abs")]
    cases += [one_op(name, Fed(rows), axis=1, keepdims=0) for name in ("ArgMax", "ArgMin")]
    cases += [one_op("ArgMax", Fed(rows), axis=1, keepdims=0, select_last_index=1)]
    cases += [one_op("TopK", Fed(values), [2], outputs=("y", "at"))]
    with np.errstate(all="ignore"):
        order = np.argsort(values, kind="stable")[::-1][:2]
        expected = [a % b, np.fmod(a, b), (a - np.fmod(a, b)) // b, np.sign(values), np.abs(values)]
        expected += [rows.argmax(1), rows.argmin(1), 5 - rows[:, ::-1].argmax(1), values[order], order]
    assert_all_agree(cases, lambda *_: expected)


def test_extremes_of_rows():
    rows = np.concatenate([ROWS, np.float32([[1, NAN, NAN]])])
    cases = [one_op(name, Fed(rows), axis=1) for name in ("ArgMax", "ArgMin", "Hardmax")]
    assert_all_agree(cases, by_the_standard)
    assert_all_agree(
        [one_op("ReduceLogSumExp", Fed(ROWS), [1])], lambda *_: [np.logaddexp.reduce(ROWS, 1)[:, None]]
    )


def test_reductions_over_no_axes_and_of_integers():
    cases = [one_op(name, Fed(TABLE - 2), noop_with_empty_axes=1) for name in REDUCTIONS]
    cases += [one_op(name, Fed(TABLE + 1), np.int64([]), keepdims=0) for name in REDUCTIONS]
    integers = np.int32([[7, -2, 30], [-4, -9, 2]])
    cases += [one_op(name, Fed(integers), [-1]) for name in REDUCTIONS if "Log" not in name]
    assert_all_agree(cases)


def test_options_that_were_misread():
    assert_all_agree(
        [
            one_op("Gemm", Fed(TABLE), TABLE.T, Fed(np.float32([NAN, INF])), beta=0.0),
            *(
                one_op("Slice", Fed(IMAGE), [start], [end], [3], [step])
                for start in (3, -1, -100, LONGEST)
                for end, step in ((1, 1), (7, LONGEST), (2**31 - 1, -1), (-LONGEST, -2), (0, -LONGEST))
            ),
            *(
                one_op("CumSum", Fed(TABLE), np.int64(-1), reverse=1, exclusive=exclusive)
                for exclusive in (0, 1)
            ),
        ]
    )
    old = [one_op("Resize", Fed(IMAGE), np.float32([1, 1, 2, 0.5]), opset=10)]
    assert_all_agree([*old, one_op("TopK", Fed(IMAGE), [3], outputs=("y", "at"), opset=10)])
    assert_all_agree([one_op("TopK", Fed(IMAGE), [1], outputs=("y", "at"), sorted=0)])


@pytest.mark.parametrize("size", [3, 4])
def test_local_response_norm(size):
    squares = np.pad(IMAGE**2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    sums = sum(squares[:, start : start + 5] for start in range(size))
    assert_all_agree(
        [one_op("LRN", Fed(IMAGE), size=size, alpha=0.5)], lambda *_: [IMAGE / (1 + sums / size / 2) ** 0.75]
    )


def test_empty_tensors():
    codes, scale = NONE.astype("uint8"), np.float32(0.5)
    weights = np.ones((3, 4), "int8")
    assert_all_agree(
        [
            one_op("Concat", NONE, Fed(TABLE), axis=1),
            one_op("Concat", Fed(TABLE), Fed(NONE), axis=1),
            one_op("Concat", Fed(NONE), Fed(NONE), axis=0),
            one_op("Identity", Fed(NONE)),
            one_op("Softmax", Fed(NONE)),
            one_op("Add", Fed(NONE), Fed(TABLE[:, :1])),
            one_op("MatMul", Fed(NONE), Fed(NONE.T)),
            one_op("MatMul", Fed(NONE.T), Fed(TABLE)),
            one_op("Gemm", Fed(NONE), Fed(NONE.T), Fed(TABLE[:, :2])),
            one_op("Gather", Fed(TABLE), Fed(np.int64([]))),
            one_op("ScatterElements", Fed(TABLE), Fed(NONE.astype("int64")), Fed(NONE)),
            one_op("Split", Fed(TABLE), [0, 3], axis=1, outputs=("y", "z")),
            one_op("Reshape", Fed(NONE), [0, 5], allowzero=1),
            one_op("Expand", Fed(TABLE[:, :1]), [2, 0]),
            one_op("Tile", Fed(TABLE), [0, 2]),
            one_op("Pad", Fed(NONE), [0, 1, 0, 1]),
            one_op("TopK", Fed(TABLE), [0], outputs=("y", "at")),
            one_op("Conv", Fed(IMAGE[:0]), IMAGE[:, :, :3, :3]),
            one_op("QuantizeLinear", Fed(NONE), scale),
            one_op("DequantizeLinear", Fed(codes), scale),
            one_op("DynamicQuantizeLinear", Fed(NONE), outputs=("y", "scale", "zero")),
            one_op("MatMulInteger", Fed(np.ones((0, 3), "uint8")), weights),
            one_op("com.microsoft.DynamicQuantizeMatMul", Fed(TABLE[:0]), weights, scale),
            one_op("com.microsoft.Gelu", Fed(NONE)),
            *(one_op(name, Fed(NONE), [1]) for name in REDUCTIONS if name != "ReduceMean"),
        ]
    )


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_an_integer_division_by_zero_says_so(op_type):
    compiled = bridge.compile(imported(one_op(op_type, Fed(np.int32([7, 8])), Fed(np.int32([2, 3])))[0]))
    with pytest.raises(bridge.InputError, match="integer division by zero"):
        compiled(np.int32([7, 8]), np.int32([1, 0]))
    assert compiled(np.int32([7, 8]), np.int32([2, 3])).tolist() == ([3, 2] if op_type == "Div" else [1, 2])
    for dividend in (Fed([1]), [1]):
        with pytest.raises(bridge.UnsupportedModelError, match="divides an integer by zero"):
            imported(one_op(op_type, dividend, [0])[0])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_no_coordinate_reads_outside_an_image(padding):
    grid = np.stack(np.meshgrid(SPECIAL, SPECIAL), -1)[None]
    modes = ("linear", "nearest", "cubic")
    model, feed = together(
        [one_op("GridSample", Fed(IMAGE), Fed(grid), mode=m, padding_mode=padding, opset=20) for m in modes]
    )
    is_usual = np.abs(grid[0]).max(-1) <= 1
    usual = {name: np.nan_to_num(value).clip(-4, 4) for name, value in feed.items()}
    for found, wanted in zip(ours(imported(model), feed), theirs(model, usual), strict=True):
        np.testing.assert_allclose(found[..., is_usual], wanted[..., is_usual], atol=1e-5)


def test_a_name_that_is_not_utf8(tmp_path):
    nodes = [node("QuantizeLinear", ["caf#", "sc#le"], ["y"], name="l#yer")]
    data = model_of(nodes, {"caf#": TABLE}, {"sc#le": np.float32(0.5)}).SerializeToString()
    for name in (b"caf#", b"sc#le", b"l#yer"):
        data = data.replace(name, name.replace(b"#", b"\xe9"))
    (path := tmp_path / "latin.onnx").write_bytes(data)
    for source in (path, proto := onnx.load(path)):
        compiled = bridge.compile(bridge.from_onnx_quantized(source))
        np.testing.assert_array_equal(compiled(**{r"caf\xe9": TABLE}), TABLE * 2)
    assert proto.SerializeToString() == data


def test_a_repeated_refusal_is_one_row():
    nodes = [node("Det", ["x"], [f"y{n}"], name=f"det{n}") for n in range(9)]
    with pytest.raises(bridge.UnsupportedModelError) as caught:
        imported(model_of(nodes, {"x": TABLE[:, :2]}, outputs=[f"y{n}" for n in range(9)]))
    assert str(caught.value).splitlines()[1:] == [
        "  det0, det1, det2 and 6 more  Det  no converter (9 times)"
    ]


def test_a_scatter_compiles_quietly(capfd):
    assert_all_agree([one_op("ScatterElements", Fed(TABLE), Fed([[1, 0, 1]]), Fed(TABLE[:1]))])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("depth", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_deep_graph(depth):
    steps = (("Sin", []), ("Transpose", []), ("Add", ["v0"]))
    nodes = [node(steps[n % 3][0], [f"v{n}", *steps[n % 3][1]], [f"v{n + 1}"]) for n in range(depth)]
    feed = {"v0": TABLE[:, :2].copy()}
    model = model_of(nodes, feed, outputs=[f"v{depth}"])
    mod = imported(model)
    np.testing.assert_allclose(ours(mod, feed)[0], by_the_standard(model, feed)[0], 1e-4, 1e-5)
    assert bridge.to_relay(mod).count("sin(") == -(-depth // 3)
