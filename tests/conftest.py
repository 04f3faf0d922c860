import gc
import os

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


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch and TVM.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from bridge.targets import host

        if not host.first_card():
            pytest.skip("this machine has no CUDA card, or no NVIDIA driver")
