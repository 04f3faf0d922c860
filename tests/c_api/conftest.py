import ctypes

import pytest

from tests.c_api.binding import API, cc


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "libbridge.so"
    cc("-shared", "-fPIC", *API, "-o", path)
    return ctypes.CDLL(str(path))
