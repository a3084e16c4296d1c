"""An external merge sort of rows by id, for input that does not arrive in order."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable._sizes import GIB
from ssdtable.store.arrays import Bytes, Ids, last_of_each
from ssdtable.store.files import storage_errors
from ssdtable.store.workers import Workers

_MOST_RUNS_MERGED = 128
_FEWEST_ROWS_PER_READ = 16
_LARGEST_USEFUL_BUDGET = 4 * GIB

# Told the values that a repeated id loses, and for each the value that beat it.
Lost = Callable[[Bytes, Bytes], None]


def bytes_per_row(width: int) -> int:
    """A row is in memory up to four times while it is sorted, with its id, key and position."""
    return 4 * width + 96


class _Run(NamedTuple):
    """Rows `start` to `stop` of a spill, with ascending, distinct ids."""

    start: int
    stop: int


class _Spill:
    """Ids and values in two files that only grow."""

    def __init__(self, prefix: Path, width: int) -> None:
        self.width = width
        self.size = 0
        self._paths = [Path(f"{prefix}.ids"), Path(f"{prefix}.values")]

    def append(self, ids: Ids, values: Bytes) -> None:
        with storage_errors():
            for path, data in zip(self._paths, (ids.data, values.data), strict=True):
                with path.open("ab") as file:
                    file.write(data)
        self.size += len(ids)

    def merge(self, runs: Sequence[_Run], most_rows: int) -> Iterator[tuple[Ids, Bytes]]:
        """Chunks of the runs' rows, run by run. Each chunk's ids are above those of the last."""
        share = most_rows // len(runs)
        with self._paths[0].open("rb", 0) as id_file, self._paths[1].open("rb", 0) as value_file:
            while runs:
                heads = [np.empty(min(share, run.stop - run.start), np.int64) for run in runs]
                for run, head in zip(runs, heads, strict=True):
                    _read(id_file.fileno(), head, run.start * 8)
                # Every row up to the lowest last id of an unfinished run is among the heads.
                limits = [
                    h[-1] for r, h in zip(runs, heads, strict=True) if r.start + share < r.stop
                ]
                if limits:
                    heads = [head[: head.searchsorted(min(limits), "right")] for head in heads]
                ids = np.concatenate(heads)
                values = np.empty((len(ids), self.width), np.uint8)
                at = 0
                for run, head in zip(runs, heads, strict=True):
                    _read(value_file.fileno(), values[at : at + len(head)], run.start * self.width)
                    at += len(head)
                rest = [_Run(r.start + len(h), r.stop) for r, h in zip(runs, heads, strict=True)]
                runs = [run for run in rest if run.start < run.stop]
                yield ids, values

    def remove(self) -> None:
        for path in self._paths:
            path.unlink()


def _read(descriptor: int, out: NDArray[Any], offset: int) -> None:
    if out.size:
        with storage_errors():
            if os.preadv(descriptor, [out.data], offset) != out.nbytes:
                raise OSError("a temporary file of the bulk load was cut short")


class Sorter:
    """Holds `budget` bytes in memory, and the rest in files whose names start with `prefix`.

    Of equal ids, the last added wins. `writer` writes each run while the next is collected.
    """

    def __init__(
        self, prefix: Path, width: int, budget: int, writer: Workers, lost: Lost | None = None
    ) -> None:
        self._writer = writer
        self._writing: Future[None] | None = None
        self._prefix = prefix
        self._lost = lost
        self._most_rows = max(2, min(budget, _LARGEST_USEFUL_BUDGET) // bytes_per_row(width))
        self._spill = _Spill(prefix, width)
        self._runs: list[_Run] = []
        self._ids = np.empty(self._most_rows, np.int64)
        self._values = np.empty((self._most_rows, width), np.uint8)
        self._filled = 0

    def add(self, ids: Ids, values: Bytes) -> None:
        while len(ids):
            if self._filled == self._most_rows:
                self._spill_run()
            count = min(len(ids), self._most_rows - self._filled)
            free = slice(self._filled, self._filled + count)
            self._ids[free], self._values[free] = ids[:count], values[:count]
            ids, values, self._filled = ids[count:], values[count:], free.stop

    def _in_order(self, ids: Ids, values: Bytes) -> tuple[Ids, Bytes]:
        order = last_of_each(ids)
        if self._lost and len(order) < len(ids):
            winners = order[ids[order].searchsorted(ids)]
            losers = winners != np.arange(len(ids))
            self._lost(values[losers], values[winners[losers]])
        return ids[order], values.take(order, axis=0)

    def _take_buffer(self) -> tuple[Ids, Bytes]:
        filled, self._filled = self._filled, 0
        return self._in_order(self._ids[:filled], self._values[:filled])

    def _spill_run(self) -> None:
        ids, values = self._take_buffer()
        self._finish_writing()
        self._runs.append(_Run(self._spill.size, self._spill.size + len(ids)))
        self._writing = self._writer.submit(partial(self._spill.append, ids, values))

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def _merge(self, spill: _Spill, runs: Sequence[_Run]) -> Iterator[tuple[Ids, Bytes]]:
        return starmap(self._in_order, spill.merge(runs, self._most_rows))

    def sorted(self) -> Iterator[tuple[Ids, Bytes]]:
        """Ascending chunks of all that was added."""
        if not self._runs:
            yield self._take_buffer()
            return
        self._spill_run()
        del self._ids, self._values
        self._finish_writing()
        spill, runs = self._spill, self._runs
        fan_in = min(max(2, self._most_rows // _FEWEST_ROWS_PER_READ), _MOST_RUNS_MERGED)
        while len(runs) > fan_in:
            merged, longer = _Spill(Path(f"{self._prefix}-{len(runs)}"), spill.width), []
            for first in range(0, len(runs), fan_in):
                start = merged.size
                for chunk in self._merge(spill, runs[first : first + fan_in]):
                    merged.append(*chunk)
                longer.append(_Run(start, merged.size))
            spill.remove()
            spill, runs = merged, longer
        yield from self._merge(spill, runs)
        spill.remove()
