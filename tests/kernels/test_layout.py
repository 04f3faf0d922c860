"""Channels stay last between convolutions, and identical layers share their kernels."""

import re

import numpy as np
import pytest
from tvm import relax

from bridge.pipeline import lower, to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.targets.passes.generate_code import generated_source
from bridge.targets.registry import backend_for
from bridge.targets.spec import parse_target
from tests.harness import build, build_for, execute, module, run_plainly
from tests.passes.graphs import floats, rounded, weights

op, nn = relax.op, relax.op.nn

BETWEEN = {
    "residual": lambda x: rounded(x + rounded(nn.conv2d(x, weights((8, 8, 1, 1))))),
    "gate": lambda x: rounded(x * rounded(op.sigmoid(op.mean(x, [2, 3], keepdims=True)), 0.004, 0)),
    "per-channel gain": lambda x: rounded(x * floats(8, 1, 1)),
    "split and join": lambda x: op.concat(
        [op.strided_slice(x, [1], [a], [b]) for a, b in [(5, 8), (0, 5)]], 1
    ),
    "pad": lambda x: nn.pad(x, [0, 0, 0, 0, 2, 0, 0, 1]),
    "take": lambda x: op.take(x, qnn.constant(np.array([1, 0, 0, 4, 3])), 3),
    "resize": lambda x: rounded(op.image.resize2d(x, (9, 11)), 0.0473),
    "pool": lambda x: rounded(nn.avg_pool2d(nn.max_pool2d(x, (2, 2)), (2, 2)), 0.0473),
    "softmax": lambda x: rounded(nn.softmax(x, 1), 0.004, 0),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_output_is_transposed(name):
    def network(x):
        first = rounded(nn.conv2d(rounded(x), weights((8, 3, 3, 3))))
        return rounded(nn.conv2d(BETWEEN[name](first), weights((5, 8, 3, 3))))

    data = np.random.default_rng(0).standard_normal((2, 3, 9, 10), "float32")
    mod = to_qnn(module(network, data))
    built = build_for("avx2", mod)
    assert [launch.kernel.startswith("transpose") for launch in built.lowered.launches].count(True) == 1
    result, expected = execute(built, data), run_plainly(mod, data)
    assert (result == expected).mean() > 0.99
    np.testing.assert_allclose(result, expected, atol=0.051)


def test_layers_that_differ_only_in_their_numbers_share_a_kernel():
    def network(x):
        x = rounded(x)
        for number in range(1, 6):
            x = rounded(op.linear(x, weights((32, 32), scale=0.001 * number)), 0.02 * number, 100 + number)
        return x

    mod = to_qnn(module(network, np.zeros((4, 32), "float32")))
    launches = lower(mod, backend_for(parse_target("llvm -mcpu=cascadelake"))).launches
    assert len(launches) == 5
    assert len({launch.symbol for launch in launches[1:-1]}) == 1


@pytest.mark.parametrize(
    ("cpu", "instruction", "absent"),
    [
        ("cascadelake", r"vpdpbusd\s+%zmm", "vpmadd"),
        ("sapphirerapids", r"(?s)(?=.*ldtilecfg)(?=.*tdpbusd).*tilerelease", "vpdpbusd"),
        ("alderlake", r"\{vex\}\s+vpdpbusd\s+%ymm", "%zmm"),
        ("skylake-avx512", r"vpmaddwd\s+%zmm", "vpdpbusd"),
        ("haswell", r"vpmaddwd\s+%ymm", "vpdpbusd"),
    ],
)
def test_each_cpu_gets_its_own_instructions(cpu, instruction, absent):
    weight = qnn.constant(np.ones((64, 64), "int8"))
    mod = module(lambda x: qnn.Dense(128, np.array(0))(x, weight), np.zeros((24, 64), "uint8"))
    assembly = generated_source(build(mod, backend_for(parse_target(f"llvm -mcpu={cpu}"))).code, form="s")
    assert re.search(instruction, assembly)
    assert absent not in assembly


def test_other_cpus_are_told_that_they_get_the_portable_lowering():
    with pytest.warns(UserWarning, match="portable lowering"):
        backend_for(parse_target("llvm -mcpu=ivybridge"))


def test_a_tensor_past_the_limit_is_refused():
    mod = module(lambda x: op.broadcast_to(x, (2**16, 2**16)), np.zeros(1, "float32"))
    with pytest.raises(UnsupportedModelError, match="smaller batch"):
        lower(mod, backend_for(parse_target("llvm -mcpu=haswell")))
