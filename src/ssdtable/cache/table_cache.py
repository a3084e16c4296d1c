"""The cache for tables of one width: stages each batch's rows in the top one of its tiers.

It is called in the store's transactions, except for `wait` and `end_request`. Reads fill buffers of
their own, on any thread, and a later call copies those in. Every loading slot of the top tier
belongs to one of `_loads`.
"""

import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ssdtable import _core
from ssdtable._core import Purpose
from ssdtable.cache.arena import Arena, HostArena, MakeArena
from ssdtable.cache.device.audit import check_ids_kept
from ssdtable.cache.device.directory import DeviceDirectory
from ssdtable.cache.device.rows import DeviceRows
from ssdtable.cache.directory import Directory, Rows, on_host
from ssdtable.cache.tier import Tier
from ssdtable.cache.tracing import traced
from ssdtable.errors import SsdtableWarning, StorageError
from ssdtable.store.arrays import Addresses, Bytes, Fetched, Ids, Records
from ssdtable.store.fields import Layout
from ssdtable.store.handle import Handle, Read

# The missing rows of this many batches may be in flight, however many they are. Those of any
# further batch must fit `io_memory`.
WHOLE_BATCHES = 3

_OF_DIRECTORY = ("lookups", "lookup_misses", "distinct", "distinct_misses")
_OF_READS = ("rows_read", "rows_computed", "rows_from_host", "read_wait_seconds")


class Room(NamedTuple):
    """What a cache keeps its rows in."""

    arena: Arena
    directory: Directory
    make_arena: MakeArena  # for a batch that does not fit
    host_slots: int  # of the tier in the host's memory, or zero


class _Load(NamedTuple):
    transfer: _core.Transfer
    read: Read[Fetched]


class TableCache:
    """The store calls it as a `store.rows.caches.Cache`."""

    def __init__(
        self, handle: Handle, names: Sequence[str], fields: Layout, room: Room, owner: object
    ) -> None:
        self._handle = handle
        self._indices = {name: index for index, name in enumerate(names)}
        self._owner = weakref.ref(owner)
        self._stored, self._as_stored = handle.rows(names, fields), handle.rows(names, fields)
        self._loads: dict[int, _Load] = {}
        self._other_reads: set[weakref.ref[Read[None]]] = set()  # those that fill no slot
        self._requests: dict[int, int] = {}  # the directory's clock, by the thread that waits
        self._counts: dict[str, float] = dict.fromkeys((*_OF_DIRECTORY, *_OF_READS), 0)
        self._has_overflowed = False
        self.host: Tier | None = None
        self._take(room)

    def _take(self, room: Room) -> None:
        arena, directory, self._make_arena, host_slots = room
        if not host_slots:
            self.host = None
        elif not self.host or host_slots != self.host.directory.capacity:
            below = HostArena(host_slots, arena.shape, arena.state.shape[1])
            self.host = Tier(below, _core.Directory(host_slots), self._stored, self._handle)
        self.top = Tier(arena, directory, self.host or self._stored, self._handle)
        self._capacity = len(arena.rows)

    def move(self, room: Room) -> None:
        """Starts again empty, in another place or at another size."""
        self._handle.flush(self._indices)
        self.settle()
        counts = self._with_the_directorys()
        with self._handle.failure:
            self._take(room)
            self._counts.update(counts)

    def give_zeros(self, wanted: bool) -> None:
        """Starts again empty. While it gives zeros for rows that are not stored, none is dirty."""
        self._handle.flush(self._indices)
        self.settle()
        self.forget(list(self._indices))
        self._stored.zeros = wanted

    def _with_the_directorys(self) -> dict[str, float]:
        counters = self.top.directory.counters
        return {name: self._counts[name] + getattr(counters, name) for name in _OF_DIRECTORY}

    @property
    def slots(self) -> tuple[int, int]:
        """The number of slots in the top tier, and in the host tier below it."""
        return self._capacity, self.host.directory.capacity if self.host else 0

    def counts(self) -> dict[str, float]:
        """Returns its members of `Stats`, counted since it was made."""
        stored = self._stored
        return {
            **self._counts,
            **self._with_the_directorys(),
            "rows_written": stored.rows_written,
            "write_wait_seconds": stored.write_wait_seconds,
        }

    def start_search(self, rows: Rows) -> None:
        """Lets the device's directory find the rows while the host waits for their plan."""
        if isinstance(rows, DeviceRows) and isinstance(self.top.directory, DeviceDirectory):
            self.top.directory.search(rows)

    def request(self, rows: Rows) -> Sequence[Read[Fetched]]:
        """Counts a lookup of the rows, and returns the reads that must end before it can go on.

        If there are any, other callers spare the rows until this thread calls `end_request`.
        """
        if len(rows) > self._capacity:
            if isinstance(rows, DeviceRows):  # the directory, which audits, never sees these
                check_ids_kept(rows.ids_differ)
            self._count_overflow(rows)
            return ()
        self.top.arena.follow_stream()
        if loads := self._demand(rows, Purpose.lookup):
            self._requests[threading.get_ident()] = self.top.directory.clock
        return [self._loads[number].read for number in loads]

    def end_request(self) -> None:
        """Stops sparing the rows of this thread's request. It needs no transaction."""
        self._requests.pop(threading.get_ident(), None)

    def _find(self, rows: Rows, purpose: Purpose, most: int) -> _core.Transfer | None:
        self.top.directory.spared_since = min(self._requests.values(), default=0)
        return self.top.find(rows, purpose, most)

    def wait(self, reads: Sequence[Read[Fetched]]) -> None:
        """Runs or awaits the reads. It needs no transaction."""
        start = time.perf_counter()
        with traced("read"):
            for read in reads:
                read.run()
        waited = time.perf_counter() - start
        self._counts["read_wait_seconds"] += waited

    def stage(self, rows: Rows, *, ready: bool = False) -> Arena:
        """Returns an arena in which `rows.slots` hold the rows, until the next call.

        The rows are `ready` if `request` has returned no reads for them in this transaction.
        """
        if len(rows) > self._capacity:
            return self._overflow(rows)
        if not ready:
            self.top.arena.follow_stream()
            self._collect()
            for number in self._demand(rows, Purpose.revisit):
                self._finish(number)
        if isinstance(rows, DeviceRows):
            rows.lend()
        return self.top.arena

    def _demand(self, rows: Rows, purpose: Purpose) -> list[int]:
        """Gives every row a slot, and returns the numbers of the loads that will fill them."""
        if not (transfer := self._find(rows, purpose, len(rows))):
            return []
        # Its own read comes first, so that it overlaps those already under way.
        own = [self._begin(transfer).transfer.load] if transfer.missing else []
        return own + transfer.joins

    def _begin(self, transfer: _core.Transfer) -> _Load:
        read = self._handle.new_read(self.top.reader(transfer))
        return self._loads.setdefault(transfer.load, _Load(transfer, read))

    def updated(self, rows: Rows, arena: Arena) -> None:
        """Notes that the rows have changed in the arena that `stage` has just returned."""
        top = self.top
        if arena is top.arena:
            top.directory.mark_dirty(rows, torch.get_num_threads())
        else:
            addresses = on_host(rows)[0]
            top.directory.evict(*addresses)
            top.outbox.send(addresses, arena, np.arange(len(rows)))

    def announce(self, rows: Rows) -> None:
        """Keeps those of the rows that are cached, or come to be, until they are looked up."""
        self.top.find(rows, Purpose.announce, 0)

    def prefetch(self, rows: Rows) -> None:
        """Starts reading those of the announced rows that find a slot."""
        self._collect()
        if len(rows) > self._capacity:
            return
        top, budget = self.top, self._handle.budget
        spare = (budget.incoming_bytes - budget.reserved_bytes()) // top.record_bytes
        most = len(rows) if len(self._loads) < WHOLE_BATCHES else spare
        if (transfer := self._find(rows, Purpose.prefetch, most)) and transfer.missing:
            self._handle.read_ahead(read := self._begin(transfer).read)
            if len(transfer.missing) <= spare:
                budget.reserve(read, len(transfer.missing) * top.record_bytes)

    def _collect(self) -> None:
        """Copies in the rows of the reads that have ended."""
        for number in [number for number, load in self._loads.items() if load.read.ended]:
            with suppress(StorageError):  # whoever needs these rows will meet it again
                self._finish(number)

    def _finish(self, number: int) -> None:
        """Waits for a load, and copies its rows in."""
        transfer, read = self._loads.pop(number)
        try:
            self.top.fill(transfer, self._result(read))
        except BaseException:
            self.top.abandon(transfer)
            raise
        finally:
            self._handle.budget.release(read)

    def _result(self, read: Read[Fetched]) -> Records:
        if not read.ended:
            self.wait([read])
        (records, computed, from_host), counts = read.result(), self._counts
        counts["rows_read"] += len(records.rows) - computed - from_host
        counts["rows_computed"] += computed
        counts["rows_from_host"] += from_host
        return records

    def _count_overflow(self, rows: Rows) -> None:
        addresses, lookups = on_host(rows)
        misses = self.top.ready_slots(addresses) < 0
        found = lookups.sum(), lookups[misses].sum(), len(rows), misses.sum()
        for name, count in zip(_OF_DIRECTORY, found, strict=True):
            self._counts[name] += int(count)

    def _overflow(self, rows: Rows) -> Arena:
        shape = self.top.arena.shape
        if not self._has_overflowed:
            self._has_overflowed = True
            warnings.warn(
                f"a batch has {len(rows)} distinct rows of dim {shape.dim} and the cache "
                f"holds {self._capacity}, so it bypasses the cache, which is slow; raise cache=",
                SsdtableWarning,
                stacklevel=1,
            )
        self.top.arena.follow_stream()
        arena = self._make_arena(len(rows), shape, self.top.arena.state.shape[1])
        addresses, slots = on_host(rows)[0], np.arange(len(rows))
        records, misses = self.top.copy_out(addresses)
        read = self._handle.new_read(self.top.outbox.reader(addresses.take(misses)))
        records.put(misses, self._result(read))
        if isinstance(rows, DeviceRows):
            rows.number_slots()
        else:
            rows.slots[:] = slots
        arena.scatter(slots, records)
        return arena

    def read(self, name: str, ids: Ids, out: Bytes) -> Read[None]:
        (out[:], _), misses = self.top.copy_out(Addresses.in_table(self._indices[name], ids))
        if zeros := self._stored.zeros:  # the store's own callers still get initial rows
            misses = np.arange(len(ids))
        distinct, inverse = np.unique(ids[misses], return_inverse=True)
        wanted = Addresses.in_table(self._indices[name], distinct)
        below = partial(self._as_stored.read, wanted) if zeros else self.top.outbox.reader(wanted)

        def fill_in() -> None:
            out[misses] = below().records.rows[inverse]

        read = self._handle.new_read(fill_in)
        self._other_reads.add(weakref.ref(read, self._other_reads.discard))
        return read

    def write_back_some(self) -> bool:
        return self.top.write_back_some() or bool(self.host and self.host.write_back_some())

    def evict(self, name: str, ids: Ids) -> None:
        for tier in self._quiet_tiers():
            tier.evict(Addresses.in_table(self._indices[name], ids))

    def forget(self, names: Sequence[str]) -> None:
        for tier in self._quiet_tiers():
            tier.forget([self._indices[name] for name in names])

    def _quiet_tiers(self) -> list[Tier]:
        """Returns the tiers from the top down, with no read that could put old rows back in one."""
        if not self.host:
            return [self.top]
        self.settle()
        return [self.top, self.host]

    def settle(self) -> None:
        while self._loads:
            _, (transfer, read) = self._loads.popitem()
            read.cancel()
            self.top.abandon(transfer)
            self._handle.budget.release(read)
        for other in filter(None, [reference() for reference in self._other_reads.copy()]):
            other.run()
        self.top.outbox.wait()

    def abandoned(self) -> bool:
        return self._owner() is None
