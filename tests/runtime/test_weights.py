import os
import resource

import numpy as np
import pytest

import bridge
from bridge import pipeline
from bridge.runtime.formats import artifact
from bridge.targets.weights import WeightStore
from tests.harness import backend_of, each_isa, execute
from tests.runtime.modules import LARGE, ROWS, large, large_answer, large_layer, large_module, module


@each_isa
def test_layers_of_any_height_and_scale_share_their_weights(isa):
    inputs = {f"x{rows}": ((rows, 512), "float32") for rows in (1, 2, 5, 96)}
    mod = module(inputs, lambda *xs: tuple(large_layer(x, 2**i / 64) for i, x in enumerate(xs)))
    backend = backend_of(isa)
    built = pipeline.build(pipeline.lower(pipeline.to_qnn(mod), backend), backend)
    assert LARGE.nbytes <= built.lowered.weights.region.size < 1.5 * LARGE.nbytes
    values = [ROWS[: shape[0]] for shape, _ in inputs.values()]
    for i, (x, found) in enumerate(zip(values, execute(built, *values), strict=True)):
        np.testing.assert_array_equal(found, large_answer(x) * 2**i)


def test_weights_are_mapped_from_the_artifact(tmp_path):
    large().save(tmp_path / "model.tar")
    model = bridge.load(tmp_path / "model.tar")
    with open("/proc/self/maps") as maps:
        assert str(tmp_path / "model.tar") in maps.read()
    np.testing.assert_array_equal(model(ROWS), large_answer(ROWS))


def test_weights_beyond_4_gib():
    weights, backend, hole = WeightStore(), backend_of("avx2"), 5 << 30
    os.lseek(weights.region.file.descriptor, hole, os.SEEK_SET)
    weights.region = weights.region.part(0, hole)
    built = pipeline.build(pipeline.lower(large_module(), backend, None, weights), backend)
    assert max(argument.buffer.offset for call in built.memory.calls for argument in call.inputs) > hole
    np.testing.assert_array_equal(execute(built, ROWS), large_answer(ROWS))


def test_the_limit_of_size_holds_both_ways(tmp_path, monkeypatch):
    large().save(tmp_path / "model.tar")
    monkeypatch.setitem(artifact._MAX_BYTES, artifact.LIBRARY, LARGE.nbytes)
    with pytest.raises(bridge.ArtifactError, match="holds at most 131,072"):
        bridge.compile(large_module())
    with pytest.raises(bridge.ArtifactError, match="over the limit of 131,072"):
        bridge.load(tmp_path / "model.tar")


def test_a_full_temporary_folder(tmp_path):
    large().save(tmp_path / "model.tar")
    mod, limits = large_module(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        for attempt in (lambda: bridge.compile(mod), lambda: bridge.load(tmp_path / "model.tar")):
            with pytest.raises(bridge.ArtifactError, match="TMPDIR"):
                attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
