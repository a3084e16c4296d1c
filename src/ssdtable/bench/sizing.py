"""What a trace of ids would cost at each size of cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ssdtable import _core
from ssdtable._sizes import Size, parse_size
from ssdtable.bench.replay import replay
from ssdtable.bench.traces import Column
from ssdtable.cache import budget
from ssdtable.optim import Optimizer
from ssdtable.runtime.features import Features
from ssdtable.store import Table

_SIZES = 8
_SECONDS_A_DAY = 86400


@dataclass(frozen=True)
class Run:
    dim: int
    dtype: str
    optimizer: Optimizer
    batch_size: int
    depth: int
    steps_per_second: float
    write_ratio: float


class Sizing:
    """Each column is a table, and they share one cache, as in `EmbeddingTables`."""

    def __init__(self, columns: Sequence[Column], run: Run) -> None:
        self._run = run
        count, self.samples = len(columns), len(columns[0].offsets) - 1
        tables = [Table(str(index), None, run.dim, run.dtype) for index in range(count)]
        features = Features(tables, range(count), [False] * count)
        (self._need,), layout = (
            features.needs(run.optimizer),
            features.layout(range(count)).native(),
        )
        self._batches = []
        for start in range(0, self.samples, run.batch_size):
            stop = min(start + run.batch_size, self.samples)
            parts = [each.ids[each.offsets[start] : each.offsets[stop]] for each in columns]
            offsets = np.cumsum([0, *map(len, parts)])
            rows = layout.plan(np.concatenate(parts), offsets, True, False, 1).rows
            self._batches.append(rows)
        self.steps = len(self._batches)
        self.distinct = sum(len(np.unique(each.ids)) for each in columns)
        self._fewest = max(map(len, self._batches))

    def _bytes(self, slots: int) -> int:
        return self._need.bytes(self._need.slots(-(-slots // self._need.features)))

    def usual_sizes(self) -> list[int]:
        """From one batch's rows to all of them."""
        slots = np.geomspace(self._fewest, self.distinct, _SIZES).round()
        return sorted({self._bytes(int(each)) for each in slots})

    def at(self, cache: Size) -> dict[str, float]:
        size = parse_size("--cache, for one batch's rows,", cache, self._bytes(self._fewest))
        (slots,) = budget.divide("--cache", size, [self._need], in_ram=False)[1]
        directory = _core.Directory(min(slots, self.distinct))
        for rows in self._batches:
            rows.slots[:] = -1  # they are another directory's
        fetched, written = np.sum(
            list(replay(directory, self._batches, self._run.depth)), axis=0
        ).tolist()
        counters, run = directory.counters, self._run
        per_second = written / self.steps * run.steps_per_second * run.write_ratio
        return {
            "cache_bytes": size,
            "rows": slots,
            "hit_rate": 1 - counters.lookup_misses / counters.lookups,
            "distinct_hit_rate": 1 - counters.distinct_misses / counters.distinct,
            "reads_per_step": (fetched - self.distinct) / self.steps,
            "writes_per_step": written / self.steps,
            "ssd_bytes_per_day": per_second * _SECONDS_A_DAY * self._need.record_bytes,
        }
