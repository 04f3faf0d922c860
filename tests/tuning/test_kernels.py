"""What is cut out of a model is the model's own kernel, and every tiling that a record may name is right."""

import pickle

import numpy as np
import pytest
import tvm
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir import interpreter as reference
from bridge.relay_ops.ir.graph import Graph
from bridge.targets.passes.generate_code import build, build_with, compile_lowered
from bridge.targets.passes.write_kernels import lower
from bridge.targets.spec import parse_target
from bridge.targets.tuning.bench import weight_size, write_bench
from bridge.targets.tuning.space import space_for
from bridge.targets.tuning.tasks import find_tasks
from tests.harness import execute, module, random_codes, run_plainly
from tests.tuning.models import HASWELL, X, chain, tasks_of

TARGET = parse_target("llvm")
SPACE = space_for(TARGET)


def convolution(size, channels, outputs, stride=1):
    rng = np.random.default_rng(0)
    op = qnn.Conv2d(7, np.array(0, "int32"), (stride, stride), (1,) * 4, (1, 1), 1)
    weights = qnn.constant(random_codes(rng, (outputs, channels, 3, 3), "int8"))
    return lambda x: op(x, weights), random_codes(rng, (1, channels, size, size), "uint8")


def floats():
    rng = np.random.default_rng(0)
    weights = qnn.constant(rng.normal(size=(12, 3, 3, 2)).astype("float32"))

    def network(x):
        image = relax.op.nn.conv2d(
            x, weights, strides=(2, 1), padding=(1, 0, 2, 1), dilation=(1, 2), groups=2
        )
        return relax.op.matmul(relax.op.sin(image), relax.op.permute_dims(image, [0, 1, 3, 2]))

    return network, rng.normal(size=(2, 6, 9, 8)).astype("float32")


NETWORKS = {
    "strided": lambda: convolution(13, 5, 40, 2),
    "small": lambda: convolution(5, 64, 70),
    "winograd": lambda: convolution(23, 32, 40),
    "floats": floats,
}


def test_layers_of_one_shape_are_one_task_with_a_cut_for_each_kernel():
    tasks, probe = find_tasks(chain(), SPACE)
    assert [(len(each.layers), [cut.count for cut in each.cuts]) for each in tasks] == [(3, [1, 2]), (1, [1])]
    values = execute(build(probe, TARGET).executable, X)
    (last,) = reference.evaluate(Graph(tasks[1].cuts[0].mod), [values[i] for i in tasks[1].cuts[0].inputs])
    np.testing.assert_array_equal(last, run_plainly(chain(), X))


@pytest.mark.parametrize("target", [HASWELL, "cuda -arch=sm_90"])
def test_a_bench_has_the_models_own_kernel(target):
    """Zero points this low, even in the layers before, change the kernel on a CPU with no VNNI."""
    space, mod = space_for(parse_target(target)), chain(zero_point=60)
    lowered, launches = lower(mod, space.backend(space.default))
    task = tasks_of(mod, target)[0]
    for cut, launch in zip(task.cuts, launches, strict=False):
        bench = write_bench(cut, space, space.default(task.shape), 0)
        tvm.ir.assert_structural_equal(bench.lowered["kernel"], lowered[launch.symbol])
        compile_lowered(pickle.loads(pickle.dumps(bench.lowered)), space.backend(space.default).target)


def test_a_bench_runs_the_kernel_on_as_many_copies_as_make_up_the_model():
    (task, _), calls = find_tasks(chain(), SPACE)[0], []
    cut = task.cuts[0].mod
    bench = write_bench(task.cuts[0], SPACE, SPACE.default(task.shape), 5 * weight_size(cut))

    def watch(function, name, before, result, *arguments):
        if before and not name.startswith("vm."):
            calls.append(arguments[-2].data_ptr())
        return 0

    machine = relax.VirtualMachine(compile_lowered(bench.lowered, TARGET), tvm.cpu())
    machine.set_instrument(watch)
    result = machine["main"](*map(tvm.runtime.tensor, [X, *bench.constants * bench.copies]))
    assert len(set(calls)) == bench.copies == 5
    np.testing.assert_array_equal(result.numpy(), run_plainly(cut, X)[0])


@pytest.mark.parametrize("count", [2, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NETWORKS)
def test_admitted_tilings_beyond_the_candidates_are_right(name, count):
    (network, data), rng = NETWORKS[name](), np.random.default_rng(count)
    tasks, probe = find_tasks(module(network, data), SPACE)
    values = execute(build(probe, TARGET).executable, data)
    assert tasks
    for task, cut in ((each, cut) for each in tasks for cut in each.cuts):
        graph, inputs, done = Graph(cut.mod), [values[i] for i in cut.inputs], 0
        (expected,) = reference.evaluate(graph, inputs)
        while done < count:
            edits = {
                "rows": rng.integers(18),
                "vectors": rng.integers(9),
                "blocks": rng.integers(12),
                "unroll": rng.integers(9),
            }
            try:
                tiling = SPACE.tiling_from(task.shape, {key: int(value) for key, value in edits.items()})
            except ValueError:
                continue
            built = build_with(
                cut.mod, SPACE.backend(lambda shape, tiling=tiling: tiling), TARGET, lambda step: None
            )
            assert reference.agrees(graph, execute(built.executable, *inputs)[0], expected), tiling
            done += 1


@pytest.mark.parametrize(
    "target", [HASWELL, "llvm -mcpu=cascadelake", "cuda -arch=sm_75", "cuda -arch=sm_90"]
)
def test_todays_candidates_stay_valid_when_they_leave_the_list(target):
    space = space_for(parse_target(target))
    for mod in (chain(), *(module(*each()) for each in NETWORKS.values())):
        for task in tasks_of(mod, target):
            assert all(all(space.ranges(task.shape, each).values()) for each in space.candidates(task.shape))


def test_only_rounding_is_forgiven():
    integer, codes = Graph(chain()), np.arange(200, dtype="uint8")
    assert not reference.agrees(integer, codes + (codes == 7), codes)
    inexact, values = Graph(module(*floats())), np.linspace(-1, 1, 1000, dtype="float32")
    assert reference.agrees(inexact, values * np.float32(1 + 1e-6), values)
    assert not reference.agrees(inexact, np.where(values == 1, 0.999, values), values)
    assert not reference.agrees(inexact, np.where(values == 1, np.nan, values), values)
