"""`tvmc tune`, and RPC through a tracker and a server on loopback."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
from tvm import rpc
from tvm.rpc.tracker import Tracker

import bridge
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.pool import Pool
from bridge.runtime.timing import filled
from bridge.targets.tuning import records
from bridge.tuning import jobs
from tests.cli.conftest import source, tvmc  # noqa: F401
from tests.runtime.modules import pair
from tests.tuning.models import chain

# ruff: noqa: F811
LOOPBACK = "127.0.0.1"
QUICK = "--number 1 --repeat 1 --timeout 600 --threads 1"


@pytest.fixture(scope="module")
def remote():
    """The flags that name the server."""
    ports = {"port": 29000, "port_end": 29900, "silent": True}
    tracker = Tracker(LOOPBACK, **ports)
    server = rpc.Server(LOOPBACK, key="pool", tracker_addr=(LOOPBACK, tracker.port), **ports)
    try:
        rpc.connect_tracker(LOOPBACK, tracker.port).request("pool")  # Returns once the server has registered.
        yield f"--rpc-tracker {LOOPBACK}:{tracker.port} --rpc-key pool"
    finally:
        server.terminate()
        tracker.terminate()


def test_tune_then_compile_and_run(tvmc, source):
    printed = tvmc(f"tune model.pt2 -o records.json --trials 3 {QUICK} -v")
    assert "3 trials, 0 failed" in printed.out and "Trial 3 of 3" in printed.err
    with open("records.json", "ab") as file:
        file.write(b'{"format": "tvm-qnn')
    said = tvmc("compile model.pt2 --tuning-records records.json -o tuned.tar").err
    assert "cover 2 of 2 tunable layers" in said and "Warning: the last line of records.json" in said
    tvmc("run tuned.tar -i inputs.npz -o out.npz")
    source.check(np.load("out.npz")["output_0"])
    assert (
        "another target"
        in tvmc("compile model.pt2 --tuning-records records.json --target-llvm-mcpu haswell").err
    )


def test_tasks_are_listed_and_bad_flags_refused(tvmc):
    lines = tvmc("tune model.pt2 -o records.json --tasks list").out.splitlines()
    assert [line.split()[-1] for line in lines[1:]] == ["body.0", "body.2"]
    assert "no task 7" in tvmc("tune model.pt2 -o records.json --tasks 1-7", 4)
    assert "Cannot read --tasks" in tvmc("tune model.pt2 -o records.json --tasks 3-1", 4)
    assert "would replace the input" in tvmc("tune model.pt2 -o model.pt2", 4)
    assert "go together" in tvmc("tune model.pt2 -o records.json --rpc-key pool", 4)
    assert "No such file" in tvmc("compile model.pt2 --tuning-records records.json", 4)
    assert not Path("records.json").exists()


def test_tune_over_rpc(tvmc, remote):
    assert (
        "2 trials, 0 failed"
        in tvmc(f"tune model.pt2 -o records.json --trials 2 --tasks 1- {QUICK} {remote}").out
    )
    assert len({record.key for record in records.read("records.json")}) == 1


def test_run_and_benchmark_over_rpc(tvmc, source, remote):
    assert "mean (ms)" in tvmc(f"run model.tar -i inputs.npz -o out.npz --print-time --repeat 2 {remote}").out
    source.check(np.load("out.npz")["output_0"])
    pair().save("pair.tar")
    tvmc(f"run pair.tar --fill-mode ones -o pair.npz {remote}")
    assert [array.tolist() for array in np.load("pair.npz").values()] == [[0] * 3, [1] * 3]
    rows = json.loads(
        tvmc(f"benchmark model.tar pair.tar --seconds 0.01 --warmup 0.01 --threads 1 --json {remote}").out
    )
    assert [(row["name"], row["threads"]) for row in rows] == [("model.tar", 1), ("pair.tar", 1)]
    assert all(0 < row["median_ms"] <= row["p99_ms"] for row in rows)


def test_what_a_server_cannot_do_is_refused_and_leaves_it_free(tvmc, remote):
    bridge.compile(chain(), "llvm -mcpu=bdver4").save("other.tar")
    assert "lacks fma4" in tvmc(f"run other.tar {remote}", 4)
    assert "Its keys are: 'pool'" in tvmc(f"run model.tar {remote}s", 4)
    assert "--profile does not work over RPC" in tvmc(f"run model.tar --profile {remote}", 4)
    np.savez("wrong.npz", x=np.zeros(3, "float32"))
    assert "has the shape [3]" in tvmc(f"run model.tar -i wrong.npz {remote}", 4)
    assert "Computed" in tvmc(f"run model.tar {remote}").err


def test_a_server_ends_a_measurement_that_runs_too_long(tvmc, remote):
    _, tracker, _, key = remote.split()
    pool, artifact = Pool.named(tracker, key), Artifact.read("model.tar")
    program = jobs.Program(artifact, [filled(spec, "ones") for spec in artifact.manifest.inputs])
    with pytest.raises(bridge.TargetError, match="failed on the RPC server 'pool'"):
        jobs.measure([program], pool, 1, rounds=10**9, calls=1, limit=0.5)
    assert len(jobs.measure([program], pool, 1, rounds=2, calls=1, limit=None)[0].seconds) == 2


def test_a_port_with_no_tracker(tvmc):
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        flags = f"--rpc-tracker {LOOPBACK}:{closed.getsockname()[1]} --rpc-key pool"
        assert "Connection refused" in tvmc(f"run model.tar {flags}", 4)
    assert Pool.named(LOOPBACK, "pool") == Pool(LOOPBACK, 9090, "pool")
