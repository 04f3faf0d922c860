"""What NVIDIA's own compiler makes of the source, with the options that TVM gives it."""

import importlib.metadata
import re
import shutil
import subprocess

import numpy as np
import pytest

import bridge
from benchmarks import workloads
from benchmarks.gpu.__main__ import NAMES
from bridge.relay_ops import qnn
from bridge.targets.cuda.product.tiling import shared_memory_limit
from tests.cuda.harness import build, source_of
from tests.harness import epilogue, module, random_codes, random_parameters

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")


def nvcc(built, arch, kind, folder):
    source, result = folder / "kernels.cu", folder / f"kernels.{kind}"
    source.write_text(source_of(built))
    options = ["-O3", "--use_fast_math", "--ptxas-options=-v,--register-usage-level=10", f"-arch=sm_{arch}"]
    done = subprocess.run(
        ["nvcc", f"--{kind}", *options, source, "-o", result], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return result, done.stderr


def disassembler():
    try:
        return next(
            path.locate()
            for path in importlib.metadata.files("nvidia-cuda-nvdisasm")
            if path.name == "nvdisasm"
        )
    except importlib.metadata.PackageNotFoundError:
        return shutil.which("nvdisasm") or pytest.skip("nvdisasm is missing; install nvidia-cuda-nvdisasm")


def check_machine_code(mod, arch, folder):
    built = build(mod, arch)
    cubin, log = nvcc(built, arch, "cubin", folder)
    frames = dict(re.findall(r"Function properties for (\w+)\s+(\d+) bytes stack frame", log))
    assert len(frames) >= len({launch.symbol for launch in built.lowered.launches})
    assert not {name: size for name, size in frames.items() if size != "0"}, "registers spill"
    for size in re.findall(r'\((\d+),\), "uint8", scope="shared.dyn"', built.lowered.script()):
        assert int(size) <= shared_memory_limit(arch)

    text = subprocess.run([disassembler(), "-c", cubin], capture_output=True, text=True, check=True).stdout
    sections = re.split(r"\.section\s+\.text\.(\w+)", text)[1:]
    products = [launch for launch in built.lowered.launches if "tiles" in launch.kernel]
    assert products
    for launch in products:
        pairs = zip(sections[::2], sections[1::2], strict=True)
        code = "".join(body for name, body in pairs if name.startswith(f"{launch.symbol}_kernel"))
        wanted = ["IDP.4A"] if arch == 75 else ["IMMA.16832", "LDSM"]
        assert all(instruction in code for instruction in wanted), launch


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


@pytest.mark.parametrize("arch", [75, 80, 90])
def test_a_large_convolution(arch, tmp_path):
    check_machine_code(residual_block(), arch, tmp_path)


def test_fast_math_cannot_touch_the_arithmetic_of_codes(tmp_path):
    """It marks whatever it may fuse, approximate or flush. Minima and maxima only clip what is then rounded."""
    ptx = nvcc(build(residual_block(), 90), 90, "ptx", tmp_path)[0].read_text()
    found = set(re.findall(r"\b(?:add|sub|mul|fma|div|rcp)\.[\w.]*f(?:32|64)", ptx))
    assert found == {"add.rn.f32", "sub.rn.f32", "mul.rn.f32", "fma.rn.f32"}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_workload_on_three_architectures(name, tmp_path):
    network, inputs = workloads.workload(name)
    mod = bridge.from_pytorch_quantized(workloads.best_pytorch_int8(name, network, inputs), inputs)
    for arch in (75, 80, 90):
        check_machine_code(mod, arch, tmp_path)
