import shutil
import tempfile
from pathlib import Path

import pytest

from benchmarks.baseline import Baseline
from benchmarks.page import PAGE, Page
from benchmarks.scale import FULL, TOY


def pytest_addoption(parser):
    parser.addoption("--toy", action="store_true", help="tiny sizes, and a copy of the page")
    parser.addoption("--folder", default=".", help="on the disk to measure")


@pytest.fixture(scope="session")
def scale(request):
    return TOY if request.config.getoption("--toy") else FULL


@pytest.fixture(scope="session")
def disk(request, scale):
    folder = request.config.getoption("--folder")
    if shutil.disk_usage(folder).free < scale.disk_bytes:
        pytest.exit(f"the benchmarks need {scale.disk_bytes >> 30} GiB free in {folder}", 1)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=folder) as scratch:
        yield Path(scratch).resolve()


@pytest.fixture
def folder(disk):
    with tempfile.TemporaryDirectory(dir=disk) as scratch:
        yield Path(scratch)


@pytest.fixture(scope="session")
def page(scale, disk, request):
    page = Page(Path(shutil.copy(PAGE, disk)) if scale is TOY else PAGE)
    if any(item.path.name != "test_gpu.py" for item in request.session.items):
        page.describe_machine("machine")
    return page


@pytest.fixture(scope="session")
def zipf(scale, disk):
    return Baseline(scale.zipf, disk / "zipf")
