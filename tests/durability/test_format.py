"""Stores of released formats. The fixtures were written by ssdtable, and must never be remade."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import ssdtable
from ssdtable import Store
from ssdtable.store.inspection import verify
from tests.support.processes import ROOT
from tests.support.stores import stored

FIXTURE = ROOT / "tests/fixtures/format-1"
FORMAT_2 = ROOT / "tests/fixtures/format-2"
EXPECTED = FIXTURE.with_suffix(".json")


def contents(store):
    found = {"meta": store.meta, "seed": store.seed}
    for name, table in store.tables.items():
        ids = stored(store, name)[0].tolist()
        wanted = sorted({*ids, *range(min(table.rows or 12, 12))})
        found[name] = {
            "shape": [table.rows, table.dim, table.dtype],
            "stored": ids,
            "rows": store.read(name, wanted).tolist(),
            "state": {k: v.tolist() for k, v in store.read_state(name, wanted).items()},
        }
    found["tokens"] = store.tokens_of("words", range(3))
    return found


@pytest.fixture
def old(path):
    return shutil.copytree(FIXTURE, path)


def test_format_1_opens_whole(old, engine):
    expected = json.loads(EXPECTED.read_text())
    assert verify(old, engine).whole
    with Store.open(old, engine=engine) as store:
        assert contents(store) == expected["last commit"]
        store.restore("epoch 1")
        assert contents(store) == expected["epoch 1"]


def test_format_1_keeps_tokens_counts_and_last_steps(old, engine):
    optimizer = ssdtable.optim.SGD()
    with ssdtable.Embedding(
        None, 2, name="admitting", path=old, engine=engine, optimizer=optimizer, fused=True
    ) as module:
        assert module.store.ids_of("words", ["queen", b"\xff"]).tolist() == [1, 2]
        module(torch.tensor([3, 4])).sum().backward()  # 3 has had two steps of three, and 4 one
        assert module.store.expire(2, table="admitting") == 1
        assert stored(module.store, "admitting")[0].tolist() == [2, 3]


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_format_1_serves_and_takes_an_update(dtype, old, tmp_path, engine):
    served = shutil.copytree(f"{FIXTURE}-{dtype}", tmp_path / "served")
    with Store.open(served, engine=engine) as server, Store.open(old, engine=engine) as store:
        assert contents(server) == json.loads(EXPECTED.read_text())[dtype]
        store.write("sgd", [0], [[2, 2, 2]])
        assert (store.publish(served).written, server.refresh()) == (1, True)
        assert server.read("sgd", [0]).tolist() == [[2, 2, 2]]


def test_format_1_goes_on_training_from_its_step_and_state(old, engine):
    optimizer = ssdtable.optim.Adam(lr=0.1)
    with ssdtable.Embedding(
        None, 2, name="adam é/", path=old, engine=engine, optimizer=optimizer, fused=True
    ) as module:
        before, state = module.read([1]), module.store.read_state("adam é/", [1])
        module(torch.tensor([1])).sum().backward()
        mean, square = 0.9 * state["exp_avg"] + 0.1, 0.999 * state["exp_avg_sq"] + 0.001
        change = 0.1 * (1 - 0.999**3) ** 0.5 / (1 - 0.9**3) * mean / np.sqrt(square)
        np.testing.assert_allclose(module.read([1]), before.numpy() - change, atol=1e-6)


def test_format_2_opens_whole_once_told_where_its_files_are(path, engine):
    old, files = shutil.copytree(FORMAT_2, path), f"{FORMAT_2}-files"
    expected = json.loads(FORMAT_2.with_suffix(".json").read_text())
    assert verify(old, engine, init_files=files).whole
    with Store.open(old, engine=engine, init_files=files) as store:
        assert contents(store) == expected["last commit"]
        for name, init in (
            ("split", ssdtable.FromFiles(files, "t.shard_*")),
            ("copied", ssdtable.FromFiles(f"{files}/rows.npy")),
        ):
            options = {"name": name, "dtype": init.dtype, "store": store, "optimizer": None}
            ssdtable.Embedding(*init.shape, init=init, **options).close()
        store.restore("early")
        assert contents(store) == expected["early"]


def test_the_documented_hash_of_an_init_file(tmp_path):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.S)[1], names)
    for number, count in enumerate((10, 200_001)):
        np.save(tmp_path / f"{number}.npy", np.arange(count * 3, dtype="f4").reshape(-1, 3))
    init = ssdtable.FromFiles(tmp_path)
    Store.create(tmp_path / "store", [ssdtable.Table("t", *init.shape, init=init)]).close()
    (manifest,) = tmp_path.glob("store/commits/*/manifest.json")
    record = json.loads(manifest.read_text())["tables"][0]["init"]
    assert [names["sha256"](record, n) for n in (0, 1)] == [f["sha256"] for f in record["files"]]


@pytest.mark.parametrize("table", ["sgd", "adam é/"])
def test_the_documented_reader(old, table):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.S)[0], names)
    ids, rows = zip(*names["stored_rows"](old, table), strict=True)
    with Store.open(old, read_only=True) as store:
        np.testing.assert_equal((ids, rows), stored(store, table))
