import pytest
import torch

import tilepipe


def has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def has_toolkit() -> bool:
    try:
        with tilepipe.use_simulator("ptx:sm90"):
            return True
    except tilepipe.Error:
        return False


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ptx") and not has_toolkit():
            item.add_marker(pytest.mark.skip(reason="the library was built without CUDA"))
        if item.get_closest_marker("gpu") and not has_hopper():
            item.add_marker(pytest.mark.skip(reason="there is no Hopper GPU"))


@pytest.fixture(autouse=True)
def simulator():
    torch.manual_seed(0)
    with tilepipe.use_simulator(sms=4):
        yield


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("ptx", marks=pytest.mark.ptx),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, simulator):
    """Runs a test on the simulator, again there with the GPU's code, and on a GPU."""
    if request.param == "ptx":
        tilepipe.use_simulator("ptx:sm90", sms=4)
    name = "cuda" if request.param == "cuda" else "cpu"
    with torch.device(name):
        yield name
