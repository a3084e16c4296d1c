"""How many steps have trained each id of a table with `admit_after`, in a fixed number of bytes.

It is a count-min sketch with conservative update, so it may count too many, never too few. Counts
depend on the steps' ids alone, and on no order within a step. Its pages are values in the store's
RocksDB, so commits and snapshots hold it.
"""

from collections.abc import Container, Iterator

import numpy as np
from numpy.typing import NDArray

from ssdtable._memory import check_fits
from ssdtable._sizes import MIB
from ssdtable.store.arrays import Bytes, Ids, pieces
from ssdtable.store.engines.protocol import MISSING
from ssdtable.store.rows.codec import keys_of
from ssdtable.store.rows.write_queue import WriteQueue
from ssdtable.store.table import SKETCH_PAGE_BYTES, Table

ADMITTED = 255  # so that an id stays admitted if `admit_after` is raised

_PROBES = np.arange(1, 4, dtype=np.uint64)[:, None] * np.uint64(0x9E3779B97F4A7C15)


def checked_sketch_bytes(table: Table) -> int:
    return check_fits(f'sketch_bytes of table "{table.name}"', int(table.sketch_bytes))


class Sketch:
    def __init__(self, table: Table) -> None:
        size_bytes = checked_sketch_bytes(table)
        self._pages = np.zeros((size_bytes // SKETCH_PAGE_BYTES, SKETCH_PAGE_BYTES), np.uint8)
        self._counts = self._pages.reshape(-1)
        self._dirty = np.zeros(len(self._pages), bool)

    def load(self, queue: WriteQueue, number: int) -> None:
        """Adds a stored sketch of the same size, which has counted other ids or the same steps."""
        for piece in pieces(len(self._pages), SKETCH_PAGE_BYTES, MIB):
            keys = keys_of(number, np.arange(piece.start, piece.stop))
            pages, lengths = queue.get(keys, SKETCH_PAGE_BYTES)
            own, found = self._pages[piece], lengths != MISSING
            own[found] = np.maximum(own[found], pages[found])

    def entries(self, number: int) -> Iterator[tuple[Bytes, Bytes]]:
        """Yields the keys and values of the pages that have any count, in order."""
        used = np.flatnonzero(self._pages.any(axis=1))
        for piece in pieces(len(used), SKETCH_PAGE_BYTES, MIB):
            yield keys_of(number, used[piece]), self._pages[used[piece]]

    def save(self, queue: WriteQueue, number: int) -> None:
        dirty = np.flatnonzero(self._dirty)
        for piece in pieces(len(dirty), SKETCH_PAGE_BYTES, queue.most_bytes // 2):
            queue.put(keys_of(number, dirty[piece]), self._pages[dirty[piece]])
        self._dirty[:] = False

    def _places(self, ids: Ids) -> NDArray[np.intp]:
        x = ids.view(np.uint64) + _PROBES
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray((x ^ x >> np.uint64(31)) % np.uint64(len(self._counts)), np.intp)

    def counts(self, ids: Ids) -> NDArray[np.int16]:
        found: NDArray[np.int16] = self._counts[self._places(ids)].min(axis=0).astype(np.int16)
        return found

    def raise_to(self, ids: Ids, counts: NDArray[np.int16] | int) -> None:
        places = self._places(ids)
        wanted = np.broadcast_to(counts, places.shape).astype(np.uint8)
        lower = self._counts[places] < wanted
        np.maximum.at(self._counts, places[lower], wanted[lower])
        self._dirty[places[lower] // SKETCH_PAGE_BYTES] = True

    def replace_with(self, other: "Sketch") -> None:
        self._dirty |= (self._pages != other._pages).any(axis=1)  # noqa: SLF001
        self._pages, self._counts = other._pages, other._counts  # noqa: SLF001


class Sketches:
    """A store's sketches. Each stays in memory from its first use, and is written at commits."""

    def __init__(self) -> None:
        self._by_number: dict[int, Sketch] = {}

    def get(self, queue: WriteQueue, table: Table, number: int) -> Sketch:
        if number not in self._by_number:
            sketch = Sketch(table)
            sketch.load(queue, number)
            self._by_number[number] = sketch
        return self._by_number[number]

    def keep(self, numbers: Container[int | None]) -> None:
        """Lets go of all the others."""
        self._by_number = {n: each for n, each in self._by_number.items() if n in numbers}

    def save(self, queue: WriteQueue) -> None:
        for number, sketch in self._by_number.items():
            sketch.save(queue, number)
