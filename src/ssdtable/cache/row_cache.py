"""The cache for tables of one width: moves rows between an arena and the store.

Invariants (the directory's own are in csrc/cache/directory.h)
- Only the thread that holds the store's lock touches the arena or the directory. Background
  threads fill buffers of their own, which a later call copies in.
- A dirty row is in the write queue before its slot is reused, and so before any read of it starts.
- Every loading slot belongs to an entry of `_loads`.
"""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ssdtable import _core
from ssdtable._core import Purpose, RowSet
from ssdtable.cache.arena import Arena
from ssdtable.errors import SsdtableWarning, StorageError
from ssdtable.store import arrays
from ssdtable.store.access import fetch
from ssdtable.store.codec import Addresses, Codec, Records
from ssdtable.store.database import Database
from ssdtable.store.engines.protocol import KEY_BYTES
from ssdtable.store.manifest import Layout


@dataclass
class Traffic:
    rows_read: int = 0
    rows_computed: int = 0
    rows_written: int = 0
    read_wait_seconds: float = 0.0
    write_wait_seconds: float = 0.0


@dataclass
class _Load:
    transfer: _core.Transfer
    result: Callable[[], tuple[Records, int]]
    version: int  # of the manifest that it decodes by
    future: Future[tuple[Records, int]] | None = None  # if it runs in the background
    queued_bytes: int = 0


class RowCache:
    """Implements `store.database.Cache`. The caller holds the store's lock."""

    def __init__(
        self, database: Database, names: Sequence[str], fields: Layout, slots: int, owner: object
    ) -> None:
        self._database = database
        self._names = list(names)
        self._fields = fields
        self._owner = weakref.ref(owner)
        self._shape = database.manifest[names[0]].table
        self._state_floats = sum(field.count for field in fields)
        self._record_bytes = self._shape.row_bytes + 4 * self._state_floats
        self._arena = Arena(slots, self._shape, self._state_floats)
        self._capacity = slots
        self._loads: dict[int, _Load] = {}
        self._codec_of_version: tuple[int, Codec] | None = None
        self._has_overflowed = False
        self.directory = _core.Directory(slots)
        self.traffic = Traffic()

    @property
    def _codec(self) -> Codec:
        database = self._database
        if not self._codec_of_version or self._codec_of_version[0] != database.version:
            tables = [database.manifest[name] for name in self._names]
            self._codec_of_version = database.version, Codec(tables, self._fields)
        return self._codec_of_version[1]

    @property
    def used_bytes(self) -> int:
        return self.directory.size * self._record_bytes + _core.Directory.bytes(self._capacity)

    def resize(self, slots: int) -> None:
        """Starts again empty, if the size differs."""
        if slots != self._capacity:
            self.flush()
            self.settle()
            with self._database.changing():
                counters = self.directory.counters
                self._arena = Arena(slots, self._shape, self._state_floats)
                self.directory, self._capacity = _core.Directory(slots), slots
                self.directory.counters = counters

    def stage(self, rows: RowSet, purpose: Purpose) -> Arena:
        """An arena in which `rows.slots` hold the rows, until the next call."""
        if len(rows) > self._capacity:
            return self._overflow(rows, purpose)
        transfer = self.directory.find(rows, purpose, torch.get_num_threads())
        if transfer:
            self._start_load(rows, purpose, len(rows), transfer)
            # Its own read comes first, so that it overlaps those already under way.
            for load in (transfer.load, *transfer.joins):
                self._finish(load)
        return self._arena

    def updated(self, rows: RowSet, arena: Arena) -> None:
        """Notes that the rows have changed in the arena that `stage` has just returned."""
        if arena is self._arena:
            self.directory.mark_dirty(rows)
        else:
            addresses = _addresses(rows)
            self.directory.evict(*addresses)
            self._write(addresses, arena, rows.slots)

    def announce(self, rows: RowSet) -> None:
        """Keeps those of the rows that are cached, or come to be, until they are looked up."""
        if len(rows) <= self._capacity:
            self.directory.find(rows, Purpose.announce, torch.get_num_threads())

    def prefetch(self, rows: RowSet) -> None:
        """Starts reading announced rows, as far as there is room."""
        for number, load in list(self._loads.items()):
            if load.future and load.future.done():
                with suppress(StorageError):  # whoever needs these rows will meet it again
                    self._finish(number)
        if len(rows) > self._capacity:
            return
        if transfer := self.directory.find(rows, Purpose.prefetch, torch.get_num_threads()):
            room = self._database.tuning.read_queue_bytes - self._database.prefetch_bytes
            self._start_load(rows, Purpose.prefetch, room // self._record_bytes, transfer)

    def _start_load(self, rows: RowSet, purpose: Purpose, most: int, to: _core.Transfer) -> None:
        database = self._database
        with database.changing():
            self.directory.place(rows, purpose, most, to)
            self._write_back(to.evicted)
            if not to.missing:
                return
            load = self._loads[to.load] = _Load(to, self._reader(to), database.version)
            if purpose is Purpose.prefetch:
                load.future = database.prefetchers.submit(load.result)
                load.result = load.future.result
                load.queued_bytes = len(to.missing) * self._record_bytes
                database.prefetch_bytes += load.queued_bytes

    def _reader(self, transfer: _core.Transfer) -> Callable[[], tuple[Records, int]]:
        missing = Addresses(transfer.missing.tables, transfer.missing.ids)
        return partial(fetch, self._database, self._codec, missing)

    def _finish(self, number: int) -> None:
        """Waits for a load, if it is still open, and copies in the rows that are still wanted."""
        if not (load := self._loads.get(number)):
            return
        try:
            records = self._wait(load.result)
        except Exception:
            if load.version == self._database.version:
                self._abandon(number)
                raise
            # It may have met a row that was written since, in a layout that its codec lacks.
            load.version, load.result = self._database.version, self._reader(load.transfer)
            self._finish(number)
            return
        with self._database.changing():
            slots, wanted = load.transfer.missing.slots, self.directory.complete(load.transfer)
            if len(wanted) < len(slots):
                slots, records = slots[wanted], Records(records.rows[wanted], records.state[wanted])
            self._arena.scatter(slots, records)
            self._database.prefetch_bytes -= self._loads.pop(number).queued_bytes

    def _abandon(self, number: int) -> None:
        with self._database.changing():
            load = self._loads.pop(number)
            self.directory.abandon(load.transfer)
            self._database.prefetch_bytes -= load.queued_bytes

    def _wait(self, read: Callable[[], tuple[Records, int]]) -> Records:
        start = time.perf_counter()
        records, computed = read()
        self.traffic.read_wait_seconds += time.perf_counter() - start
        self.traffic.rows_read += len(records.rows) - computed
        self.traffic.rows_computed += computed
        return records

    def _write_back(self, rows: _core.SlotList) -> None:
        if rows:
            self._write(Addresses(rows.tables, rows.ids), self._arena, rows.slots)

    def _write(self, addresses: Addresses, arena: Arena, slots: arrays.Indices) -> None:
        codec, queue = self._codec, self._database.queue
        # Half the queue at a time, so that one half is filled while the other is written.
        for piece in arrays.pieces(
            len(slots), KEY_BYTES + codec.value_bytes, queue.most_bytes // 2
        ):
            part = addresses.take(piece)
            keys, values = codec.keys(part), codec.encode(part, arena.gather(slots[piece]))
            start = time.perf_counter()
            queue.put(keys, values)
            self.traffic.write_wait_seconds += time.perf_counter() - start
        self.traffic.rows_written += len(slots)

    def _overflow(self, rows: RowSet, purpose: Purpose) -> Arena:
        if not self._has_overflowed:
            self._has_overflowed = True
            warnings.warn(
                f"a batch has {len(rows)} distinct rows of dim {self._shape.dim} and the cache "
                f"holds {self._capacity}, so it bypasses the cache, which is slow; raise cache=",
                SsdtableWarning,
                stacklevel=1,
            )
        arena = Arena(len(rows), self._shape, self._state_floats)
        addresses = _addresses(rows)
        hits, slots, misses = self._peek(addresses)
        arena.scatter(hits, self._arena.gather(slots))
        read = partial(fetch, self._database, self._codec, addresses.take(misses))
        arena.scatter(misses, self._wait(read))
        rows.slots[:] = np.arange(len(rows))
        if purpose is Purpose.lookup:
            counters = self.directory.counters
            counters.lookups += int(rows.lookups.sum())
            counters.lookup_misses += int(rows.lookups[misses].sum())
            counters.distinct += len(rows)
            counters.distinct_misses += len(misses)
        return arena

    def _peek(self, addresses: Addresses) -> tuple[arrays.Ids, arrays.Ids, arrays.Ids]:
        """The positions of the rows that are cached, their slots, and the other positions."""
        slots = np.empty(len(addresses.ids), np.int64)
        self.directory.peek(*addresses, slots)
        hits = np.flatnonzero(slots >= 0)
        return hits, slots[hits], np.flatnonzero(slots < 0)

    def read(self, name: str, ids: arrays.Ids) -> arrays.Bytes:
        addresses = Addresses.in_table(self._names.index(name), ids)
        hits, slots, misses = self._peek(addresses)
        rows = np.empty((len(ids), self._shape.row_bytes), np.uint8)
        rows[hits] = self._arena.gather(slots).rows
        rows[misses] = fetch(self._database, self._codec, addresses.take(misses))[0].rows
        return rows

    def flush(self) -> None:
        most = max(1, self._database.queue.most_bytes // 2 // (self._record_bytes + 2 * KEY_BYTES))
        while self.directory.dirty:
            self._database.queue.drain(keep_bytes=self._database.queue.most_bytes // 2)
            with self._database.changing():
                self._write_back(self.directory.take_dirty(most))

    def evict(self, name: str, ids: arrays.Ids) -> None:
        self._write_back(self.directory.evict(*Addresses.in_table(self._names.index(name), ids)))

    def forget(self, name: str) -> None:
        self.directory.forget_table(self._names.index(name))

    def settle(self) -> None:
        for number, load in list(self._loads.items()):
            if load.future and not load.future.cancel():
                load.future.exception()
            self._abandon(number)

    def abandoned(self) -> bool:
        return self._owner() is None


def _addresses(rows: RowSet) -> Addresses:
    sizes = np.diff(rows.starts)
    return Addresses(np.arange(len(sizes), dtype=np.uint16).repeat(sizes), rows.ids)
