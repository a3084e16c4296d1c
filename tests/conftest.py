import gc
import os
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ssdtable.store import engines

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="run the random tests at length")
    parser.addoption(
        "--device", default="cpu", choices=("cpu", "cuda", "standin"), help="for modules' caches"
    )


def pytest_configure(config):
    if config.getoption("--stress"):
        settings.register_profile("stress", settings.get_profile("seeded"), max_examples=1000)
        settings.load_profile("stress")
    if config.getoption("--device") == "standin":
        import_module("tests.support.stand_in").install()


def pytest_collection_finish():
    """The imported packages have millions of objects, which every collection would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def default_engine():
    """A build without RocksDB warns once, which must not fall in a test that counts warnings."""
    return engines.choose(None)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    name = request.config.getoption("--device")
    if name != "cpu":
        import_module("tests.support.devices").redirect_modules(monkeypatch, name)
    return name


@pytest.fixture
def stress(request):
    return request.config.getoption("--stress")


@pytest.fixture(params=engines.NAMES)
def engine(request):
    if request.param == "native" and not engines.has_native():
        pytest.skip("the native engine was not built")
    return request.param


@pytest.fixture(params=["compiled", "reference"])
def kernels(request):
    return None if request.param == "compiled" else request.param


@pytest.fixture(params=["host", "device"])
def directory(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def real_data():
    if "SSDTABLE_REAL_DATA" not in os.environ:
        pytest.skip("SSDTABLE_REAL_DATA is not set")
    return Path(os.environ["SSDTABLE_REAL_DATA"])
