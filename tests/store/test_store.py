import os

import numpy as np
import pytest
import torch

from ssdtable import Store, Table
from ssdtable.errors import SsdtableWarning, StateError, StoreLockedError
from tests.support.processes import command, run, run_python
from tests.support.stores import same_bits, stored

TABLES = [
    Table("items", 1000, 5),
    Table("users", None, 3, "float16"),
    Table("words", 10**12, 8, "bfloat16"),
]


@pytest.fixture
def store(path, engine):
    with Store.create(path, TABLES, seed=3, engine=engine) as opened:
        yield opened


def test_rows_of_every_dtype_survive_a_reopen_rounded_to_nearest(store, path, engine):
    ids, rng, expected = [999, 0, 17], np.random.default_rng(0), {}
    for table in TABLES:
        rows = rng.normal(size=(3, table.dim)).astype(np.float32)
        store.write(table.name, ids, rows)
        expected[table.name] = torch.tensor(rows).to(getattr(torch, table.dtype)).float()
    store.commit(meta={"step": 7})
    store.close()
    with Store.open(path, engine=engine) as store:
        assert (list(store.tables.values()), store.seed, store.meta) == (TABLES, 3, {"step": 7})
        for name, rows in expected.items():
            assert same_bits(store.read(name, ids), rows)


def test_any_int64_is_an_id_and_scan_is_in_id_order(store):
    ids = [2**63 - 1, 0, -1, -(2**63), 255, 256]
    store.write("users", ids, np.arange(18).reshape(6, 3))
    chunks = list(store.scan("users", chunk_bytes=130))
    assert [chunk_ids.tolist() for chunk_ids, _ in chunks] == [
        [-(2**63), -1],
        [0, 255],
        [256, 2**63 - 1],
    ]
    assert stored(store, "users")[1][:, 0].tolist() == [9, 6, 3, 12, 15, 0]


def test_the_last_duplicate_of_a_write_wins(store):
    store.write("items", [4, 4, 4], np.arange(15).reshape(3, 5))
    assert store.read("items", [4, 4])[:, 0].tolist() == [10, 10]


def test_ids_may_have_any_shape_and_layout(store):
    ids = np.arange(12, dtype=">u2").reshape(3, 4).T
    store.write("items", ids, np.asfortranarray(np.broadcast_to(ids[..., None], (4, 3, 5))))
    assert store.read("items", ids)[..., 0].tolist() == ids.tolist()
    assert store.read("items", 7).tolist() == [7] * 5
    assert store.read("items", []).shape == (0, 5)
    store.write("items", [], np.empty((0, 5)))


def test_reading_stores_nothing_and_delete_restores_the_initial_row(store):
    initial = store.read("words", [5, 6])
    assert len(stored(store, "words")[0]) == 0
    store.write("words", [5, 6], np.ones((2, 8)))
    store.delete("words", [5, 77])
    assert same_bits(store.read("words", [5]), initial[:1])
    assert stored(store, "words")[0].tolist() == [6]


def test_an_exception_in_a_with_block_rolls_back_to_the_last_commit(store, path):
    store.write("items", [1], np.ones((1, 5)))
    store.commit()

    def fail():
        with store:
            store.write("items", [1, 2], np.zeros((2, 5)))
            store.bulk_load("users", np.ones((4, 3)))
            store.drop_table("words")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    with Store.open(path) as store:
        assert [len(stored(store, table.name)[0]) for table in TABLES] == [1, 0, 0]
        assert store.read("items", 1).tolist() == [1] * 5


def test_tables_are_added_grown_and_dropped(store, path):
    store.write("items", [1], np.ones((1, 5)))
    store.grow("items", rows=2000)
    store.write("items", [1999], np.ones((1, 5)))
    store.write("users", [1], np.ones((1, 3)))
    store.drop_table("users")
    store.add_table(Table("users", 5, 9))
    store.close()
    with Store.open(path) as store:
        assert stored(store, "items")[0].tolist() == [1, 1999]
        assert len(stored(store, "users")[0]) == 0
        assert (store.tables["items"].rows, store.tables["users"].dim) == (2000, 9)


def test_dropping_a_table_frees_its_disk(store, path):
    store.bulk_load("words", np.ones((200_000, 8)))
    store.write("items", [1], np.ones((1, 5)))
    store.commit()
    store.drop_table("words")
    store.close()
    assert sum(file.stat().st_size for file in path.rglob("*.sst")) < 10_000


def test_meta_is_a_copy_and_stays_until_replaced(store):
    store.commit(meta={"seen": [1]})
    store.meta["seen"].append(2)
    store.write("items", [1], np.ones((1, 5)))
    store.commit()
    assert store.meta == {"seen": [1]}


def test_a_temporary_store_goes_when_closed():
    with Store.create(None, TABLES) as store:
        assert store.path.is_dir()
    assert not store.path.exists()


def test_a_second_writer_fails_at_once_and_is_told_who_holds_the_store(store, path):
    with pytest.raises(StoreLockedError, match=f"process {os.getpid()}"):
        Store.open(path)
    done = run(command("import sys, ssdtable; ssdtable.Store.open(sys.argv[1])", path), check=False)
    assert f"open for writing by process {os.getpid()}" in done.stderr
    store.write("items", [1], np.ones((1, 5)))


def test_a_read_only_store_refuses_changes(store, path, engine):
    with Store.open(path, read_only=True, engine=engine) as reader:
        for change in (
            lambda: reader.write("items", [1], np.ones((1, 5))),
            lambda: reader.delete("items", [1]),
            lambda: reader.add_table(Table("new", 1, 1)),
            lambda: reader.drop_table("items"),
            reader.bulk_init,
            reader.commit,
        ):
            with pytest.raises(StateError, match="read-only"):
                change()


def test_a_closed_store_says_so(store):
    chunks = store.scan("items")
    store.close()
    store.close()
    for call in (lambda: store.read("items", [1]), store.commit, lambda: next(chunks)):
        with pytest.raises(StateError, match="closed"):
            call()


def test_a_store_that_is_dropped_unclosed_warns_and_lets_go(path, engine):
    store = Store.create(path, TABLES, engine=engine)
    store.write("items", [1], np.ones((1, 5)))
    with pytest.warns(SsdtableWarning, match="uncommitted"):
        del store
    with Store.open(path) as store:
        assert len(stored(store, "items")[0]) == 0


def test_storage_imports_no_torch_and_sets_no_environment_variable(path):
    code = """
        import json, os, sys
        before = dict(os.environ)
        from ssdtable import Store, Table, cli
        with Store.create(sys.argv[1], [Table("t", 9, 2, "bfloat16")]) as store:
            store.bulk_init()
            store.write("t", [1], [[1, 2]])
        cli.main(["info", sys.argv[1]])
        print(json.dumps(["torch" in sys.modules, before == dict(os.environ)]))
    """
    assert run_python(code, path) == [False, True]
