"""Reads and changes one table's rows, through its cache. The caller is in a transaction."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable.errors import StateError
from ssdtable.store import arrays
from ssdtable.store.arrays import Addresses, Bytes, Floats, Ids, Records
from ssdtable.store.engines import compaction
from ssdtable.store.engines.protocol import KEY_BYTES
from ssdtable.store.fields import LAST_STEP
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import Codec, keys_of
from ssdtable.store.rows.storage import PIECE_BYTES
from ssdtable.store.workspace import Workspace


def read_state(space: Workspace, stored: StoredTable, ids: Ids) -> dict[str, Floats]:
    space.flush([stored.table.name])
    addresses = Addresses.in_table(0, ids.ravel())
    state = space.storage.fetch_state(Codec([stored], stored.fields), addresses, space.pause)
    ends = np.cumsum([field.count for field in stored.fields])
    return {
        str(field.name): state[:, end - field.count : end].reshape(*ids.shape, field.count)
        for field, end in zip(stored.fields, ends, strict=True)
        if field != LAST_STEP
    }


def write(space: Workspace, stored: StoredTable, ids: Ids, rows: Bytes) -> None:
    """Rows keep their optimizer state, unless it is not finite."""
    last, codec = arrays.last_of_each(ids), Codec([stored], stored.fields)
    for piece in arrays.pieces(len(last), codec.widest_value + 64, space.budget.write_bytes):
        space.pause()
        addresses = Addresses.in_table(0, ids[last[piece]])
        evict(space, stored, addresses.ids)
        state = codec.empty(len(addresses.ids)).state
        if stored.fields:
            state = space.storage.fetch_state(codec, addresses)
            spoiled = np.flatnonzero(has_non_finite_state(stored, state))
            state[spoiled] = codec.initial_records(addresses.take(spoiled), None).state
        put(space, stored, codec, addresses, Records(rows[last[piece]], state))
    space.storage.queue.drain()


def has_non_finite_state(stored: StoredTable, state: Floats) -> NDArray[np.bool_]:
    floats = state[:, :-1] if LAST_STEP in stored.fields else state
    return np.asarray(~np.isfinite(floats).all(axis=1))


def put(
    space: Workspace, stored: StoredTable, codec: Codec, addresses: Addresses, records: Records
) -> None:
    """Queues rows that are in no cache. For expiry, it counts as an update of them."""
    step = stored.step if LAST_STEP in stored.fields else stored.written_step
    if LAST_STEP in stored.fields:
        records.state.view(np.uint32)[:, -1] = step % 2**32
    space.catalog.note_update(stored.table.name, step)
    space.storage.queue.put(codec.keys(addresses), codec.encode(addresses, records))


def delete(space: Workspace, stored: StoredTable, ids: Ids) -> None:
    for piece in arrays.pieces(len(ids), 4 * KEY_BYTES, space.budget.write_bytes):
        space.pause()
        evict(space, stored, ids[piece])
        space.storage.queue.drain()
        with space.changing():
            space.storage.queue.delete(keys_of(stored.number, ids[piece]))


def drop(space: Workspace, names: Sequence[str]) -> None:
    numbers = {number for name in names for number in space.catalog[name].numbers}
    if used := next(filter(space.in_use, names), None):
        raise StateError(f'table "{used}" belongs to a module; close the module first')
    if names:
        space.storage.queue.drain()
        with space.changing():
            for name in names:
                space.catalog.remove(name)
            ranges = space.storage.discard(numbers)
        compaction.compact(space.storage.engine, ranges, space.pause)


def evict(space: Workspace, stored: StoredTable, ids: Ids) -> None:
    """Takes rows that are about to change out of their cache."""
    with space.changing():
        space.catalog.note_change(stored.table.name)
        if cache := space.caches.of(stored.table.name):
            cache.evict(stored.table.name, ids)


def first_stored(space: Workspace, stored: StoredTable, start: int = INT64_MIN) -> int | None:
    """Returns the lowest id from `start` up that has a stored row."""
    space.flush([stored.table.name])
    ids, _ = space.storage.scan(stored, Codec([stored]), start, 1)
    return int(ids[0]) if len(ids) else None


def read_range(space: Workspace, stored: StoredTable, codec: Codec, ids: range) -> Records:
    """Returns consecutive rows, stored or initial, in one pass over the disk."""
    space.flush([stored.table.name])
    return space.storage.read_range(stored, codec, ids)


def scan_row_bytes(stored: StoredTable) -> int:
    """Returns the memory that scanning takes for each row of a chunk."""
    return 2 * Codec([stored]).widest_value + 4 * stored.table.dim + 32


def scan(
    space: Workspace,
    name: str,
    chunk_bytes: int,
    first_id: int = INT64_MIN,
    stop: int | None = None,
) -> Iterator[tuple[Ids, Floats]]:
    """Unlike the others, it takes a transaction itself, one for each chunk."""
    while first_id <= (INT64_MAX if stop is None else stop - 1):
        with space.transaction():
            stored = space.catalog[name]
            most = max(1, min(chunk_bytes, 4 * PIECE_BYTES) // scan_row_bytes(stored))
            space.flush([name])
            ids, records = space.storage.scan(stored, Codec([stored]), first_id, most, stop)
        if len(ids) == 0:
            return
        first_id = int(ids[-1]) + 1
        yield ids, arrays.widen(stored.table, records.rows)
