import pytest

from bridge.targets import host


@pytest.mark.parametrize(
    ("allowed", "quota", "cores"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7], "max 100000", 4),
        ([0, 4], "", 1),
        ([1, 2, 6], "", 2),
        ([0, 1, 2, 3], "150000 100000", 2),
    ],
)
def test_physical_cores_of_a_machine_with_two_threads_a_core(monkeypatch, allowed, quota, cores):
    files = {
        f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
        for cpu in range(8)
    }
    monkeypatch.setattr(host, "_read", lambda path: {**files, "/sys/fs/cgroup/cpu.max": quota}.get(path, ""))
    monkeypatch.setattr(host, "allowed_cpus", lambda: allowed)
    assert host.physical_cores() == cores
