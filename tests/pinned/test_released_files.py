"""What a release wrote must open in every later one. If a test fails, mend the code and leave the file alone."""

import pickle
import pickletools
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.runtime.formats.artifact import Artifact
from bridge.targets import host
from tests.c_api.binding import Model
from tests.c_api.conftest import api  # noqa: F401
from tests.cuda.conftest import card, shim  # noqa: F401
from tests.harness import reference
from tests.kernels.open_harness import by_reference
from tests.pinned.models import IMAGE, network, open_rows, pattern, small_images

HERE = Path(__file__).parent
needs_avx2 = pytest.mark.skipif(not {"avx2", "fma", "bmi2"} <= host.features(), reason="this CPU has no AVX2")


def check(result):
    assert np.unique(result).size > 100
    np.testing.assert_array_equal(result, reference(network(), IMAGE), strict=True)


@needs_avx2
@pytest.mark.parametrize("threads", [1, 2])
def test_an_artifact_with_avx2_kernels(threads):
    loaded = bridge.load(HERE / "avx2-1.tar", threads)
    assert [launch.kernel.endswith("AVX2") for launch in loaded.manifest.launches] == [True] * 6
    check(loaded(IMAGE))


@needs_avx2
@pytest.mark.parametrize("threads", [1, 2])
def test_an_artifact_of_format_2_for_several_cpus(threads):
    loaded = bridge.load(HERE / "fleet-2.tar", threads)
    assert {build.target.split("=")[1] for build in loaded.manifest.builds} == {"haswell", "cascadelake"}
    check(loaded(IMAGE))
    check(loaded.run_flat([IMAGE], loaded.new_machine()["main"])[0])


@needs_avx2
def test_the_c_api_opens_it_too(api):  # noqa: F811
    result = np.zeros((16, 16), "float32")
    Model(api, HERE / "fleet-2.tar").run([("x0", IMAGE)], [("output_0", result)])
    check(result)


@needs_avx2
def test_an_artifact_with_an_open_axis():
    loaded = bridge.load(HERE / "open-2.tar")
    for rows in (1, 37, 500):
        x = (pattern((rows, 24), 50) / 8).astype("float32")
        np.testing.assert_array_equal(loaded(x), by_reference(open_rows(), {"rows": rows}, [x]), strict=True)
    with pytest.raises(bridge.InputError, match="'rows' is 501"):
        loaded(np.zeros((501, 24), "float32"))


@pytest.mark.parametrize("version", ["1", "2", "2-machine"])
def test_an_artifact_with_cuda_kernels(card, version):  # noqa: F811
    artifact = Artifact.read(HERE / f"cuda-{version}.tar")
    assert sum("by mma" in launch.kernel for launch in artifact.manifest.launches) == 4
    check(card.run(artifact, [IMAGE]).outputs[0])


@needs_avx2
def test_a_pickled_model():
    loaded = pickle.loads((HERE / "avx2-1.pickle").read_bytes())
    assert loaded.manifest == Artifact.read(HERE / "avx2-1.tar").manifest
    check(loaded(IMAGE))


UNPICKLE = """
import pickle, sys
{before}
model = pickle.load(open(sys.argv[1], "rb"))
assert len(model.manifest.launches) == 6 and "targets.compiled" not in sys.modules
{after}
"""


@pytest.mark.parametrize(
    ("file", "before", "after"),
    [
        ("other.py", "", "assert 'targets' not in sys.modules"),
        ("targets.py", "", "assert 'targets' not in sys.modules; from targets import MINE"),
        ("targets.py", "import targets", "assert sys.modules['targets'] is targets"),
        ("targets/compiled.py", "", "from targets.compiled import MINE"),
    ],
)
def test_a_pickled_model_leaves_the_name_targets_to_the_user(tmp_path, file, before, after):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("MINE = 1")
    script = UNPICKLE.format(before=before, after=after)
    subprocess.run([sys.executable, "-c", script, HERE / "avx2-1.pickle"], cwd=tmp_path, check=True)


def test_a_new_pickle_names_no_class():
    pickled = pickle.dumps(pickle.loads((HERE / "avx2-1.pickle").read_bytes()), protocol=2)
    names = {name for opcode, name, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"}
    assert names == {"bridge.runtime.model _unpickle", "_codecs encode"}


@pytest.mark.parametrize(
    ("target", "tiles"),
    [
        ("llvm -mcpu=haswell", ["3x8"] * 6),
        ("llvm -mcpu=znver4 -num-cores=2", ["3x16"] * 6),
        ("cuda -arch=sm_80", [*["128x32x32"] * 3, "32x32x64", "128x64x32", "64x64x32"]),
    ],
)
def test_tuning_records_of_every_kind_of_product(target, tiles):
    with warnings.catch_warnings(action="error", category=UserWarning):
        models = [
            bridge.compile(mod, target, tuning_records=HERE / "records-1.json")
            for mod in (network(), small_images())
        ]
    kernels = [launch.kernel for model in models for launch in model.manifest.launches]
    assert [kernel.partition(" tiles")[0].split()[-1] for kernel in kernels if " tiles" in kernel] == tiles
