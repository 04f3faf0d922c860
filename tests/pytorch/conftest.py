import pytest
import torch

from bridge.frontend.pytorch.custom_ops import DEFINITIONS


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def no_definitions():
    """Keeps what a test passes to `register_op` from reaching any other test."""
    DEFINITIONS.clear()
    yield
    DEFINITIONS.clear()


@pytest.fixture
def engine(request):
    if request.param not in torch.backends.quantized.supported_engines:
        pytest.skip(f"this PyTorch has no {request.param} engine")
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, request.param
    yield request.param
    torch.backends.quantized.engine = before
