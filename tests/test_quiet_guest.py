"""No CUDA context, no managed memory and no environment variable."""

import os
import re
import shutil
from importlib.util import find_spec

import pytest
import torch

from tests.support.processes import ROOT, command, run, run_python

STORE_AND_CLI = """
    import sys
    from importlib import import_module, util
    import ssdtable
    from ssdtable import cli
    if util.find_spec("ssdtable._cuda"):
        import_module("ssdtable._cuda")
    assert cli.main(["init", sys.argv[1], "--table", "t:9x2"]) == 0
    assert cli.main(["info", sys.argv[1]]) == cli.main(["verify", sys.argv[1]]) == 0
    with ssdtable.Store.open(sys.argv[1]) as store:
        store.read("t", [1])
"""

CONTEXTS = """
    def contexts():
        import ctypes
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return []
        count, flags, active, found = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int(), []
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
        for index in range(count.value):
            driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
            found += [index] * active.value
        return found
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_module_is_built_for_two_architectures_and_needs_no_cuda_library():
    module = find_spec("ssdtable._cuda").origin
    assert "cuda" not in run(["ldd", module]).stdout
    with open(module, "rb") as file:  # noqa: PTH123
        assert set(re.findall(rb"-arch (sm_\d+)", file.read())) == {b"sm_80", b"sm_90"}


def test_the_store_and_the_cli_do_not_even_look_for_the_driver(path):
    def looks(code):
        environment = os.environ | {"LD_DEBUG": "libs"}
        return "libcuda.so" in run(command(code, path), env=environment).stderr

    assert not looks(STORE_AND_CLI)
    if find_spec("ssdtable._cuda"):
        assert looks("from ssdtable import _cuda; _cuda.problem(0)")


def test_no_module_and_no_work_on_the_cpu_starts_cuda_or_sets_a_variable(path):
    code = """
    import json, os, pkgutil, torch
    from importlib.util import find_spec
    absent = ("ssdtable.fbgemm", "ssdtable.torchrec") if not find_spec("torchrec") else ()
    if not absent:
        import torchrec.distributed  # the variables that it sets are its own
    if not find_spec("transformers"):
        absent += ("ssdtable.transformers",)
    if not find_spec("ssdtable._rocksdb"):
        absent += ("ssdtable.store.engines.native",)
    before = dict(os.environ)
    for found in pkgutil.walk_packages(ssdtable.__path__, "ssdtable."):
        if not found.name.startswith(("ssdtable.__main__", *absent)):
            import_module(found.name)
    with ssdtable.Embedding(5, 2, optimizer=ssdtable.optim.Adam()) as module:
        module(torch.tensor([1])).sum().backward()
        module.optimizer.step()
    assert cli.main(["doctor", sys.argv[1]]) == 0
    print(json.dumps([torch.cuda.is_initialized(), dict(os.environ) == before, contexts()]))
    """
    assert run_python(STORE_AND_CLI + CONTEXTS + code, path) == [False, True, []]


def test_no_source_allocates_gpu_memory_or_sets_a_variable():
    forbidden = re.compile(r"cuda(Host)?M?[aA]lloc|cuMem|__managed__|(set|put)env|os\.environ")
    files = [*ROOT.glob("csrc/**/*.*"), *ROOT.glob("src/**/*.py")]
    assert len(files) > 100
    assert [file.name for file in files if forbidden.search(file.read_text())] == []


def test_a_module_on_the_second_gpu_touches_no_other(device):
    if device != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    code = """
    import json, torch, ssdtable
    options = {"device": "cuda:1", "cache": "20kB", "optimizer": ssdtable.optim.Adam()}
    with ssdtable.EmbeddingBag(None, 8, **options) as bag:
        for ids in bag.lookahead(torch.arange(2000).view(-1, 10, 4)):
            bag(ids).sum().backward()
            bag.optimizer.step()
            bag.optimizer.zero_grad()
    print(json.dumps(contexts()))
    """
    assert run_python(CONTEXTS + code) == [1]
