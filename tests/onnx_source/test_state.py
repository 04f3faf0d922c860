"""Inputs that are tied to outputs, against ONNX Runtime when it is handed them back."""

import numpy as np
import onnx
import pytest
from onnx import helper

import bridge
from bridge.cli import main
from tests.harness import can_run, updates_in_place
from tests.onnx_source.graphs import MICROSOFT, model_of, node, theirs
from tests.onnx_source.test_decoder_ops import GROUPS, HEADS, WIDTH, normal, tables

HIDDEN = HEADS * WIDTH


def weights(name, *shape):
    codes = np.random.default_rng(list(name.encode())).integers(-127, 128, shape, "int8")
    return {f"{name}_codes": codes, f"{name}_scale": np.float32(0.02 / shape[0] ** 0.5)}


def linear(x, name, y):
    dequantize = node("DequantizeLinear", [f"{name}_codes", f"{name}_scale"], [name])
    return [dequantize, node("MatMul", [x, name], [y])]


def grouped_decoder(dtype="float32"):
    """As ONNX Runtime's model builder writes one: the lengths come from the mask."""
    cos, sin = tables(WIDTH // 2)
    constants = {"one": np.array([1]), "second": np.array(1), "cos": cos, "sin": sin}
    nodes = [
        node("ReduceSum", ["mask", "one"], ["count"]),
        node("Sub", ["count", "one"], ["last"]),
        node("Cast", ["last"], ["lengths"], to=onnx.TensorProto.INT32),
        node("Shape", ["mask"], ["shape"]),
        node("Gather", ["shape", "second"], ["all"]),
        node("Cast", ["all"], ["total"], to=onnx.TensorProto.INT32),
    ]
    feed = {"x0": np.zeros((), dtype), "mask": np.zeros((), "int64")}
    shapes, outputs = {"x0": ("batch", "tokens", HIDDEN), "mask": ("batch", "total")}, ["x2"]
    for n in range(2):
        past, present = (
            [f"{word}.{n}.{part}" for part in ("key", "value")] for word in ("past_key_values", "present")
        )
        constants |= weights(f"w{n}", HIDDEN, (HEADS + 2 * GROUPS) * WIDTH)
        inputs = [f"qkv{n}", "", "", *past, "lengths", "total", "cos", "sin"]
        attrs = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1}
        nodes += linear(f"x{n}", f"w{n}", f"qkv{n}")
        nodes.append(node("GroupQueryAttention", inputs, [f"x{n + 1}", *present], domain=MICROSOFT, **attrs))
        feed |= dict.fromkeys(past, feed["x0"])
        shapes |= dict.fromkeys(past, ("batch", GROUPS, "past", WIDTH))
        outputs += present
    constants = {
        name: each.astype(dtype) if each.dtype.kind == "f" else each for name, each in constants.items()
    }
    return model_of(nodes, feed, constants, outputs, shapes=shapes)


def steps_of_grouped(model, lengths, dtype="float32"):
    """Each call's inputs, and ONNX Runtime's result. The shorter prompts are padded on the right."""
    batch, longest = len(lengths), max(lengths)
    mask = (np.arange(longest) < np.array(lengths)[:, None]).astype("int64")
    names = [each.name for each in model.graph.input[2:]]
    past = [np.zeros((batch, GROUPS, 0, WIDTH), dtype)] * len(names)
    for step, tokens in enumerate([longest, 1, 1, 1]):
        feed = {"x0": normal(step + 1, batch, tokens, HIDDEN)[0].astype(dtype), "mask": mask}
        expected, *past = theirs(model, feed | dict(zip(names, past, strict=True)))
        yield feed, expected
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


def test_a_decoder_with_group_query_attention():
    model = grouped_decoder()
    compiled = bridge.compile(mod := bridge.from_onnx_quantized(model, state=True))
    assert [each.name for each in compiled.inputs] == ["x0", "mask"]
    kernels = [launch.kernel for launch in compiled.manifest.launches]
    assert updates_in_place(mod) == [4]
    assert sum("attention" in kernel for kernel in kernels) == 2, kernels
    session = compiled.session()
    for lengths in ([1], [7], [6, 2, 4]):
        session.reset()
        for feed, expected in steps_of_grouped(model, lengths):
            np.testing.assert_allclose(session(**feed), expected, atol=1e-4)
    with pytest.raises(bridge.InputError, match="total"):
        session(feed["x0"], feed["mask"][:, :1])


def test_a_cache_in_float16_is_appended_to():
    model = grouped_decoder("float16")
    compiled = bridge.compile(mod := bridge.from_onnx_quantized(model, state=True))
    assert updates_in_place(mod) == [4]
    session = compiled.session()
    for feed, expected in steps_of_grouped(model, [5], "float16"):
        np.testing.assert_allclose(session(**feed), expected, atol=0.03)


def merged_decoder():
    """Its first call makes both caches. A later one adds to the decoder's, and returns nothing for the encoder's."""

    def branch(name, caches, memory):
        ends = [f"{name}_{end}" for end in ("y", "own", "cross")]
        nodes = [
            *caches,
            node("Concat", [ends[1], memory], [f"{name}_all"], axis=1),
            node("ReduceMax", [f"{name}_all", "one"], [f"{name}_most"]),
            node("Add", ["new", f"{name}_most"], [ends[0]]),
        ]
        results = [helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None) for end in ends]
        return helper.make_graph(nodes, name, [], results)

    first = [node("Identity", ["new"], ["first_own"]), *linear("encoded", "cross", "first_cross")]
    later = [
        node("Concat", ["past.decoder", "new"], ["later_own"], axis=1),
        node(
            "Constant",
            [],
            ["later_cross"],
            value=onnx.numpy_helper.from_array(np.zeros((0, 1, 16), "float32")),
        ),
    ]
    branches = {
        "else_branch": branch("first", first, "first_cross"),
        "then_branch": branch("later", later, "past.encoder"),
    }
    outputs = ["y", "present.decoder", "present.encoder"]
    nodes = [*linear("x", "w", "new"), node("If", ["use_cache_branch"], outputs, **branches)]
    lengths = {"x": "tokens", "encoded": "frames", "past.decoder": "past", "past.encoder": "frames_out"}
    shapes = {name: ("batch", length, 16) for name, length in lengths.items()}
    feed = dict.fromkeys(lengths, np.float32(0)) | {"use_cache_branch": np.array([True])}
    constants = weights("w", 16, 16) | weights("cross", 16, 16) | {"one": np.array([1])}
    return model_of(nodes, feed, constants, outputs, shapes=shapes)


def test_a_merged_decoder():
    model, encoded = merged_decoder(), normal(2, 5, 16)
    session = bridge.compile(bridge.from_onnx_quantized(model, state=True)).session()
    past = dict.fromkeys(("past.decoder", "past.encoder"), encoded[:, :0])
    for step, tokens in enumerate([3, 1, 2, 1]):
        feed = {"x": (1 + step) * normal(2, tokens, 16), "encoded": encoded}
        expected, own, cross = theirs(model, feed | past | {"use_cache_branch": np.array([step > 0])})
        past = {"past.decoder": own, "past.encoder": past["past.encoder"] if step else cross}
        np.testing.assert_allclose(session(**feed), expected, atol=1e-4)
    with pytest.raises(bridge.UnsupportedModelError, match="merged decoder does; import it with state=True"):
        bridge.from_onnx_quantized(model)


def recurrent(shape=(None, 16)):
    nodes = [
        *linear("h", "w", "mixed"),
        node("Add", ["mixed", "x"], ["sum"]),
        node("Tanh", ["sum"], ["next"]),
        node("Concat", ["next", "h"], ["y"], axis=0),
    ]
    feed, shapes = dict.fromkeys("hx", np.float32(0)), {"h": shape, "x": shape}
    return model_of(nodes, feed, weights("w", 16, 16), ["next", "y"], shapes=shapes)


def test_named_state_starts_as_zeros_in_the_batch_of_the_first_call(tmp_path):
    onnx.save(model := recurrent(), tmp_path / "cell.onnx")
    assert (
        main(["compile", str(tmp_path / "cell.onnx"), "--state", "h=next", "-o", str(tmp_path / "cell.tar")])
        == 0
    )
    session, h = bridge.load(tmp_path / "cell.tar").session(), np.zeros((3, 16), "float32")
    for x in normal(4, 3, 16):
        h, expected = theirs(model, {"h": h, "x": x})
        np.testing.assert_allclose(session(x), expected, atol=1e-5)
    with pytest.raises(bridge.InputError):
        session(x[:2])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (True, "no input with 'past' in its name"),
        ({"c": "next"}, "no input 'c'; its inputs are h, x"),
        ({"h": "sum"}, "no output 'sum'; its outputs are next, y"),
        ({"h": "next", "x": "y"}, "a call would return nothing"),
        (["h"], "state must be True, or a dict"),
        ({"h": "y"}, r"it is float32 \[4, 16\], and so cannot be the next 'h'"),
    ],
)
def test_ties_that_cannot_be(state, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.from_onnx_quantized(recurrent((2, 16)), state=state)


@pytest.mark.skipif(not can_run("avx2"), reason="needs an x86 CPU")
def test_tuning_takes_the_first_call(capsys):
    mod = bridge.from_onnx_quantized(recurrent(), state={"h": "next"})
    result = bridge.tune(mod, trials=1, number=1, repeat=1)
    assert result.trials == 1
    bridge.compile(mod, tuning_records=result)
    assert "1 of 1" in capsys.readouterr().err
