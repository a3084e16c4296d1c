import functools

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from tests.support import language_models


@pytest.fixture(autouse=True)
def device():
    """These models are on the CPU, and their tables follow them."""
    return "cpu"


@pytest.fixture(params=language_models.KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a sharded checkpoint, which tests share and must not change."""

    @functools.cache
    def folder(kind, dtype=torch.float32):
        return language_models.checkpoint(tmp_path_factory.mktemp(kind), kind, dtype)

    return folder
