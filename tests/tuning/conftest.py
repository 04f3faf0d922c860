import pytest

from bridge.targets import host


@pytest.fixture(autouse=True)
def _needs_avx2():
    if not {"avx2", "fma", "bmi2"} <= host.features():
        pytest.skip("this CPU has no kernels to tune")
