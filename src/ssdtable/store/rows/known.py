"""The rows that a table has, as opposed to those that it would compute: stored, or in its files."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MIN
from ssdtable.store import arrays
from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.engines.protocol import MISSING
from ssdtable.store.rows import access, blocks
from ssdtable.store.rows.codec import keys_of, value_sizes
from ssdtable.store.rows.storage import read_pieces
from ssdtable.store.table import ids_in_files
from ssdtable.store.workspace import Workspace


def contains(space: Workspace, name: str, given: NDArray[np.generic]) -> NDArray[np.bool_]:
    with space.transaction():
        stored = space.catalog[name]
        ids, in_files = arrays.checked_ids(stored.table, given).ravel(), ids_in_files(stored.table)
        space.flush([name])
        found, widest = (ids >= 0) & (ids < len(in_files)), max(value_sizes(space.catalog[name]))
        for piece in read_pieces(len(ids), widest):
            lengths = space.storage.queue.get(keys_of(stored.number, ids[piece]), widest)[1]
            found[piece] |= lengths != MISSING
    return found.reshape(given.shape)


def chunks(
    space: Workspace, name: str, chunk_bytes: int, *, dense: bool = False
) -> Iterator[tuple[Ids, Floats]]:
    """Yields them in id order or, if `dense`, every row of a bounded table."""
    stored = space.catalog[name]
    count = (stored.table.rows or 0) if dense else len(ids_in_files(stored.table))
    if count and not dense:
        yield from access.scan(space, name, chunk_bytes, stop=0)
    step = max(1, chunk_bytes // access.scan_row_bytes(stored))
    for start in range(0, count, step):
        ids = range(start, min(start + step, count))
        with space.transaction():
            rows = blocks.read(space, blocks.Columns(name), ids)
        yield np.arange(ids.start, ids.stop), rows
    if not dense:
        yield from access.scan(space, name, chunk_bytes, count or INT64_MIN)
