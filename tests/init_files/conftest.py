import pytest

from ssdtable import FromFiles, Store, Table
from tests.support.checkpoints import DIM, PATTERN, ROWS, save_checkpoint


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def rows(folder):
    return save_checkpoint(folder)


@pytest.fixture
def init(rows, folder):
    return FromFiles(folder, PATTERN)


@pytest.fixture
def store(init, path):
    with Store.create(path, [Table("t", ROWS, DIM, init=init)]) as store:
        yield store
