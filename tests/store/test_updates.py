"""Updates that cost their changes: the journal, republishing, merging, and exporting changes."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import ssdtable
from ssdtable import Constant, FromFiles, Store, Table, formats
from ssdtable.optim import Adagrad
from ssdtable.store import transfers, upkeep
from ssdtable.store.bulk import differences, publishing
from ssdtable.store.engines import compaction
from ssdtable.store.journal import searching, writing
from ssdtable.store.journal.file import Recorder, read_ids, read_index
from ssdtable.store.rows.codec import keys_of
from tests.support.stores import same_bits, stored

IDS = range(60)


def contents(store, name):
    return dict(zip(*(part.tolist() for part in stored(store, name)), strict=True))


def exported(store, name, since, out):
    count = formats.export(store, name, out, since=since)
    found = pq.read_table(out).to_pydict()
    assert found["deleted"] == [vector is None for vector in found["vector"]]
    assert len(set(found["id"])) == len(found["id"]) == count
    return dict(zip(found["id"], found["vector"], strict=True))


def changes_between(old, new):
    return {each: new.get(each) for each in old | new if old.get(each) != new.get(each)}


class History:
    """Changes table "a" of a store in every way there is. Table "b" shares its cache."""

    def __init__(self, path, engine, seed):
        self.path, self.engine, self.random = path, engine, random.Random(seed)
        self.rng, self.saved, self.states = np.random.default_rng(seed), {}, []
        self.open()
        self.snapshot()

    def open(self):
        tables = [Table("a", None, 2), Table("b", None, 2)]
        self.store = Store.open_or_create(self.path, tables, engine=self.engine)
        self.module = ssdtable.EmbeddingTables(
            list(self.store.tables.values()),
            store=self.store,
            cache="8KiB",
            optimizer=Adagrad(0.1),
            fused=True,
        )

    def close(self, commit=True):
        self.module.close()
        self.store.close(commit=commit)

    def some(self):
        return self.rng.choice(IDS, 5, replace=False), self.rng.normal(size=(5, 2))

    def step(self):
        ids = torch.from_numpy(self.rng.choice(IDS, 8))
        self.module(ids, torch.arange(9)).square().sum().backward()

    def write(self):
        self.store.write("a", *self.some())

    def write_block(self):
        start, rows = self.random.randrange(50), self.some()[1].astype("f4")
        columns = transfers.Columns("a")
        transfers.write_block(self.store, columns, range(start, start + 5), slice(None), rows)

    def delete(self):
        self.store.delete("a", self.some()[0])

    def expire(self):
        self.store.expire(3, max_rows=20)

    def reset_non_finite(self):
        self.module(torch.tensor([3, 4]), torch.arange(3)).mul(1e30).square().sum().backward()
        self.store.reset_non_finite()

    def load(self):
        self.store.bulk_load("a", self.some())

    def load_around_a_commit(self):
        self.store.bulk_load("a", self.some(), progress=lambda *_: self.store.commit({}))

    def overwrite(self):
        self.store.bulk_load("a", self.some(), overwrite=True)

    def make_anew(self):
        self.module.close()
        self.store.drop_table("a")
        self.store.add_table(Table("a", None, 2))
        self.store.close()
        self.open()

    def start_over(self):
        table = replace(self.store.tables["a"], init=Constant(self.random.random()), zero_id=None)
        upkeep.start_over(self.store, table, 0)

    def reset_state(self):
        upkeep.reset_state(self.store, ["a"])

    def compact(self):
        self.store.compact()

    def commit(self):
        self.store.commit()

    def snapshot(self):
        self.states.append(self.module.state_dict())
        self.store.snapshot(name := str(len(self.saved)))
        self.saved[name] = contents(self.store, "a")

    def restore(self):
        self.store.restore(self.random.choice(list(self.saved)))

    def load_state_dict(self):
        self.module.load_state_dict(self.random.choice(self.states))

    def copy_state_dict(self):
        """The store then has a table that the snapshot lacks, so the others are copied."""
        self.store.add_table(Table("other", 1, 1))
        self.load_state_dict()
        self.store.drop_table("other")

    def reopen(self):
        self.close()
        self.open()

    def roll_back(self):
        self.write()
        self.close(commit=False)
        self.open()

    def write_without_a_journal(self):
        """As version 0.1.0 does."""
        self.commit()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writing.Journal, "_keep", lambda *_: None)
            self.write()
            self.reopen()


# The journal must be able to follow these, and need not follow the others.
FOLLOWED = (
    "step write write_block delete expire reset_non_finite load load_around_a_commit reset_state "
    "compact commit snapshot reopen roll_back"
)
OTHERS = (
    "overwrite make_anew start_over restore load_state_dict copy_state_dict write_without_a_journal"
)


@pytest.mark.filterwarnings("ignore::ssdtable.errors.SsdtableWarning")
def test_the_journal_gives_what_a_full_comparison_gives(tmp_path, engine, stress, monkeypatch):
    monkeypatch.setattr("ssdtable.store.engines.tuning.Tuning.journal_bytes", 7 * 12)
    monkeypatch.setattr(searching, "_SORT_BYTES", 2000)
    monkeypatch.setattr(differences, "_CHUNK_BYTES", 2000)
    search, answers = searching.Search.changed_ids, []

    def watched(*arguments):
        answers.append(search(*arguments))
        return answers[-1]

    monkeypatch.setattr(searching.Search, "changed_ids", watched)
    if engine != "native" and not stress:
        pytest.skip("the journal is above the engines; --stress runs it on both")
    for seed in range(20 if stress else 1):
        folder = tmp_path / str(seed)
        history, served = History(folder / "store", engine, seed), folder / "served"
        history.store.publish(served)
        before = {"a": {}, "b": {}}
        moves = f"{FOLLOWED} {OTHERS}".split() * (3 if stress else 1)
        history.random.shuffle(moves)
        for move in moves:
            others = history.random.sample(FOLLOWED.split()[:4], 2)
            for each in (others[0], move, others[1]):
                getattr(history, each)()
            answers.clear()
            store, done = history.store, history.store.publish(served)
            assert move in OTHERS.split() or None not in answers, move
            now = {name: contents(store, name) for name in before}
            with Store.open(served, engine=engine) as server:
                for name in now:
                    assert contents(server, name) == now[name], move
                    assert same_bits(server.read(name, IDS), store.read(name, IDS)), move
            if move in FOLLOWED.split():
                found = [row for n in now for row in changes_between(before[n], now[n]).values()]
                deleted = found.count(None)
                assert (done.written, done.deleted) == (len(found) - deleted, deleted), move
            name, then = history.random.choice(list(history.saved.items()))
            out = folder / "changes.parquet"
            assert exported(store, "a", name, out) == changes_between(then, now["a"]), move
            before = now
        history.close()


def test_a_republish_compares_only_the_changes_across_reopening_and_restoring(path, tmp_path):
    served = tmp_path / "served"
    with Store.create(path, [Table("t", None, 2)]) as store:
        store.bulk_load("t", ([f"w{n}" for n in range(3000)], np.ones((3000, 2))))
        store.snapshot("first")
        assert store.publish(served, "int8").compared == 3000
    for ids in ([1, 2], [2, 3]):
        with Store.open(path) as store:
            store.write("t", ids, np.zeros((2, 2)))
    with Store.open(path, True) as store:
        assert store.publish(served).compared == 3
    with Store.open(path) as store:
        store.restore("first")
        store.delete("t", [9])
        done = store.publish(served)
        assert (done.compared, done.written, done.deleted) == (3, 3, 1)


def test_a_journal_that_is_damaged_or_gone_costs_only_time(path, tmp_path):
    with Store.create(path, [Table("t", 50, 2)]) as store:
        store.bulk_init()
        store.publish(tmp_path / "served")
        for value, spoil in enumerate(
            (
                lambda file: file.write_bytes(b"\xff" + file.read_bytes()[1:]),
                lambda _: shutil.rmtree(path / "journal"),
            )
        ):
            store.write("t", [7], [[value, value]])
            store.commit()
            spoil(max((path / "journal").iterdir()))
            done = store.publish(tmp_path / "served")
            assert (done.compared, done.written) == (50, 1)
        store.write("t", [8], [[1, 1]])
        assert store.publish(tmp_path / "served").compared == 1


def test_a_file_gives_its_ids_or_an_error_whichever_byte_is_damaged(tmp_path):
    file, ids = tmp_path / "file", [2**63 - 1, -(2**63), 5, 5, 300, -1, 6]
    recorder = Recorder(file, 4 * 12, 2**20)
    for number in (1, 70_000):
        recorder.add(keys_of(number, np.array(ids)))
    recorder.finish("id", {"t": ("before", 70_000)})

    def read():
        since, offset = read_index(file, "id")["t"]
        return since, set(np.concatenate(list(read_ids(file, offset))).tolist())

    whole, refused = file.read_bytes(), 0
    assert read() == ("before", set(ids))
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x21]) + whole[at + 1 :]):
            file.write_bytes(data)
            try:
                assert read() == ("before", set(ids))
            except OSError:
                refused += 1
    assert refused > 1.5 * len(whole)


def test_the_journal_keeps_to_its_room(path, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_LEAST_ROOM_BYTES", 3 * 4096)
    served, ids = tmp_path / "served", np.random.default_rng(0).integers(2**62, size=2000)
    for turn in range(2):
        with Store.open_or_create(path, [Table("t", None, 1)]) as store:
            for each in range(3):
                store.write("t", [3 * turn + each], [[1]])
                store.commit()
    with Store.open(path) as store:
        assert len(kept := sorted((path / "journal").iterdir())) == 3
        assert kept[-1].name == next((path / "commits").iterdir()).name
        store.publish(served)
        store.write("t", ids, np.ones((2000, 1)))
        assert store.publish(served).compared == 2006
        assert sorted((path / "journal").iterdir()) == kept


def test_small_updates_are_merged_without_rewriting_the_store(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(publishing, "MOST_UPDATES", 5)
    monkeypatch.setattr(compaction, "_SMALL_FILE_BYTES", 2**20)
    monkeypatch.setattr(compaction, "_MOST_SMALL_NEIGHBOURS", 2)
    served, rng = tmp_path / "served", np.random.default_rng(0)

    def files():
        return {file.stat().st_ino: file.stat().st_size for file in served.rglob("*.sst")}

    with Store.create(None, [Table("t", 8000, 64)], engine=engine) as store:
        store.bulk_init()
        store.publish(served)
        first, counts = files(), []
        for _ in range(10):
            store.write("t", rng.choice(8000, 20), rng.random((20, 64)))
            store.delete("t", rng.choice(8000, 2))
            store.publish(served)
            assert first.items() <= files().items()
            counts.append(len(files()))
        assert counts[4] < counts[3] / 2
        assert counts[9] < counts[8] / 2
        with Store.open(served, engine=engine) as server:
            assert all(map(same_bits, stored(server, "t"), stored(store, "t")))


def test_changes_are_exported_with_tokens_and_before_a_commit(path, tmp_path):
    out = tmp_path / "changes.parquet"
    with Store.create(path, [Table("t", None, 1, "float16")]) as store:
        store.bulk_load("t", (["a", "b", "c"], [[1], [2], [3]]))
        store.snapshot("s")
        assert exported(store, "t", "s", out) == {}
        store.write("t", [0, 2], [[1], [4]])
        store.delete("t", [1])
        store.bulk_load("t", (["d"], [[5]]))
        assert exported(store, "t", "s", out) == {"b": None, "c": [4], "d": [5]}
        store.add_table(Table("new", None, 1))
        store.bulk_load("new", ([b"\xff"], [[6]]))
        assert exported(store, "new", "s", out) == {b"\xff": [6]}
        store.bulk_load("t", (["b", "a", "c"], [[1], [2], [3]]), overwrite=True)
        for since, file, error, message in (
            ("s", out, ValueError, 'other tokens in snapshot "s"'),
            ("t", out, KeyError, 'no snapshot "t"'),
            ("s", tmp_path / "a.txt", ValueError, "writes Parquet"),
        ):
            with pytest.raises(error, match=message):
                formats.export(store, "t", file, since=since)
        store.drop_table("t")
        store.add_table(Table("t", None, 2))
        with pytest.raises(ValueError, match="had dim 1 and dtype float16"):
            formats.export(store, "t", out, since="s")
    assert sorted(tmp_path.iterdir()) == [out, path]
    assert pq.read_table(out).num_rows == 1


@pytest.mark.parametrize("copied_in", [False, True])
def test_a_row_that_returns_to_its_file_is_exported_as_changed(copied_in, path, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(6, dtype="f4")[:, None])
    with Store.create(path, [Table("t", 6, 1, init=FromFiles(tmp_path / "rows.npy"))]) as store:
        store.grow("t", None)
        store.write("t", [-1, 2, 9], [[7], [7], [7]])
        store.snapshot("s")
        store.delete("t", [-1, 2, 3, 9])
        store.write("t", [4, 5], [[4], [8]])
        if copied_in:
            store.bulk_init("t")
        store.commit()
        found = exported(store, "t", "s", tmp_path / "changes.parquet")
    assert found == {-1: None, 2: [2], 5: [8], 9: None}
