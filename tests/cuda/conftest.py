import os
import shutil
import sys

import pytest

from tests.cuda.harness import RealCard
from tests.cuda.recording import Recorder
from tests.cuda.shim.card import Card


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the host shim needs Linux and g++")
    card = Card(tmp_path_factory.mktemp("shim"))
    yield card
    card.close()


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    """Each test of values runs under the shim, and again on a real card where there is one."""
    if request.param == "gpu":
        return RealCard()
    shim, folder = request.getfixturevalue("shim"), os.environ.get("CUDA_CASES")
    return Recorder(shim, folder, request.node.nodeid) if folder else shim
