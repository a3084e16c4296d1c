"""Files that move are found again, and files that change are an error that changes nothing."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ssdtable
from ssdtable import FromFiles, Store, Table
from ssdtable.errors import InitFileError, InvalidValueError
from ssdtable.store.inspection import revisions, verify
from tests.support.checkpoints import DIM, PATTERN, ROWS, save_checkpoint
from tests.support.stores import same_bits

EVERY = np.arange(ROWS)
VICTIM = "model-2.safetensors"


def another(file):
    save_checkpoint(other := file.parent.with_name("other"), seed=1)
    return other / file.name


DAMAGE = {
    "cut": (lambda file: os.truncate(file, file.stat().st_size - 1), "bytes"),
    "missing": (Path.unlink, "missing"),
    "swapped": (lambda file: another(file).replace(file), "replaced|other contents"),
    "rewritten": (lambda file: shutil.copyfile(another(file), file), "written to|other contents"),
}


def module_on(path, **options):
    options = {"optimizer": ssdtable.optim.SGD(lr=1), "fused": True, **options}
    return ssdtable.Embedding(ROWS, DIM, name="t", path=path, **options)


def contents(path):
    return {file: file.read_bytes() for file in path.glob("[cs]*/**/*") if file.is_file()}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_changed_file_is_named_and_the_store_stays_as_it_was(how, store, folder, path, tmp_path):
    store.close()
    before, (damage, words) = contents(path), DAMAGE[how]
    damage(folder / VICTIM)
    (problem,) = verify(path, None).commit
    assert VICTIM in problem
    with pytest.raises(InitFileError, match=f"{VICTIM}.*({words})"):
        module_on(path)
    with pytest.raises(InitFileError, match=f"{VICTIM}.*({words})"):
        Store.open(path, init_files=folder)
    with Store.open(path) as store:
        for call in (
            lambda: store.read("t", [0]),
            lambda: store.publish(tmp_path / "served"),
            lambda: ssdtable.formats.export(store, "t", tmp_path / "out.npy"),
            store.bulk_init,
        ):
            with pytest.raises(InitFileError, match=f"{VICTIM}.*({words})"):
                call()
    assert contents(path) == before
    assert not {"served", "out.npy"} & {each.name for each in tmp_path.iterdir()}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_file_that_changes_while_the_store_is_open(how, rows, init, folder, path, tmp_path):
    damage, words = DAMAGE[how]
    shutil.copy(folder / VICTIM, tmp_path)
    os.utime(folder / VICTIM, (0, 0))  # the clock may not tick between two writes
    with module_on(path, init=init) as module:
        module(torch.tensor([0, 100])).sum().backward()
        damage(folder / VICTIM)
        module.prefetch(torch.tensor([1, 200]))
        for _ in range(2):
            with pytest.raises(InitFileError, match=f"{VICTIM}.*({words}).*store was open"):
                module(torch.tensor([1, 200])).sum().backward()
    (tmp_path / VICTIM).replace(folder / VICTIM)
    rows[[0, 100]] -= 1
    with module_on(path) as module:
        assert same_bits(module.read(EVERY), rows)


def test_a_change_is_noticed_anywhere_in_a_small_tensor_and_at_a_large_ones_ends(tmp_path):
    for count, changed in ((1000, 517), (300_000, 0), (300_000, -1)):
        np.save(file := tmp_path / "a.npy", rows := np.zeros((count, 2), "f4"))
        before, rows[changed] = FromFiles(file), 1
        np.save(file, rows)
        assert FromFiles(file) != before


def test_a_module_refuses_other_files_and_other_tensors(store, folder, path, tmp_path):
    store.add_table(Table("random", ROWS, DIM))
    store.close()
    before, copy = contents(path), shutil.copytree(folder, tmp_path / "copy")
    another(copy / VICTIM).replace(copy / VICTIM)
    with pytest.raises(InitFileError, match=f"copy/{VICTIM} has other contents"):
        module_on(path, init=FromFiles(copy, PATTERN))
    backwards = [PATTERN.replace("*", str(n)) for n in reversed(range(12))]
    with pytest.raises(InitFileError, match=r'not from .* from "table.shard_11.weight"'):
        module_on(path, init=FromFiles(folder, backwards))
    init = FromFiles(folder, PATTERN)
    with pytest.raises(InvalidValueError, match=r"starts from Uniform.*not from <FromFiles"):
        ssdtable.Embedding(ROWS, DIM, name="random", path=path, optimizer=None, init=init)
    assert contents(path) == before


@pytest.mark.parametrize("by_module", [True, False])
def test_a_writer_records_a_move_and_snapshots_follow(by_module, rows, store, folder, path):
    store.snapshot("early")
    store.publish(served := path.with_name("served"))
    was = revisions(store)
    store.close()
    moved = folder.rename(folder.with_name("moved"))
    if by_module:
        module_on(path, init=FromFiles(moved, PATTERN)).close()
    else:
        (moved / VICTIM).rename(moved / "renamed")
        Store.open(path, init_files=moved).close()
    assert verify(path, None).whole
    with Store.open(path, True, snapshot="early") as reader:
        assert same_bits(reader.read("t", EVERY), rows)
    with Store.open(path) as store:
        assert revisions(store) == was
        store.restore("early")
        store.publish(served)
    for each in (path, served):
        with Store.open(each, True) as reader:
            assert same_bits(reader.read("t", EVERY), rows)


def test_a_reader_is_told_of_a_move_and_so_are_its_copies(rows, store, folder, path):
    moved = folder.rename(folder.with_name("moved"))
    with (
        Store.open(path, True, init_files=list(moved.iterdir())) as reader,
        module_on(path, init=FromFiles(moved, PATTERN), optimizer=None, read_only=True) as module,
    ):
        store.commit({"later": True})
        for each in (reader, module.store):
            assert each.refresh()
            with pickle.loads(pickle.dumps(each)) as copy:
                assert same_bits(copy.read("t", EVERY), rows)
        with pickle.loads(pickle.dumps(module)) as copy:
            assert same_bits(copy(torch.arange(ROWS)), rows)
    assert verify(path, None, init_files=moved).whole
    assert not verify(path, None).whole
    with pytest.raises(InitFileError, match=f"there is no {folder} to look in"):
        Store.open(path, True, init_files=[moved, folder])


def test_files_that_sampling_cannot_tell_apart_are_never_confused(path, tmp_path):
    files, rows = [tmp_path / "0.npy", tmp_path / "1.npy"], np.zeros((300_000, 2), "f4")
    for number, file in enumerate(files):
        rows[600] = number
        np.save(file, rows)
    first, second = map(FromFiles, files)
    assert first == second
    tables = [Table("a", *rows.shape, init=first), Table("b", *rows.shape, init=second)]
    with Store.create(path, tables) as store:
        store.snapshot("early")
        store.publish(served := tmp_path / "served")
        with ssdtable.Embedding(*rows.shape, name="a", path=served, optimizer=None) as server:
            assert server(torch.tensor(600))[0] == 0
            ssdtable.formats.load(store, "a", files[1], in_place=True, overwrite=True)
            store.publish(served)
            server.refresh()
            assert server(torch.tensor(600))[0] == 1
        store.restore("early")
        assert [store.read(name, 600)[0] for name in "ab"] == [0, 1]


def test_another_stores_state_dict_takes_the_files_where_the_module_has_them(
    rows, init, folder, path
):
    with module_on(path, init=init) as module:
        module(torch.tensor([1])).sum().backward()
        state, rows[1] = module.state_dict(), rows[1] - 1
    moved = FromFiles(folder.rename(folder.with_name("moved")), PATTERN)
    with module_on(None) as module, pytest.raises(InitFileError, match="is missing"):
        module.load_state_dict(state)
    for name in ("t", "renamed"):
        with ssdtable.Embedding(ROWS, DIM, name=name, init=moved, optimizer=None) as module:
            module.load_state_dict(state)
            assert same_bits(module.read(EVERY), rows)


def test_files_are_closed_once_no_table_needs_them(store, init, folder):
    def held():
        return sum(each.resolve().parent == folder for each in Path("/proc/self/fd").iterdir())

    store.read("t", EVERY)
    assert held() == 3
    store.drop_table("t")
    store.commit()
    assert held() == 0
    store.add_table(Table("t", ROWS, DIM, init=init))
    store.read("t", EVERY)
    store.close()
    assert held() == 0
