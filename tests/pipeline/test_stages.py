"""One list of stages serves every entry point, and each stage's rule can fail."""

import dataclasses

import numpy as np
import pytest
import tvm
from tvm import relax

import bridge
from bridge import pipeline
from bridge.pipeline import rules
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.quantization import Quantization
from bridge.targets.passes.generate_code import Generated
from bridge.targets.passes.legalize import Lowered
from bridge.targets.registry import backend_for
from bridge.targets.spec import parse_target
from bridge.targets.weights import WeightStore
from tests.cli.conftest import source, tvmc  # noqa: F401
from tests.harness import module
from tests.passes.graphs import number, rounded, weights

# ruff: noqa: F811
op, nn = relax.op, relax.op.nn
IMPORTING = [
    "import",
    "canonicalize",
    "form_layer_norm",
    "sink_dequantize",
    "form_products",
    "form_epilogues",
    "fold_weights",
]
ON_X86 = ["skip_rows", "put_channels_last", "flatten_conv3d", "fuse", "fuse_attention", "shorten_gates"]
COMPILING = ["plan_kernels", "write_kernels", "legalize", "plan_memory", "generate_code", "link"]
IMAGE = np.zeros((1, 4, 6, 6), "float32")
HASWELL = backend_for(parse_target("llvm -mcpu=haswell"))


def names(timings):
    assert all(seconds > 0 for _, seconds in timings)
    return [name for name, _ in timings]


@pytest.mark.filterwarnings("ignore:there are no tuned kernels")
@pytest.mark.parametrize(
    ("target", "own"),
    [
        ("llvm -mcpu=haswell", ON_X86),
        ("cuda -arch=sm_80", ["skip_rows", "put_channels_last", "narrow_products", "fuse", "fuse_attention"]),
        ("llvm -mcpu=x86-64", ["skip_rows", "fuse"]),
    ],
)
def test_the_api_runs_the_stages_in_order(tvmc, target, own):
    with bridge.trace_stages() as timings:
        mod = bridge.from_pytorch_quantized("model.pt2")
        bridge.compile(mod, target)
    bridge.compile(mod, target)
    assert names(timings) == IMPORTING + own + COMPILING


def test_compare_runs_them_too(tvmc, source):
    with bridge.trace_stages() as timings:
        bridge.compare("model.pt2", source.x)
    assert set(names(timings)) >= {*IMPORTING, *COMPILING}


def test_tvmc_dumps_each_stage_under_its_name(tvmc, tmp_path):
    tvmc(f"compile model.pt2 --target-llvm-mcpu haswell --dump-stages {tmp_path}/new/stages")
    dumps = {path.stem: path.read_text() for path in sorted((tmp_path / "new" / "stages").iterdir())}
    stages = IMPORTING + ON_X86 + COMPILING
    assert list(dumps) == [*(f"{at:02}-{name}" for at, name in enumerate(stages, 1)), "timings"]
    assert [line.split()[0] for line in dumps["timings"].splitlines()[1:]] == stages
    assert "qnn.dense" not in dumps["04-sink_dequantize"] and "qnn.dense" in dumps["05-form_products"]
    assert "'body.0'" in dumps["11-fuse"] and "microkernel=" in dumps["14-plan_kernels"]
    assert "Cannot make the folder" in tvmc("compile model.pt2 --dump-stages model.pt2", 4)


def spelled_out_norm(x):
    centered = op.subtract(x, op.mean(x, [-1], keepdims=True))
    variance = op.mean(op.multiply(centered, centered), [-1], keepdims=True)
    return op.divide(centered, op.sqrt(op.add(variance, number(1e-5))))


def conv3d(x):
    weight = qnn.constant(np.ones((2, 6, 1, 1, 1), "float32"))
    return nn.conv3d(op.reshape(x, (1, 1, 4, 6, 6)), weight, data_layout="NDHWC")


GRAPH_STAGES = {
    stage.name: stage for stage in (*pipeline.TO_QNN, pipeline.PUT_CHANNELS_LAST, pipeline.FLATTEN_CONV3D)
}
UNFINISHED = {
    "canonicalize": lambda x: op.expand_dims(x, 0),
    "form_layer_norm": spelled_out_norm,
    "sink_dequantize": lambda x: nn.max_pool2d(rounded(x), 2),
    "form_products": lambda x: op.matmul(x, x),
    "form_epilogues": lambda x: qnn.Quantize(Quantization.of(0.1))(nn.relu(x)),
    "fold_weights": lambda x: op.add(x, weights((6,))),
    "put_channels_last": lambda x: nn.avg_pool2d(x, 2),
    "flatten_conv3d": conv3d,
}


@pytest.mark.parametrize("name", GRAPH_STAGES)
def test_a_rule_fails_before_its_stage_and_holds_after(name):
    stage, mod = GRAPH_STAGES[name], module(UNFINISHED[name], IMAGE)
    assert list(stage.rule(mod)) and not list(stage.rule(stage.run(mod)))
    with bridge.trace_stages(), pytest.raises(bridge.BridgeError, match=f"the stage {name} left .* is a bug"):
        dataclasses.replace(stage, run=lambda mod: mod)(mod)


def test_the_rules_of_later_stages_can_fail():
    mod = pipeline.to_qnn(module(lambda x: nn.softmax(op.linear(rounded(x), weights((8, 6)))), IMAGE))
    fused, planned = pipeline.FUSE(mod, HASWELL), pipeline.plan(mod, HASWELL)
    assert list(rules.ordered_groups(dataclasses.replace(fused, steps=fused.steps[::-1])))
    assert list(rules.ordered_groups(dataclasses.replace(fused, steps=fused.steps[:-1])))
    too_tall = pipeline.PLAN_KERNELS.run(
        fused, HASWELL, lambda space: dataclasses.replace(space.default, rows=99)
    )
    assert list(rules.admitted_tilings(too_tall))
    written = pipeline.WRITE_KERNELS(planned, HASWELL, WeightStore())
    assert list(rules.traceable_calls(dataclasses.replace(written, origins={})))
    assert list(rules.only_calls(Lowered(mod, ())))
    memory = pipeline.PLAN_MEMORY(written.mod, written.weights)
    assert list(rules.disjoint_buffers(dataclasses.replace(memory, arena_size=1)))
    assert list(rules.disjoint_buffers(dataclasses.replace(memory, calls=memory.calls[:1] * 2)))
    assert list(rules.machine_code(Generated((tvm.compile(mod, "llvm").mod,))))
    assert list(rules.shared_library(b"!<arch>"))
    assert list(rules.known_shapes(module(lambda x: op.nonzero(x), IMAGE)))


def test_calls_that_tvm_writes_are_traced_to_their_layers():
    mod = module(
        lambda x: op.sin(
            op.cumsum(nn.group_norm(x, *[qnn.constant(np.ones(4, "float32"))] * 2, 2, 1, [2, 3]), 1)
        ),
        IMAGE,
    )
    layers = {node.op: node.layer for node in Graph(mod).nodes}
    launches = pipeline.lower(mod, HASWELL).launches
    assert {launch.ops[0]: launch.layers[0] for launch in launches} == layers
