import pytest

from ssdtable.cli import main


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == (status != 0)
        return err if status else out

    return call
