"""Build modules for CUDA, and run them under the shim or on a card."""

import numpy as np
import pytest

from bridge.relay_ops.ir.attributes import AXES
from bridge.runtime.model import CompiledModel
from bridge.targets import host
from bridge.targets.cuda.backend import CudaBackend
from bridge.targets.passes.generate_code import generated_source
from bridge.targets.spec import parse_target
from tests import harness
from tests.cuda.shim.card import Run
from tests.harness import module, reference
from tests.kernels.open_harness import by_reference, random_inputs

each_arch = pytest.mark.parametrize("arch", [75, 80])


class RealCard:
    def run(self, artifact, inputs):
        return self.session(artifact, [inputs])[0]

    def session(self, artifact, calls):
        if host.first_card() < artifact.manifest.cuda_arch:
            pytest.skip(f"this card is older than sm_{artifact.manifest.cuda_arch}")
        session = CompiledModel(artifact).session()
        return [Run(session.run_flat(inputs), 0) for inputs in calls]


def build(mod, arch=80, choose=None):
    return harness.build(mod, CudaBackend(parse_target(f"cuda -arch=sm_{arch}")), choose)


def source_of(built):
    return generated_source(built.code, "cuda")


def artifact(mod, arch=80, **options):
    return harness.artifact_of(build(mod, arch, **options))


def run(card, function, *inputs, arch=80, ours=True):
    """The outputs. `ours` requires that none of the kernels be TVM's own."""
    packed = artifact(module(function, *inputs), arch)
    assert not ours or not any("TVM" in launch.kernel for launch in packed.manifest.launches)
    return card.run(packed, inputs).outputs


def check_exact(card, function, *inputs, arch=80, kernels=None, **options):
    """The kernels give the reference's bits, on a result that is not mostly saturated.

    `kernels` has a word from the description of each launch.
    """
    mod = module(function, *inputs)
    expected = reference(mod, *inputs)
    if expected.dtype.itemsize == 1 and expected.size >= 64:
        assert np.isin(expected, [np.iinfo(expected.dtype).min, np.iinfo(expected.dtype).max]).mean() < 0.6
    packed = artifact(mod, arch, **options)
    described = kernels_of(packed)
    assert not any("TVM" in kernel for kernel in described)
    if kernels is not None:
        assert len(described) == len(kernels) and all(map(str.__contains__, described, kernels)), described
    done = card.run(packed, inputs)
    np.testing.assert_array_equal(done.outputs[0], expected, strict=True)
    return done


def check_sizes(card, mod, cases, expected=by_reference, *, atol=0, arch=80):
    """One artifact at each case, which has the sizes of the axes in the order of their names. Gives its kernels."""
    packed, rng = artifact(mod, arch), np.random.default_rng(0)
    sizes = [dict(zip(AXES.get(mod), np.atleast_1d(case).tolist(), strict=True)) for case in cases]
    calls = [random_inputs(rng, mod, values) for values in sizes]
    for values, inputs, done in zip(sizes, calls, card.session(packed, calls), strict=True):
        wanted = expected(mod, values, inputs)
        np.testing.assert_allclose(done.outputs[0], wanted, 0, atol, err_msg=str(values), strict=True)
    return kernels_of(packed)


def kernels_of(packed):
    return [launch.kernel for launch in packed.manifest.launches]
