"""What is cut out of a model is the model's own kernel, and every tiling that a record may name is right."""

import pickle

import numpy as np
import pytest
import tvm
from tvm import relax

from bridge import CompiledModel, pipeline
from bridge.relay_ops import qnn
from bridge.relay_ops.ir import interpreter as reference
from bridge.relay_ops.ir.graph import Graph
from bridge.targets.passes.legalize import Lowered
from bridge.targets.tuning.agreement import agrees
from bridge.targets.tuning.bench import weight_size, write_bench
from bridge.targets.tuning.tasks import find_tasks
from tests import blocks
from tests.harness import artifact_of, build, execute, module, run_plainly
from tests.tuning.models import HASWELL, X, backend_of, chain, convolution, tasks_of

BACKEND = backend_of("llvm")


def floats():
    rng = np.random.default_rng(0)
    weights = qnn.constant(rng.normal(size=(12, 3, 3, 2)).astype("float32"))

    def network(x):
        image = relax.op.nn.conv2d(
            x, weights, strides=(2, 1), padding=(1, 0, 2, 1), dilation=(1, 2), groups=2
        )
        return relax.op.matmul(relax.op.sin(image), relax.op.permute_dims(image, [0, 1, 3, 2]))

    return network, rng.normal(size=(2, 6, 9, 8)).astype("float32")


def in_blocks(case):
    network, (data,) = blocks.operands(**blocks.CASES[case])
    return network, data


NETWORKS = {
    "strided": lambda: convolution(13, 5, 40, 2),
    "small": lambda: convolution(5, 64, 70),
    "winograd": lambda: convolution(23, 32, 40),
    "floats": floats,
    "blocks": lambda: in_blocks("rows of codes"),
    "weight-only": lambda: in_blocks("rows of floats"),
}


def test_layers_of_one_shape_are_one_task_with_a_subgraph_for_each_kernel():
    tasks, probe = find_tasks(pipeline.plan(chain(), BACKEND))
    assert [(len(task.layers), [subgraph.count for subgraph in task.subgraphs]) for task in tasks] == [
        (3, [1, 2]),
        (1, [1]),
    ]
    values = execute(build(probe, BACKEND), X)
    (last,) = reference.evaluate(
        Graph(tasks[1].subgraphs[0].mod), [values[i] for i in tasks[1].subgraphs[0].inputs]
    )
    np.testing.assert_array_equal(last, run_plainly(chain(), X))


@pytest.mark.parametrize("target", [HASWELL, "cuda -arch=sm_90"])
def test_a_bench_has_the_models_own_kernel(target):
    """Zero points this low, even in the layers before, change the kernel on a CPU with no VNNI."""
    backend, mod = backend_of(target), chain(zero_point=60)
    lowered = pipeline.lower(mod, backend)
    for subgraph, launch in zip(tasks_of(mod, target)[0].subgraphs, lowered.launches, strict=False):
        bench = write_bench(subgraph, backend, None, 0)
        tvm.ir.assert_structural_equal(bench.lowered["kernel"], lowered.mod[launch.symbol])
        pipeline.build(Lowered(pickle.loads(pickle.dumps(bench.lowered)), ()), backend)


def test_a_bench_runs_the_kernel_on_as_many_copies_as_make_up_the_model():
    (task, _), calls = find_tasks(pipeline.plan(chain(), BACKEND))[0], []
    subgraph = task.subgraphs[0].mod
    bench = write_bench(task.subgraphs[0], BACKEND, None, 5 * weight_size(subgraph))

    def watch(tensors, count, outputs):
        if count:
            calls.append(tensors[count - 2].data)

    model = CompiledModel(artifact_of(pipeline.build(Lowered(bench.lowered, ()), BACKEND)))
    with model._load().library.observed(watch):
        result = model(X, *(constant.copy() for constant in bench.constants * bench.copies))
    assert len(set(calls)) == bench.copies == 5
    np.testing.assert_array_equal(result, run_plainly(subgraph, X)[0])


@pytest.mark.parametrize("count", [2, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NETWORKS)
def test_admitted_tilings_beyond_the_candidates_are_right(name, count):
    (network, data), rng = NETWORKS[name](), np.random.default_rng(count)
    tasks, probe = find_tasks(pipeline.plan(module(network, data), BACKEND))
    values = execute(build(probe, BACKEND), data)
    assert tasks
    pairs = [(task, subgraph) for task in tasks for subgraph in task.subgraphs]
    for task, subgraph in pairs:
        graph, inputs, done = Graph(subgraph.mod), [values[i] for i in subgraph.inputs], 0
        (expected,) = reference.evaluate(graph, inputs)
        while done < count:
            edits = {
                "rows": rng.integers(18),
                "vectors": rng.integers(9),
                "blocks": rng.integers(12),
                "unroll": rng.integers(9),
            }
            variant = vars(rng.choice(task.candidates()))
            try:
                tiling = task.space.tiling_from(variant | {key: int(value) for key, value in edits.items()})
            except ValueError:
                continue
            built = build(subgraph.mod, BACKEND, lambda space, tiling=tiling: tiling)
            assert agrees(graph, execute(built, *inputs)[0], expected), tiling
            done += 1


@pytest.mark.parametrize(
    "target",
    [HASWELL, "llvm -mcpu=cascadelake", "llvm -mcpu=sapphirerapids", "cuda -arch=sm_75", "cuda -arch=sm_90"],
)
def test_todays_candidates_stay_valid_when_they_leave_the_list(target):
    for mod in (chain(), *(module(*make()) for make in NETWORKS.values())):
        for task in tasks_of(mod, target):
            assert all(map(task.space.admits, task.space.candidates()))


def test_only_rounding_is_forgiven():
    integer, codes = Graph(chain()), np.arange(200, dtype="uint8")
    assert not agrees(integer, codes + (codes == 7), codes)
    inexact, values = Graph(module(*floats())), np.linspace(-1, 1, 1000, dtype="float32")
    assert agrees(inexact, values * np.float32(1 + 1e-6), values)
    assert not agrees(inexact, np.where(values == 1, 0.999, values), values)
    assert not agrees(inexact, np.where(values == 1, np.nan, values), values)
