"""What a load would make of its files, with no store and nothing written."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable.formats import reading
from ssdtable.formats.reading import Input
from ssdtable.store import arrays
from ssdtable.store.table import Table

_ROWS = 5


class Preview(NamedTuple):
    table: Table  # as a new one would start, before its ids have been seen
    labels: list[Any]  # the ids or tokens of the first rows
    rows: NDArray[np.float32]  # as the table would hold them


def preview(name: str, given: Input, dtype: str | None) -> Preview:
    table = given.new_table(name, dtype)
    labels: list[Any] = []
    rows = np.empty((0, table.dim), np.float32)
    with closing(reading.chunks(given.sources)) as chunks:
        for source, first, ids, chunk in chunks:
            with reading.locating(source, first, chunk):
                stored = arrays.narrow(table, np.arange(len(ids)), chunk.rows)
            labels += list(ids[:_ROWS])
            rows = np.vstack([rows, arrays.widen(table, stored[:_ROWS])])
            if len(rows) >= _ROWS:
                break
    return Preview(table, labels[:_ROWS], rows[:_ROWS])
