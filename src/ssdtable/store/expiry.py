"""Drops the rows that training has left behind. The caller holds the database's lock."""

import numpy as np

from ssdtable._sizes import MIB
from ssdtable.store import access, compaction
from ssdtable.store.codec import Codec
from ssdtable.store.database import Database
from ssdtable.store.manifest import LAST_STEP, StoredTable
from ssdtable.store.sketch import Sketch

_CHUNK_BYTES = 8 * MIB


def expire(database: Database, stored: StoredTable, steps: int) -> int:
    """Returns how many rows it dropped."""
    table, dropped = stored.table, 0
    if stored.step < steps:
        return 0
    database.flush()
    # Counts start again from the rows that stay, or ids seen once would fill the sketch in time.
    counts = Sketch(0, int(table.sketch_bytes)) if table.admit_after else None
    codec = Codec([stored], (LAST_STEP,))
    for ids, records in access.scan_all(database.engine, stored, codec, _CHUNK_BYTES):
        last = records.state.view(np.uint32)[:, 0].astype(np.int64)
        stale = np.where(last == 0, stored.written_step, last) <= stored.step - steps
        if stale.any():
            access.delete(database, table.name, ids[stale])
            dropped += int(stale.sum())
        if counts and table.admit_after:
            counts.raise_to(ids[~stale], table.admit_after)
    if counts:
        with database.changing():
            database.sketch(stored).replace_with(counts)
            database.touch(stored)
    if dropped:
        compaction.compact(database.engine, *stored.key_ranges[0])
    return dropped
