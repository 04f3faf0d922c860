"""The tuner's decisions. Kernels are built and run for real; the times are scripted, so no test is timed."""

import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from tvm import relax

import bridge
from bridge.targets.tuning import records
from bridge.targets.tuning.bench import write_bench
from bridge.targets.tuning.search import Search, is_clearly_ahead
from bridge.tuning import jobs, runner, session
from bridge.tuning.worker import JobError, Worker
from tests.harness import module, reference
from tests.tuning.models import HASWELL, X, chain, convolution, tasks_of

TASK = tasks_of(chain())[0]
FIRST = Search(TASK.candidates()).propose()
DEFAULT = None  # What a bench is given for it.


class Scripted:
    """A worker in this process. `cost` gives each kernel's time, and `whole` that of a tuned model."""

    def __init__(self):
        self.cost, self.whole, self.spoil = lambda tiling: 1.0, 0.9, lambda tiling, bench: bench
        self.tilings, self.built = {}, []

    def call(self, timeout, job, *arguments):
        if job is jobs.measure:
            programs, _, _, rounds, *_ = arguments
            measurements = jobs.measure(programs, None, 1, 0, 0, None)
            for program, measurement in zip(programs, measurements, strict=True):
                measurement.seconds.extend(
                    self._seconds(*self.tilings[id(program.artifact)]) for _ in range(rounds)
                )
            return measurements
        result = job(*arguments)
        if job is jobs.build_kernel:
            self.tilings[id(result)] = (self.built[-1], result)
        else:
            self.tilings[id(result.artifact)] = (arguments[2], result.artifact)
        return result

    def write_bench(self, subgraph, backend, tiling, size):
        self.built.append(tiling)
        return self.spoil(tiling, write_bench(subgraph, backend, tiling, size))

    def _seconds(self, tiling, artifact):
        if isinstance(tiling, list):
            return self.whole if tiling else 1.0
        return self.cost(tiling) * (0.001 if artifact.manifest.outputs[0].shape == (3, 10) else 1)

    def close(self):
        pass


@pytest.fixture
def worker(monkeypatch):
    scripted = Scripted()
    monkeypatch.setattr(session, "Worker", lambda: scripted)
    monkeypatch.setattr(runner, "write_bench", scripted.write_bench)
    return scripted


def tune(**options):
    return bridge.tune(chain(), HASWELL, **{"trials": 2, "tasks": [0]} | options)


def in_force(found):
    return records.standing(found)[TASK.key].tiling


def test_a_clear_winner_is_kept_and_trials_go_where_the_time_does(worker, tmp_path, capsys):
    worker.cost = lambda tiling: 0.8 if tiling == FIRST else 1.0
    result = tune(output=tmp_path / "records.json", tasks=None)
    assert [task.trials for task in result.tasks] == [2, 0]
    assert result.kept and "1.111 times as fast" in str(result)
    assert records.read(tmp_path / "records.json") == list(result.records)
    assert in_force(result.records) == vars(FIRST)
    np.testing.assert_array_equal(
        bridge.compile(chain(), HASWELL, tuning_records=result)(X), reference(chain(), X)
    )
    assert "cover 4 of 4 tunable layers; 3 of them" in capsys.readouterr().err


def test_one_lucky_measurement_does_not_win(worker):
    luck = iter([0.5] * 6)
    worker.cost = lambda tiling: next(luck, 1.0) if tiling == FIRST else 1.0
    assert in_force(tune(trials=1).records) is None
    assert next(luck, None) is None


def test_winners_that_slow_the_whole_model_are_withdrawn(worker):
    worker.cost, worker.whole = lambda tiling: 1.0 if tiling == DEFAULT else 0.8, 1.01
    result = tune(trials=1)
    assert in_force(result.records) is None and "the defaults stay" in str(result)


def test_a_fast_wrong_answer_cannot_win(worker):
    def spoil(tiling, bench):
        wrong = [pool.copy() for pool in bench.constants]
        wrong[0][256:1024] ^= 0x55  # Among the weights.
        return bench if tiling == DEFAULT else dataclasses.replace(bench, constants=wrong)

    worker.cost, worker.spoil = lambda tiling: 1.0 if tiling == DEFAULT else 0.1, spoil
    result = tune()
    assert (result.trials, result.failures, in_force(result.records)) == (2, 2, None)
    assert "reference" in result.records[-1].note


def test_an_interrupted_run_is_resumed_from_its_records(worker, tmp_path):
    def interrupt(step):
        if step.startswith("Trial 3"):
            raise KeyboardInterrupt

    path, worker.cost = tmp_path / "records.json", lambda tiling: 0.8 if tiling == FIRST else 1.0
    with pytest.raises(KeyboardInterrupt):
        tune(output=path, trials=9, progress=interrupt)
    kept, tried = records.read(path), set(worker.built)
    assert in_force(kept) == vars(FIRST) and len(tried) == 3
    path.write_bytes(path.read_bytes() + kept[0].to_line()[:70])
    worker.built.clear()
    with pytest.warns(UserWarning, match="last line .* is cut short"):
        tune(output=path, trials=1)
    assert set(worker.built) & tried == {DEFAULT, FIRST}
    assert records.read(path)[:3] == kept and in_force(records.read(path)) == vars(FIRST)

    worker.cost = lambda tiling: 1.0
    result = tune(output=tmp_path / "next.json", tuning_records=path, trials=1)
    assert list(result.records[:3]) == kept and in_force(result.records) is None


def test_early_stopping_and_the_time_budget(worker):
    assert tune(trials=50, early_stopping=2).trials == 2
    with pytest.warns(UserWarning, match="time ran out"):
        assert tune(trials=50, seconds=1e-3).trials == 0


def test_the_search_climbs_to_a_distant_best():
    candidates = [tiling for tiling in TASK.candidates() if tiling.variant == TASK.space.default.variant]
    search, goal = Search(candidates), candidates[len(candidates) // 2]

    def distance(tiling):
        return len(vars(tiling).items() - vars(goal).items())

    assert distance(candidates[0]) >= 3
    for _ in range(len(candidates) // 4):
        tiling = search.propose()
        ratio = 1.1 ** (distance(tiling) - distance(candidates[0]))
        (search.adopt if ratio < search.ratio else search.observe)(tiling, ratio)
    assert search.best == goal


def test_every_variant_is_tried_first_and_the_best_one_is_climbed():
    candidates = tasks_of(module(*convolution(14, 32, 40)))[0].candidates()
    variants, search, tried = {tiling.variant for tiling in candidates}, Search(candidates), []
    assert {"direct", "borders", "winograd", "fresh_winograd"} == {algorithm for algorithm, _ in variants}
    for _ in range(len(variants) + 4):
        tried.append(search.propose())
        ratio = 0.7 if tried[-1].algorithm == "winograd" else 1.2
        (search.adopt if ratio < search.ratio else search.observe)(tried[-1], ratio)
    assert {tiling.variant for tiling in [candidates[0], *tried[:-5]]} == variants
    assert {tiling.algorithm for tiling in tried[-5:]} == {"winograd"}


def test_a_record_of_version_1_is_resumed_and_must_win_again(worker, tmp_path):
    worker.cost = lambda tiling: 0.8 if tiling and (tiling.rows, tiling.blocks) == (3, 5) else 1.0
    old = Path(__file__).with_name("format-1.json")
    assert in_force(tune(trials=1, tuning_records=old).records)["blocks"] == 5
    worker.cost = lambda tiling: 1.0
    assert in_force(tune(trials=1, tuning_records=old).records) is None


def test_noise_is_seldom_taken_for_a_win():
    rivals, equals, faster = np.random.default_rng(0).lognormal(0, 0.03, (3, 500, 9)) * [
        [[1]],
        [[1]],
        [[0.9]],
    ]
    assert sum(map(is_clearly_ahead, equals, rivals)) < 15
    assert sum(map(is_clearly_ahead, faster, rivals)) > 480


def test_a_crash_or_a_hang_costs_one_job():
    worker = Worker()
    try:
        with pytest.raises(JobError, match="raised ValueError"):
            worker.call(None, int, "x")
        with pytest.raises(JobError, match=r"more than 0.1 s"):
            worker.call(0.1, time.sleep, 600)
        assert worker.call(None, os.getpid) != os.getpid()
        with pytest.raises(JobError, match="crashed"):
            worker.call(None, signal.raise_signal, signal.SIGKILL)
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"trials": 0}, "trials must be a positive integer"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"number": 1.5}, "number must be"),
        ({"tasks": [2]}, "no task 2"),
        ({"rpc_key": "pool"}, "go together"),
        ({"rpc_key": "pool", "rpc_tracker": "127.0.0.1:port"}, "HOST:PORT"),
        ({"tuning_records": 3}, "takes a path"),
    ],
)
def test_bad_arguments(options, reason):
    with pytest.raises(bridge.InputError, match=reason):
        tune(**options)


def test_an_output_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(bridge.ArtifactError, match=r"notes.txt"):
        tune(output=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_nothing_to_tune_or_nowhere_to_run():
    with pytest.warns(UserWarning, match="no dense layer"):
        assert bridge.tune(module(relax.op.sin, X)).trials == 0
    with pytest.raises(bridge.TargetError, match="nothing to tune"):
        bridge.tune(chain(), "llvm -mcpu=x86-64")
    with pytest.raises(bridge.TargetError, match=r"no fma4.*--rpc-tracker"):
        bridge.tune(chain(), "llvm -mcpu=bdver4")
    if not session.tvm.cuda().exist:
        with pytest.raises(bridge.TargetError, match=r"no CUDA card.*--rpc-tracker"):
            bridge.tune(chain(), "cuda -arch=sm_90")


@pytest.mark.gpu
def test_tuning_on_a_card():
    result = bridge.tune(chain(), "cuda", trials=4, timeout=120)
    assert (result.trials, result.failures) == (4, 0)
    np.testing.assert_array_equal(
        bridge.compile(chain(), "cuda", tuning_records=result)(X), reference(chain(), X)
    )
