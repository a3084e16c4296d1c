"""A writer whose folder was removed or replaced leaves whatever is there now alone."""

import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ssdtable
from ssdtable import Store, Table
from ssdtable.errors import StateError

ROWS = np.ones((30_000, 32), np.float32)  # more than a memtable holds

LOSSES = {
    "removed": shutil.rmtree,
    "moved": lambda path: path.rename(path.with_name("moved")),
    "emptied": lambda path: [
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink() for entry in path.iterdir()
    ],
}


def load_file(store):
    np.save(file := store.path.with_name("rows.npy"), ROWS[:9])
    ssdtable.formats.load(store, "file", file)


CALLS = {
    "commit": lambda store: store.commit({"a": 1}),
    "snapshot": lambda store: store.snapshot("other"),
    "restore": lambda store: store.restore("s"),
    "delete_snapshot": lambda store: store.delete_snapshot("s"),
    "bulk_load": lambda store: store.bulk_load("t", ROWS),
    "load": load_file,
    "write": lambda store: [store.write("t", range(len(ROWS)), ROWS), store.commit()],
    "compact": lambda store: [store.compact(), store.commit()],
}


def start(path, engine, value):
    store = Store.create(path, [Table("t", None, 32)], engine=engine, io_memory="8MiB")
    store.write("t", [0], ROWS[:1] * value)
    store.snapshot("s")
    (path / "staging/job").mkdir(parents=True)
    return store


def contents(path):
    entries = (entry for entry in path.rglob("*") if entry.name != "LOG")  # it grows by itself
    return {entry: entry.is_file() and entry.read_bytes() for entry in entries}


@pytest.mark.parametrize(
    ("loss", "call"), [*(("removed", c) for c in CALLS), ("moved", "write"), ("emptied", "write")]
)
def test_a_new_store_at_the_path_is_not_touched(path, engine, loss, call):
    old = start(path, engine, 1)
    old.write("t", [1], ROWS[:1])
    LOSSES[loss](path)
    with start(path, engine, 2) as new:
        before = contents(path)
        with pytest.raises(StateError, match="removed, moved or replaced"):
            CALLS[call](old)
        old.close(commit=False)
        assert contents(path) == before
        new.write("t", [1], ROWS[:1] * 3)
    with Store.open(path, engine=engine) as new:
        assert new.read("t", [0, 1])[:, 0].tolist() == [2, 3]


def test_a_removed_folder_does_not_come_back(path, engine):
    old = start(path, engine, 1)
    old.write("t", [1], ROWS[:1])
    shutil.rmtree(path)
    with pytest.raises(StateError, match="removed"):
        old.close()
    assert not path.exists()


def test_a_copy_that_is_put_in_the_folders_place_is_not_the_writers(path, engine):
    old = start(path, engine, 1)
    shutil.copytree(path.rename(path.with_name("moved")), path)
    with pytest.raises(StateError, match="replaced"):
        old.commit({"a": 1})
    old.close(commit=False)


@pytest.mark.parametrize("renames", [1, 2], ids=["head", "snapshot"])
def test_a_replacement_in_the_last_moment_of_a_commit(path, engine, renames):
    old, made, real = start(path, engine, 1), [], Path.replace

    def replace(*names):
        made.append(names)
        if len(made) == renames:
            shutil.rmtree(path)
            start(path, engine, 2).close()
            made.insert(0, contents(path))
        real(*names)

    with mock.patch.object(Path, "replace", replace), suppress(StateError):
        old.snapshot("other")
        pytest.fail("it reported a snapshot that is nowhere")
    old.close(commit=False)
    assert contents(path) == made[0]


@pytest.mark.parametrize("read_only", [False, True])
def test_a_new_store_at_the_path_is_not_published_by_the_old(path, tmp_path, read_only):
    Store.create(path, [Table("t", 9, 4)]).close()
    with Store.open(path, read_only) as old:
        shutil.rmtree(path)
        Store.create(path, [Table("t", 9, 4)]).close()
        with pytest.raises(StateError, match="replaced while it was open"):
            old.publish(tmp_path / "served")
    assert not (tmp_path / "served").exists()
