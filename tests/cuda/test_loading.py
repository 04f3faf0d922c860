"""An artifact holds machine code, and loading it needs only the driver."""

import ctypes.util
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.relay_ops.errors import TargetError
from tests.c_api.binding import SOURCES
from tests.c_api.conftest import api  # noqa: F401
from tests.cuda import programs
from tests.cuda.programs import SUMS, X

_BARE = """
import ctypes, pathlib, sys
sys.modules.update(dict.fromkeys(["cuda", "tvm", "tvm_ffi", "torch"]))
import numpy, bridge
from tests.cuda.shim.card import Shim
shim = Shim(sys.argv[1])
shim.know(pathlib.Path(sys.argv[2]).read_bytes())
x = numpy.arange(24).reshape(4, 6) % 5
"""


def in_bare_process(shim, artifact, folder, script):
    artifact.write(path := folder / "model.tar")
    environment = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    command = [sys.executable, "-c", _BARE + script, shim.folder, path]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )


def test_it_needs_no_nvrtc_no_headers_and_no_tvm(shim, tmp_path):
    script = (
        "print(bridge.load(sys.argv[2])(x).tolist(), shim.images, 'nvrtc' in open('/proc/self/maps').read())"
    )
    done = in_bare_process(shim, programs.sums(90), tmp_path, script)
    assert done.stdout == f"{SUMS.tolist()} [('cubin', 90)] False\n", done.stderr


def test_the_host_cannot_touch_the_cards_memory(shim, tmp_path):
    script = (
        "y = bridge.load(sys.argv[2]).resident([x])[0]; print(1, flush=True); ctypes.string_at(y._address, 1)"
    )
    done = in_bare_process(shim, programs.sums(), tmp_path, script)
    assert (done.stdout, done.returncode) == ("1\n", -signal.SIGSEGV)


@pytest.mark.parametrize(
    ("arch", "image"),
    [(75, ("cubin", 75)), (86, ("cubin", 80)), (89, ("cubin", 89)), (90, ("ptx", 89)), (120, ("ptx", 89))],
)
def test_each_card_takes_the_best_of_several_architectures(shim, arch, image):
    def scenario(shim, artifact):
        shim.set_archs(arch, arch)
        model = shim.model(artifact)
        return model(X), shim.images, model.manifest.target

    result, images, target = shim.call(scenario, programs.sums(80, 75, 89))
    np.testing.assert_array_equal(result, SUMS)
    assert images == [image] and f"sm_{image[1]}" in target


def test_a_first_card_that_is_too_old_is_passed_over(shim):
    def scenario(shim, artifact):
        shim.set_archs(75, 80)
        return shim.model(artifact).resident([X])[0].__dlpack_device__()

    assert shim.call(scenario, programs.sums()) == (2, 1)


def test_without_nvrtc_the_source_is_kept_and_compiled_on_loading(shim, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(UserWarning, match="NVRTC is not installed"):
        artifact = programs.sums.__wrapped__()
    assert artifact.manifest.cuda_code == "source"

    def scenario(shim):
        return shim.model(artifact)(X), shim.images

    result, images = shim.call(scenario)
    np.testing.assert_array_equal(result, SUMS)
    assert images == [("cubin", 90)]
    if not ctypes.util.find_library("nvrtc"):
        assert "needs NVRTC" in in_bare_process(shim, artifact, tmp_path, "bridge.load(sys.argv[2])").stderr


def test_a_model_gives_back_all_that_it_took(shim):
    def scenario(shim, artifact):
        gc.collect()
        with shim.counting() as counted:
            session = shim.model(artifact).session()
            session(*session._model.resident([np.array([1, 2]), np.array(3)]))
            del session
            gc.collect()
        return counted.launches > 0, counted.allocations, counted.modules

    assert shim.call(scenario, programs.growing()) == (True, 0, 0)


def test_the_c_api_takes_tensors_on_the_host_and_on_a_card(shim, api, tmp_path):  # noqa: F811
    def scenario(shim, library, artifact):
        from tests.c_api.binding import Model, tensor

        shim.know(artifact.library)
        artifact.write(tmp_path / "model.tar")
        model, results = Model(ctypes.CDLL(library), tmp_path / "model.tar"), np.zeros((2, *X.shape), "int64")
        (resident,) = shim.model(artifact).resident([2 * X])
        for x, result in zip([X, tensor(X, data=resident._address, device=(2, 0))], results, strict=True):
            model.run([("x0", x)], [("output_0", result)])
        model.close()
        return results

    np.testing.assert_array_equal(shim.call(scenario, api._name, programs.sums()), [SUMS, 2 * SUMS])


def test_a_machine_with_no_card_says_so():
    if bridge.targets.host.first_card():
        pytest.skip("this machine has a card")
    with pytest.raises(TargetError, match="no card or no NVIDIA driver"):
        bridge.CompiledModel(programs.sums())(X)


def test_the_drivers_declarations_are_the_toolkits(tmp_path):
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "include")
    if not (toolkit / "cuda.h").exists():
        pytest.skip("there is no CUDA toolkit")
    fields = [
        "func",
        "gridDimX",
        "gridDimZ",
        "blockDimX",
        "blockDimZ",
        "sharedMemBytes",
        "kernelParams",
        "extra",
        "kern",
        "ctx",
    ]
    (source := tmp_path / "check.c").write_text(
        """
        #include <cuda.h>
        #include "library/cuda/driver.h"
        #define VALUE(name, value) _Static_assert(name == value, #name);
        #define TYPE(name, ...) CUresult (*const own_##name)(__VA_ARGS__) = name;
        #define FIELD(name) VALUE(offsetof(KernelNode, name), offsetof(CUDA_KERNEL_NODE_PARAMS, name))
        DRIVER_CONSTANTS(VALUE) DRIVER_FUNCTIONS(TYPE) VALUE(sizeof(KernelNode), sizeof(CUDA_KERNEL_NODE_PARAMS))
        // The header must not rename a function to a newer version of it.
        #define TEXT(name) #name
        #define NAME(name, ...) _Static_assert(sizeof #name == sizeof TEXT(name), #name);
        DRIVER_FUNCTIONS(NAME)
        """
        + " ".join(f"FIELD({name})" for name in fields)
    )
    subprocess.run(["gcc", "-Werror", "-fsyntax-only", f"-I{toolkit}", f"-I{SOURCES}", source], check=True)
