"""Other processes beside a live writer."""

import pickle
import subprocess

import numpy as np
import pytest
import torch

import ssdtable
from ssdtable import Store, Table
from ssdtable.errors import StateError
from tests.support.processes import ROOT, command, run

TABLES = [Table("weight", 100, 2), Table("still", 100, 2)]


@pytest.fixture
def writer(path, engine):
    with Store.create(path, TABLES, engine=engine) as store:
        put(store, 0)
        yield store


def put(store, value):
    store.write("weight", range(100), np.full((100, 2), value))
    store.commit({"value": value})


def test_a_reader_keeps_its_commit_until_it_refreshes(writer, path, engine):
    with Store.open(path, read_only=True, engine=engine) as reader:
        changing, still = (
            ssdtable.Embedding(100, 2, name=table.name, store=reader, optimizer=None)
            for table in TABLES
        )
        ids = torch.arange(3)
        assert (changing(ids)[0, 0], still(ids).shape, reader.refresh()) == (0, (3, 2), False)
        for value in (1, 2):
            put(writer, value)
            writer.compact()
        assert reader.read("weight", 99)[0] == 0
        with pickle.loads(pickle.dumps(reader)) as twin:
            assert twin.meta == {"value": 0}
        assert reader.refresh()
        assert (changing(ids)[0, 0], reader.meta) == (2, {"value": 2})
        assert still.stats().cached_rows == 3, "an unchanged table stays cached"
        put(writer, 3)
        assert len(list((path / "commits").iterdir())) == 2


def test_a_reader_in_another_process_never_sees_a_mix(writer, path, engine):
    code = """
        import sys
        from ssdtable import Store
        seen = set()
        reader = Store.open(sys.argv[1], True, engine=sys.argv[2])
        while len(seen) < 20:
            reader.refresh()
            with Store.open(sys.argv[1], True, engine=sys.argv[2]) as fresh:
                for store in (reader, fresh):
                    assert (store.read("weight", range(100)) == store.meta["value"]).all()
            seen.add(reader.meta["value"])
    """
    with subprocess.Popen(command(code, path, engine), cwd=ROOT) as reader:
        value = 0
        while reader.poll() is None:
            put(writer, value := value + 1)
    assert reader.returncode == 0


def test_a_writable_store_does_not_pickle(writer):
    with pytest.raises(StateError, match="read_only=True"):
        pickle.dumps(writer)


LOADERS = """
import os, sys, torch, ssdtable

class Rows(torch.utils.data.Dataset):
    def __init__(self, store):
        self.store = store
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return self.store.read("weight", index) if self.store else index

def reopen(worker):
    rows = torch.utils.data.get_worker_info().dataset
    rows.store = ssdtable.Store.open(rows.store.path, True, engine=rows.store.engine)

def load(store, how, **options):
    options.update(num_workers=1, multiprocessing_context=how)
    return torch.utils.data.DataLoader(Rows(store), 2, **options)

if __name__ == "__main__":
    path, engine = sys.argv[1:]
    optimizer = ssdtable.optim.SGD(lr=1)
    module = ssdtable.Embedding(
        8, 1, path=path, engine=engine, optimizer=optimizer, fused=True, init=ssdtable.Constant(0)
    )
    for epoch in range(2):
        for ids in module.lookahead(load(None, "fork")):
            module(ids).sum().neg().backward()
        module.commit()
    reader = ssdtable.Store.open(path, True, engine=engine)
    for loader in (load(reader, "spawn"), load(reader, "fork", worker_init_fn=reopen)):
        assert torch.cat(list(loader)).flatten().tolist() == [2] * 8
    module(torch.tensor([0])).sum().neg().backward()
    if (child := os.fork()) == 0:
        module.close()
        sys.exit(0)  # with every destructor and exit handler
    print(os.waitpid(child, 0)[1])
    try:
        list(load(module.store, "fork"))
    except ssdtable.Error as error:
        print("forked process" in str(error), flush=True)
    module.close()
    reader.refresh()
    print(reader.read("weight", 0)[0])
"""


def test_fork_and_spawn_workers(tmp_path, path, engine):
    (tmp_path / "loaders.py").write_text(LOADERS)
    done = run([command("")[0], tmp_path / "loaders.py", path, engine])
    assert done.stdout.split() == ["0", "True", "3.0"]
    assert "uncommitted" not in done.stderr


def test_a_forked_child_that_opens_a_writer_gets_an_error_and_no_hang(tmp_path, engine):
    code = """
        import os, sys, ssdtable
        ssdtable.Store.create(sys.argv[1] + "/parent", engine=sys.argv[2]).close()
        if os.fork() == 0:
            try:
                ssdtable.Store.create(sys.argv[1] + "/child", engine=sys.argv[2])
            except ssdtable.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert '"spawn"' in run(command(code, tmp_path, engine)).stdout
    assert [entry.name for entry in tmp_path.iterdir()] == ["parent"]
