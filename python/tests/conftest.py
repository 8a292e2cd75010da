import pytest
import torch

import tilepipe


def has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_hopper():
            item.add_marker(pytest.mark.skip(reason="there is no Hopper GPU"))


@pytest.fixture(autouse=True)
def simulator():
    torch.manual_seed(0)
    with tilepipe.use_simulator(sms=4):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the simulator, and again on a GPU."""
    with torch.device(request.param):
        yield request.param
