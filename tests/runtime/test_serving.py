"""What a server does to a model: it loads and drops it, forks, exits in mid-call, and replaces its file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bridge
from benchmarks.fresh import measure
from benchmarks.serving import probes
from bridge.targets import host
from tests.runtime.modules import ROWS, dense, large, large_answer

two_cpus = pytest.mark.skipif(host.physical_cores() < 2, reason="needs two cores")


@pytest.fixture
def path(tmp_path):
    large().save(tmp_path / "model.tar")
    return tmp_path / "model.tar"


def python(program, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_loading_imports_neither_torch_nor_tvm(path):
    assert measure(probes.loading, path)["imports"] == []


def test_loading_and_dropping_leaks_nothing(path):
    loads = 100
    growth = measure(probes.reloading, path, loads)
    assert (growth["files"], growth["threads"]) == (0, 0) and growth["mappings"] < loads / 10
    assert growth["megabytes"] < 0.1 * loads * path.stat().st_size / 1e6


@pytest.mark.skipif(host.architecture() != "x86_64", reason="needs an x86 CPU")
def test_nor_does_format_1():
    growth = measure(probes.reloading, Path(__file__).with_name("format-1.tar"), 40)
    assert growth["files"] == 0 and growth["mappings"] < 10


def test_a_result_outlives_its_model(path):
    keeper, result = bridge.load(path), bridge.load(path)(ROWS)
    np.testing.assert_array_equal(result, keeper(ROWS))


def test_children_that_are_forked_in_mid_call_call_and_exit(path):
    assert measure(probes.forking, path, 40) == {"forks": 40, "failures": 0}


EXIT_IN_MID_CALL = """
import sys, threading, numpy, bridge
model, x, started = bridge.load(sys.argv[1]), numpy.ones((96, 512), "float32"), threading.Semaphore(0)
def keep_calling():
    while True:
        model(x)
        started.release()
for _ in range(3):
    threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(20):
    started.acquire()
"""


def test_a_process_exits_while_its_threads_are_calling(path):
    for _ in range(5):
        python(EXIT_IN_MID_CALL, path)


WORKERS = """
import concurrent.futures, glob, sys, numpy, bridge
# The callers stay alive, since one that is ending could leave /proc while it is read.
callers = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(4)]
for caller in callers:
    model = bridge.load(sys.argv[1], int(sys.argv[2]))
    caller.submit(lambda: [model(numpy.ones((96, 512), "float32")) for _ in range(50)]).result()
print([open(name).read() for name in glob.glob("/proc/self/task/*/comm")].count("bridge worker\\n"))
"""


@two_cpus
@pytest.mark.parametrize("threads", [1, 2])
def test_all_models_and_callers_share_one_pool(path, threads):
    assert int(python(WORKERS, path, str(threads))) == threads - 1


@pytest.mark.parametrize("change", [os.unlink, os.utime, lambda path: dense().save(path)])
def test_a_file_in_use_can_be_deleted_touched_or_replaced(path, change):
    saved, model = path.read_bytes(), bridge.load(path)
    change(path)
    np.testing.assert_array_equal(model(ROWS), large_answer(ROWS))
    model.save(path)
    assert path.read_bytes() == saved


def _flip_a_weight(path):
    with open(path, "r+b") as file:
        file.seek(-20000, os.SEEK_END)
        file.write(bytes([file.peek(1)[0] ^ 1]))


def _copy_another_over(path):
    dense().save(path.with_name("other.tar"))
    shutil.copyfile(path.with_name("other.tar"), path)


@pytest.mark.parametrize("change", [_flip_a_weight, _copy_another_over, lambda path: os.truncate(path, 0)])
def test_a_file_that_is_written_over_gives_an_error_and_no_wrong_number(path, change):
    os.utime(path, (1, 1))
    model, backup = bridge.load(path), path.with_name("backup.tar")
    backup.write_bytes(b"old")
    change(path)
    for attempt in (lambda: model(ROWS), lambda: model.save(backup), model.__reduce__):
        with pytest.raises(bridge.ArtifactError, match=r"written over.*rename"):
            attempt()
    assert backup.read_bytes() == b"old"
