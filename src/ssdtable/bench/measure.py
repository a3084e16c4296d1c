"""Timed pieces of work."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ssdtable.bench.workload import Batch
from ssdtable.nn import EmbeddingTables
from ssdtable.store.store import Store

_BUSY = ("compaction-pending", "num-running-compactions", "num-running-flushes")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def settle(store: Store) -> None:
    """Waits for write-back and compaction, so that a run is charged for all that it caused."""
    database = store._database
    with database.using():
        database.queue.drain()
        while any(int(database.engine.property(f"rocksdb.{name}") or 0) for name in _BUSY):
            time.sleep(0.005)


def train(module: EmbeddingTables, batches: Sequence[Batch], gradient: Tensor, depth: int) -> None:
    """Forward, backward and update for each batch, with lookahead if `depth` is not zero."""
    assert module.optimizer
    for batch in module.lookahead(batches, depth=depth) if depth else batches:
        module(*batch).backward(gradient)
        module.optimizer.step()
        module.optimizer.zero_grad()
    settle(module.store)


def random_reads_per_second(store: Store, count: int, seed: int = 0) -> float:
    """`Store.read` of about `count` rows, evenly from the bounded tables."""
    rng = np.random.default_rng(seed)
    bounded = {name: table.rows for name, table in store.tables.items() if table.rows}
    each = max(1, count // len(bounded))
    ids = {name: rng.integers(rows, size=each) for name, rows in bounded.items()}
    return each * len(ids) / sum(seconds(lambda n=n: store.read(n, ids[n])) for n in ids)  # type: ignore[misc]
