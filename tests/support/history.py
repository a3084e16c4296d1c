"""A writer that does random work, and says what each of its commits must hold."""

import hashlib

import numpy as np
import torch

import ssdtable
from ssdtable import Store, Table
from ssdtable.optim import Adagrad

ROWS, DIM = 3000, 64
TABLE = Table("weight", ROWS, DIM)
LR, EPS = np.float32(0.1), np.float32(1e-3)


def contents(store):
    """Every row and its optimizer state, `[2, rows, dim]`."""
    rows = store.read("weight", range(ROWS))
    state = store.read_state("weight", range(ROWS)).get("sum", np.zeros_like(rows))
    return np.stack([rows, state])


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


class Writer:
    """It keeps its own copy of the table in NumPy, so the store is not its own witness."""

    MOVES = ("train",) * 4 + ("commit", "commit", "snapshot", "restore", "load", "compact")

    def __init__(self, path, engine, seed, tell):
        self.rng, self.tell = np.random.default_rng(seed), tell
        tell("move", "recovery")
        self.store = Store.open(path, engine=engine, io_memory="8MiB", keep_snapshots=3)
        optimizer = Adagrad(float(LR), eps=float(EPS))
        self.module = ssdtable.Embedding(
            ROWS, DIM, store=self.store, cache="256KiB", optimizer=optimizer, fused=True
        )
        self.copy = contents(self.store)

    def move(self, name):
        self.tell("move", name)
        getattr(self, name)()

    def _some_rows(self, count):
        ids = self.rng.choice(ROWS, count, replace=False)
        return ids, self.rng.standard_normal((count, DIM), np.float32)

    def train(self):
        for _ in range(3):
            ids, g = self._some_rows(300)
            self.module(torch.from_numpy(ids)).backward(torch.from_numpy(g))
            self.copy[1, ids] += g * g
            self.copy[0, ids] -= LR * (g / (np.sqrt(self.copy[1, ids]) + EPS))

    def load(self):
        ids, rows = self._some_rows(1000)
        self.store.bulk_load("weight", (ids, rows), chunk_bytes="256KiB")
        self.copy[0, ids], self.copy[1, ids] = rows, 0

    def compact(self):
        self.store.compact()

    def _committing(self, expected, call):
        self.tell("begun", expected)
        call()
        self.tell("acknowledged", expected)

    def commit(self):
        meta = {"digest": digest(self.copy)}
        self._committing(meta["digest"], lambda: self.store.commit(meta))

    def snapshot(self):
        meta = {"digest": digest(self.copy)}
        name = f"{meta['digest']}-{self.rng.integers(2**60)}"
        self._committing(meta["digest"], lambda: self.store.snapshot(name, meta))
        self.tell("snapshot", name)

    def restore(self):
        if self.store.snapshots:
            name = str(self.rng.choice(self.store.snapshots))
            self._committing(name.split("-")[0], lambda: self.store.restore(name))
            self.copy = contents(self.store)


def create(path, engine):
    """Returns the digest of the new store."""
    with Store.create(path, [TABLE], engine=engine) as store:
        store.commit({"digest": digest(contents(store))})
        return store.meta["digest"]


def work_until_killed(path, engine, seed, connection):
    torch.set_num_threads(1)
    writer = Writer(path, engine, seed, lambda *news: connection.send(news))
    while True:
        writer.move(str(writer.rng.choice(Writer.MOVES)))


def check(path, engine, allowed, snapshot=None, read_only=True):
    """The store, and its newest snapshot, hold what they should. Returns the store's digest."""
    with Store.open(path, read_only, engine=engine) as store:
        found, names = digest(contents(store)), store.snapshots
        assert found == store.meta["digest"]
    assert found in allowed
    assert snapshot is None or snapshot in names
    for name in names[-1:]:
        with Store.open(path, True, snapshot=name, engine=engine) as store:
            assert name.startswith(digest(contents(store)))
    return found
