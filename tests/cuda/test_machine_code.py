"""What NVRTC makes of the source: the machine code that an artifact holds."""

import importlib.metadata
import re
import subprocess

import numpy as np
import pytest

from benchmarks.gpu import products
from bridge import compiler
from bridge.relay_ops import qnn
from bridge.targets.cuda import nvrtc
from bridge.targets.cuda.product.costs import default_tiling, registers
from bridge.targets.cuda.product.tiling import ProductShape, shared_memory_limit, tilings
from bridge.targets.spec import parse_target
from tests.cuda.benchmark_models import MODELS, workload
from tests.cuda.harness import build
from tests.harness import epilogue, module, random_codes, random_parameters

each_generation = pytest.mark.parametrize("arch", [75, 80, 90])


def resources(built):
    found = {name: used for code in built.code.device for name, used in nvrtc.resources(code).items()}
    assert set(found) == {name for code in built.code.device for name in code.kernels}
    return found


def check_resources(built, arch):
    assert not {name: spilled for name, (spilled, _) in resources(built).items() if spilled}
    for size in re.findall(r'\((\d+),\), "uint8", scope="shared.dyn"', built.lowered.script()):
        assert int(size) <= shared_memory_limit(arch)


def residual_block():
    rng = np.random.default_rng(0)
    data, weight = (
        rng.standard_normal((32, 128, 28, 28), "float32"),
        random_codes(rng, (128, 128, 3, 3), "int8"),
    )
    given, conv = random_parameters(rng, "uint8"), qnn.Conv2d(9, np.array(0), (1, 1), (1, 1, 1, 1), (1, 1))
    stage = epilogue(rng, np.ones((1, 128)), 1, "uint8")

    def network(x):
        codes = qnn.Quantize(given)(x)
        return qnn.Dequantize(given)(
            qnn.Add(stage.output, given, given)(stage(conv(codes, qnn.constant(weight))), codes)
        )

    return module(network, data)


@each_generation
def test_a_large_convolution(arch, tmp_path):
    check_resources(built := build(residual_block(), arch), arch)
    (code,) = built.code.device
    (cubin := tmp_path / "kernels.cubin").write_bytes(code.cubin)
    (tool,) = (
        path.locate() for path in importlib.metadata.files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm"
    )
    text = subprocess.run([tool, "-c", cubin], capture_output=True, text=True, check=True).stdout
    assert all(each in text for each in (["IDP.4A"] if arch == 75 else ["IMMA.16832", "LDSM", "LDGSTS"]))
    assert not re.search(r"\b(LDL|STL)\b", text), "an array is in memory, not in registers"
    # Without ".rn", the assembler would be free to fuse two steps.
    found = set(re.findall(rb"\b(?:add|sub|mul|fma|div|rcp)\.[\w.]*f(?:32|64)", code.ptx))
    assert b"mul.rn.f32" in found and all(each.endswith(b".rn.f32") for each in found)


@pytest.mark.parametrize(
    ("arch", "product"),
    [
        (90, products.dense(8192, 1536, 384)),
        pytest.param(80, products.convolution(32, 28, 128), marks=pytest.mark.slow),
        pytest.param(75, products.convolution(32, 28, 128), marks=pytest.mark.slow),
        pytest.param(90, products.floats(1024, 384, 1536), marks=pytest.mark.slow),
        pytest.param(90, products.nibbles(512, 1024, 1024), marks=pytest.mark.slow),
    ],
)
def test_the_cost_model_knows_the_registers_of_each_size_of_tile(arch, product):
    shape = products.shape_of(product, f"sm_{arch}")
    chosen = [each for each in tilings(shape) if (each.depth, each.stages) == (64, 2 + (arch > 75))]
    waiting = iter(chosen)
    built = build(products.copies(product, len(chosen)), arch, lambda _: next(waiting))
    check_resources(built, arch)
    used = [resources(built)[f"{launch.symbol}_kernel"].registers for launch in built.lowered.launches]
    np.testing.assert_allclose([registers(shape, each) for each in chosen], used, rtol=0.25)


@pytest.mark.parametrize("arch", [80, 90])
def test_a_large_product_takes_cutlasss_default_tile_and_a_small_one_fills_the_card(arch):
    large, small = (
        default_tiling(ProductShape(arch, "mma", 1, rows, 4096, 4096, 16)) for rows in (8192, 128)
    )
    assert list(vars(large).values())[:4] == list(vars(products.CUTLASS).values())[:4]
    assert (large.stages - 1) * large.depth >= (products.CUTLASS.stages - 1) * products.CUTLASS.depth
    assert small.rows * small.columns <= 128 * 4096 // 64


@pytest.mark.parametrize(("name", "arch"), [("linear3d", 80), ("axis1", 90)])
def test_a_product_that_computes_its_operand_does_not_spill(name, arch):
    check_resources(build(workload(name, 32), arch), arch)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_no_benchmark_model_spills(name):
    mod = MODELS[name]()
    for arch in (75, 80, 90):
        check_resources(
            *compiler.build_model(mod, [parse_target(f"cuda -arch=sm_{arch}")], None, print), arch
        )
