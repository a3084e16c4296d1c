"""Bulk init: stores the rows that would otherwise be computed, or read from init files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssdtable._arguments import Progress
from ssdtable._sizes import Size, parse_size
from ssdtable.errors import InvalidValueError
from ssdtable.store import files
from ssdtable.store.arrays import Bytes
from ssdtable.store.bulk.ranges import Range, write_ranges
from ssdtable.store.bulk.staging import Job, SstSequence, Staging, disk_bytes, entry_bytes, staged
from ssdtable.store.history.folder import Folder
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access
from ssdtable.store.rows.codec import Codec, keys_of, value_sizes
from ssdtable.store.table import Table, ids_in_files
from ssdtable.store.tensors.from_files import FromFiles
from ssdtable.store.workspace import Workspace


def check_bulk_init(tables: Sequence[Table], chunk_bytes: Size, root: Path, advice: str) -> int:
    """Raises if the tables cannot be written to a store at `root`. Returns the budget in bytes."""
    for table in tables:
        if not _rows_to_store(table):
            raise InvalidValueError(
                f'table "{table.name}" is unbounded, so it cannot be written out; '
                "its rows are computed as they are needed"
            )
    widest = max((table.row_bytes for table in tables), default=0)
    budget = parse_size("chunk_bytes", chunk_bytes, entry_bytes(1 + widest))
    needed = sum(disk_bytes(_rows_to_store(table), 1 + table.row_bytes) for table in tables)
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    files.check_free_space(existing, needed - files.size(Folder(root).staging), advice)
    return budget


def _rows_to_store(table: Table) -> int:
    return table.rows or len(ids_in_files(table))


def bulk_init(
    space: Workspace,
    names: Sequence[str],
    chunk_bytes: Size,
    overwrite: bool,
    progress: Progress | None,
    job: Job | None = None,
) -> None:
    with space.transactions.job(write=True):
        tables = [space.catalog[name].table for name in names]
        advice = "without bulk init, rows take no space until they are trained"
        budget = check_bulk_init(tables, chunk_bytes, space.folder.root, advice)
        # The rows that training changed belong with those in the files, so they are kept.
        kept = {t.name for t in tables if isinstance(t.init, FromFiles) and not overwrite}
        with space.transaction():
            space.flush(kept)
            for name in () if overwrite else names:
                if name not in kept and access.first_stored(space, space.catalog[name]) is not None:
                    raise InvalidValueError(
                        f'table "{name}" has stored rows; use it as it is, '
                        "or pass overwrite=True to replace them with initial ones"
                    )
        if not tables:
            return
        with staged(space, job) as staging:
            targets = [staging.target(name, overwrite=overwrite) for name in names]
            write_ranges(staging, [_range(space, each) for each in targets], budget, progress)
            for target in targets:
                if target.table.name in kept:
                    _store_again(staging, target)
            staging.finish([target.without_files() for target in targets])


def _range(space: Workspace, target: StoredTable) -> Range:
    codec, storage = Codec([target]), space.storage

    def copy(first: int, keys: Bytes, values: Bytes) -> None:
        ids = range(first, first + len(keys))
        keys[:] = keys_of(target.number, np.arange(ids.start, ids.stop))
        values[:, 1:] = storage.read_range(target, codec, ids).rows

    fill = copy if isinstance(target.table.init, FromFiles) else codec.initial
    return Range(target, _rows_to_store(target.table), fill)


def _store_again(staging: Staging, target: StoredTable) -> None:
    """Writes the stored rows, with their optimizer state, into files that win over the copy."""
    space, again = staging.space, SstSequence(staging)
    with space.transaction():
        space.flush([target.table.name])
        width = max(value_sizes(space.catalog[target.table.name]))
    for ids, values, lengths in space.storage.entries(target.number, width):
        again.add(keys_of(target.number, ids), values, lengths)
    again.finish()
