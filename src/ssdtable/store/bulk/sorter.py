"""An external merge sort of rows by id, for input that does not arrive in order."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable.store.arrays import Bytes, Ids, last_of_each
from ssdtable.store.files import storage_errors

_MOST_RUNS_MERGED = 128
_FEWEST_ROWS_PER_READ = 16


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
        """Ascending chunks of the runs' rows. Of equal ids, the later run's wins."""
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
                order = last_of_each(ids)
                ids, values = ids[order], values[order]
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
    """Holds about three times `most_rows` rows in memory, and all of them in `folder`."""

    def __init__(self, folder: Path, width: int, most_rows: int) -> None:
        self._folder = folder
        self._most_rows = most_rows
        self._spill = _Spill(folder / "spill", width)
        self._runs: list[_Run] = []

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, ids: Ids, values: Bytes) -> None:
        order = last_of_each(ids)
        self._runs.append(_Run(self._spill.size, self._spill.size + len(order)))
        self._spill.append(ids[order], values[order])

    def sorted(self) -> Iterator[tuple[Ids, Bytes]]:
        """Ascending chunks of all that was added. Of equal ids, the last added wins."""
        spill, runs = self._spill, self._runs
        fan_in = min(max(2, self._most_rows // _FEWEST_ROWS_PER_READ), _MOST_RUNS_MERGED)
        while len(runs) > fan_in:
            merged, longer = _Spill(self._folder / f"spill-{len(runs)}", spill.width), []
            for first in range(0, len(runs), fan_in):
                start = merged.size
                for chunk in spill.merge(runs[first : first + fan_in], self._most_rows):
                    merged.append(*chunk)
                longer.append(_Run(start, merged.size))
            spill.remove()
            spill, runs = merged, longer
        if runs:
            yield from spill.merge(runs, self._most_rows)
