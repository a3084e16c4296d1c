import functools

import pytest
import torch

from tests.support.ranks import on_ranks

pytest.importorskip("torchrec")


@pytest.fixture
def ranks(device):
    """Runs a function on so many ranks: on gloo, or on NCCL with a GPU for each."""
    if device == "standin":
        pytest.skip("TorchRec does not know the stand-in device")

    def run(size, *arguments, **options):
        if device == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        return on_ranks(size, *arguments, **options)

    return functools.partial(run, backend="nccl" if device == "cuda" else "gloo")
