"""Bulk load: a user's rows, in any order and any size of piece, into sorted files."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ssdtable._sizes import GIB, MIB, Size, parse_size
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store import arrays, files
from ssdtable.store.arrays import Bytes, Ids
from ssdtable.store.bulk.sorter import Sorter
from ssdtable.store.bulk.staging import Progress, SstSequence, disk_bytes, staged
from ssdtable.store.codec import Addresses, Codec
from ssdtable.store.database import Database
from ssdtable.store.table import Table

_CONVERTED_BYTES = 1 * MIB  # at a time; the temporaries of a conversion are a few times this
_LARGEST_USEFUL_BUDGET = 4 * GIB

_Part = tuple[Any, Any]  # ids, or a range of them, and rows


def bulk_load(
    database: Database,
    name: str,
    source: Any,
    chunk_bytes: Size,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    table = database.manifest[name].table
    width = 1 + table.row_bytes
    # A row is in memory up to four times while it is sorted, with its id, key and position.
    row_bytes = 4 * width + 96
    budget = parse_size("chunk_bytes", chunk_bytes, 2 * row_bytes)
    chunk_rows = min(budget, _LARGEST_USEFUL_BUDGET) // row_bytes
    parts, count = _parts(table, source)
    if count is not None:
        files.check_free_space(database.folder.root, disk_bytes(count, width), "free some")
    total = None if count is None else count * table.row_bytes

    with staged(database) as staging:
        target = staging.target(name, overwrite=overwrite)
        codec = Codec([target])
        # Input goes straight into files for as long as it ascends, and the rest is sorted.
        ascending, sorter = SstSequence(staging), Sorter(staging.folder, width, chunk_rows)
        done, last_id = 0, None
        for ids, values in _chunks(table, _unlocked(database, parts), chunk_rows):
            follows = last_id is None or ids[0] > last_id
            if not sorter and follows and (ids[:-1] < ids[1:]).all():
                ascending.add(codec.keys(Addresses.in_table(0, ids)), values)
                last_id = ids[-1]
            else:
                sorter.add(ids, values)
            done += len(ids) * table.row_bytes
            if progress:
                progress(done, total)
        ascending.finish()
        merged = SstSequence(staging)
        for ids, values in sorter.sorted():
            merged.add(codec.keys(Addresses.in_table(0, ids)), values)
        merged.finish()
        staging.finish([target])


def _parts(table: Table, source: Any) -> tuple[Iterable[_Part], int | None]:
    """The source as pairs of ids and rows, and the number of rows if it is known."""
    if hasattr(source, "shape"):
        count = source.shape[0] if source.shape else 0
        if table.rows is not None and count > table.rows:
            raise InvalidValueError(
                f'the array has {count} rows, and table "{table.name}" only {table.rows}; '
                "grow() the table first"
            )
        return [(range(count), source)], count
    if isinstance(source, tuple) and len(source) == 2 and not isinstance(source[1], tuple):
        return [source], len(source[1]) if getattr(source[1], "ndim", 0) else None
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise InvalidTypeError(
            "bulk_load takes an array of rows, a pair (ids, rows) or an iterator of such pairs, "
            f"not {type(source).__name__}"
        )
    return source, None


def _unlocked(database: Database, parts: Iterable[_Part]) -> Iterator[_Part]:
    """Lets go of the store while the source runs, since it may use it from other threads."""
    source, end = iter(parts), object()
    while True:
        with database.unlocked():
            part: Any = next(source, end)
        if part is end:
            return
        yield part


def _converted(table: Table, part: object) -> Iterator[tuple[Ids, Bytes]]:
    """Checks and converts a piece at a time, since one part may be a file mapped whole."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise InvalidTypeError(
            f"each item for bulk_load must be a pair (ids, rows), not {type(part).__name__}"
        )
    ids = part[0] if isinstance(part[0], range) else arrays.as_array("ids", part[0])
    rows = part[1] if hasattr(part[1], "shape") else arrays.as_array("rows", part[1])
    if not isinstance(ids, range) and ids.ndim != 1:
        raise InvalidValueError(f"ids has shape {ids.shape}; bulk_load needs one dimension")
    arrays.check_rows_shape(table, (len(ids),), rows)
    for piece in arrays.pieces(len(ids), 4 * table.dim + 8, _CONVERTED_BYTES):
        some = ids[piece]
        if isinstance(some, range):
            some = np.arange(some.start, some.stop, some.step)
        checked = arrays.checked_ids(table, some)
        yield checked, arrays.narrow(table, checked, arrays.as_array("rows", rows[piece]))


def _chunks(table: Table, parts: Iterable[_Part], size: int) -> Iterator[tuple[Ids, Bytes]]:
    """Ids and stateless values, `size` at a time, in one buffer that each chunk overwrites."""
    ids = np.empty(size, np.int64)
    values = np.zeros((size, 1 + table.row_bytes), np.uint8)
    filled = 0
    for part in parts:
        for new_ids, rows in _converted(table, part):
            while count := min(len(new_ids), size - filled):
                ids[filled : filled + count] = new_ids[:count]
                values[filled : filled + count, 1:] = rows[:count]
                new_ids, rows = new_ids[count:], rows[count:]
                filled += count
                if filled == size:
                    yield ids, values
                    filled = 0
    if filled:
        yield ids[:filled], values[:filled]
