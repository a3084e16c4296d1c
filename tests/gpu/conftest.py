import pytest
import torch


@pytest.fixture(autouse=True)
def gpu(device):
    if device == "cpu":
        pytest.skip("needs --device=cuda or --device=standin")
    return torch.device(device, 0)


@pytest.fixture
def runtime(gpu):
    return getattr(torch, gpu.type)


@pytest.fixture
def stand_in(gpu):
    """Its settings and counts."""
    if gpu.type == "cuda":
        pytest.skip("needs the stand-in")
    from tests.support import stand_in

    yield stand_in.state
    stand_in.drop_work()
