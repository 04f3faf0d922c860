import collections
import gc
import os
import zlib

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and workers that spin while they wait would take each other's cores.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "100")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _stage_rules():
    """Every module that any test compiles is held to each stage's rule."""
    from bridge.pipeline.stage import RuleChecker, observed

    with observed(RuleChecker()):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that takes every level of Arm's instruction set is slow on two of the three."""
    levels = ["neon", "dotprod", "i8mm"]
    cases = collections.defaultdict(list)
    for item in items:
        if (isa := getattr(item, "callspec", None) and item.callspec.params.get("isa")) in levels:
            cases[item.nodeid.replace(isa, "")].append(item)
    for name, alike in cases.items():
        for number, item in enumerate(alike):
            if number != zlib.crc32(name.encode()) % len(alike):
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch and TVM.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from bridge.targets import host

        if not host.first_card():
            pytest.skip("this machine has no CUDA card, or no NVIDIA driver")
