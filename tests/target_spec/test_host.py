"""What Python and the C runtime each find out about a machine. They must agree."""

import os
import subprocess

import pytest

from bridge.runtime.threads import thread_count
from bridge.targets import host
from tests.c_api.binding import SOURCES, cc

THREADS = """
#include "api/internal.h"
#include <stdio.h>
int main(void) {
  int threads = 0;
  bridge_thread_count(0, &threads);
  printf("%d", threads);
}
"""
FEATURES = """
#include "library/features.c"
const TargetBuild builds[1];
int main(void) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; ++i)
    printf("%s %d\\n", FEATURES[i].name, has(FEATURES[i].name));
}
"""
V1 = "30 20 0:30 {} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "31 20 0:31 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"


def program(folder, source, *arguments):
    (folder / "main.c").write_text(source)
    cc(folder / "main.c", *arguments, "-o", folder / "main")
    return folder / "main"


@pytest.fixture(scope="module")
def threads_in_c(tmp_path_factory):
    sources = (SOURCES / "api" / name for name in ("threads.c", "error.c"))
    built = program(tmp_path_factory.mktemp("threads"), THREADS, '-DBRIDGE_ROOT="."', *sources)
    return lambda root: int(subprocess.run([built], cwd=root, capture_output=True, check=True).stdout)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes the files of another machine's /proc and /sys."""

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    read = host._read
    monkeypatch.setattr(host, "_read", lambda path: read(f"{tmp_path}{path}"))
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return install


def siblings(cores):
    return {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % cores},{cpu % cores + cores}"
        for cpu in range(2 * cores)
    }


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ([0, 4], 1), ([1, 2, 6], 2)])
def test_physical_cores_of_a_machine_with_two_threads_a_core(machine, monkeypatch, allowed, cores):
    machine(siblings(4))
    monkeypatch.setattr(host, "allowed_cpus", lambda: list(allowed))
    assert host.physical_cores() == cores


def v1(group, quota):
    return {
        f"sys/fs/cgroup/cpu,cpuacct/{group}/cpu.cfs_{x}_us": f"{n}\n"
        for x, n in (("quota", quota), ("period", 100000))
    }


def v2(group, quota):
    return {f"sys/fs/cgroup/{group}/cpu.max": f"{quota} 100000\n"}


@pytest.mark.parametrize(
    ("groups", "mounts", "limits", "cpus"),
    [
        ("", "", v2(".", 50000), 1),
        ("0::/\n", V2, v2(".", "max"), 64),
        ("0::/\n", V2, v2(".", 150000), 2),
        ("0::/a.slice/b:c\n", V2, v2("a.slice/b:c", 100000) | v2("a.slice", "max"), 1),
        ("0::/a/b\n", V2, v2("a/b", 800000) | v2("a", 100000), 1),
        ("0::/a\n", V2, v2("other", 100000), 64),
        ("4:cpu,cpuacct:/a\n0::/\n", V1.format("/"), v1("a", 100000) | v1(".", -1), 1),
        ("4:cpu,cpuacct:/a\n", V1.format("/"), v1("a", -1), 64),
        ("5:cpuset:/b\n4:cpuacct,cpu:/a\n", V1.format("/"), v1("b", 100000), 64),
        ("4:cpu,cpuacct:/docker/id\n", V1.format("/docker/id"), v1(".", 100000), 1),
        ("4:cpu,cpuacct:/docker/id/in\n", V1.format("/docker/id"), v1("in", 100000), 1),
    ],
)
def test_quotas(machine, threads_in_c, tmp_path, monkeypatch, groups, mounts, limits, cpus):
    machine({"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **limits})
    assert threads_in_c(tmp_path) == min(cpus, len(host.allowed_cpus()))
    monkeypatch.setattr(host, "allowed_cpus", lambda: list(range(64)))
    assert host.physical_cores() == cpus


@pytest.mark.parametrize(
    ("tvm", "openmp", "wanted"),
    [
        ("", "1", 1),
        ("", "1,4", 1),
        ("0", " 1 ", 1),
        ("2", "1", 2),
        ("1", "2", 1),
        ("", "9999", 9999),
        ("", "x", 9999),
    ],
)
@pytest.mark.filterwarnings("ignore:Using 1 threads")
def test_variables(machine, threads_in_c, tmp_path, monkeypatch, tvm, openmp, wanted):
    monkeypatch.setenv("TVM_NUM_THREADS", tvm)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert thread_count(None) == threads_in_c(tmp_path) == min(wanted, len(os.sched_getaffinity(0)))


def test_a_library_finds_the_features_that_linux_lists(tmp_path):
    built = program(tmp_path, FEATURES, SOURCES / "library" / "errors.c")
    found = dict(map(str.split, subprocess.check_output([built], text=True).splitlines()))
    assert found == {name: str(int(name in host.features())) for name in host.FLAGS[host.architecture()]}
