"""Keeps a store for serving in step with one that is trained.

The two are compared row by row, after quantisation: the rows that the source's journal lists, or
all if it cannot tell. Each update lists the ids that it changed, so that a reader can keep the rest
of its cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ssdtable._arguments import Progress
from ssdtable.errors import InvalidValueError
from ssdtable.store import arrays
from ssdtable.store.arrays import Addresses, Records
from ssdtable.store.bulk.differences import Rows, Version, difference, keeps_tokens, side_by_side
from ssdtable.store.bulk.naming import copy_tokens
from ssdtable.store.bulk.staging import SstSequence, Staging, staged
from ssdtable.store.engines import compaction
from ssdtable.store.engines.properties import disk_bytes
from ssdtable.store.journal.searching import Search
from ssdtable.store.manifest import (
    Change,
    Origin,
    Publication,
    StoredTable,
    Tokens,
    file_places,
    with_files,
)
from ssdtable.store.rows import access
from ssdtable.store.rows.codec import Codec, keys_of
from ssdtable.store.table import Table
from ssdtable.store.tensors.headers import check_is_file
from ssdtable.store.tensors.problems import reading
from ssdtable.store.workspace import Workspace

_RESET = "store.reset_non_finite() resets such rows"
_MOST_CHANGES = 8  # a reader that has missed more starts with an empty cache
MOST_UPDATES = 64  # between merges; each adds a filter for a read to pass


@dataclass
class Published:
    """Reports what `Store.publish` did.

    Attributes:
        compared: The number of the source's rows that were read. If the source's journal knows
            which rows may have changed, only those are read.
        written: The number of rows that were new or different, and so were written.
        deleted: The number of published rows that were removed because the source lacks them.
        written_bytes: The size of the rows that were written.
        dropped: The names of the tables that were removed because the source lacks them.
    """

    compared: int = 0
    written: int = 0
    deleted: int = 0
    written_bytes: int = 0
    dropped: tuple[str, ...] = ()


def checked_dense(file: Path) -> Path:
    """Refuses a file of dense weights that every server would fail to read."""
    with reading(file):
        check_is_file(file)
        with safe_open(file, "numpy"):
            return file


def publish(
    source: Workspace, target: Workspace, dtype: str | None, progress: Progress | None
) -> Published:
    """Updates `target`, without a commit, from the reader `source`. No other code has either."""
    here, there, publication = target.catalog, source.catalog, target.catalog.published
    assert publication
    result = Published(dropped=tuple(name for name in here.tables if name not in there.tables))
    if here.tables and len(result.dropped) == len(here.tables):
        raise InvalidValueError(
            f"{target.folder.root} serves {list(result.dropped)}, and this store has none of them; "
            "publish to a new folder"
        )
    for name, init in with_files(there):
        source.init_files.check(name, init)
    access.drop(target, result.dropped)
    publication, is_update = (
        publication._replace(dtype=dtype or publication.dtype),
        bool(here.tables),
    )
    outdated, changed = publication.outdated_bytes, []
    for theirs in there:
        ours = here.get(theirs.table.name)
        wanted = dtype or (ours.table.dtype if ours else publication.dtype or theirs.table.dtype)
        if ours and ours.table.dtype != wanted:
            raise InvalidValueError(
                f"{target.folder.root} is published as {ours.table.dtype}, and its readers could "
                f"not follow a change to {wanted}; publish to a new folder"
            )
        if not (ours and ours.origin and ours.origin.revision == theirs.revision):
            changed.append((theirs, wanted))
    if changed:
        with staged(target) as staging:
            outdated += _Update(source, staging, result, progress).run(changed)
    publication = publication._replace(outdated_bytes=outdated)
    if is_update and here.changed:
        publication = _compact_now_and_then(target, publication)
    here.set_publication(publication)
    here.move_files(there.file_places(), lasting=True)
    if here.meta != there.meta:
        here.set_meta(there.meta)
    return result


def _compact_now_and_then(target: Workspace, publication: Publication) -> Publication:
    """Rewrites the whole store only once its updates have written a fair share of it.

    RocksDB's own rules would rewrite a small store every few updates.
    """
    engine, updates = target.storage.engine, publication.updates + 1
    outdated, before = publication.outdated_bytes, disk_bytes(engine)
    if outdated <= before / 3:
        if updates < MOST_UPDATES:
            return publication._replace(updates=updates)
        if compaction.merge_runs(engine, target.pause):
            freed = before - disk_bytes(engine)
            return Publication(publication.dtype, 0, max(0, outdated - freed))
    compaction.compact(engine, [compaction.EVERY_KEY], target.pause)
    return Publication(publication.dtype)


def _initial_rows(stored: StoredTable, published: Table) -> object:
    """Returns all that the table's initial rows depend on."""
    return (
        replace(published, rows=None),
        stored.key,
        stored.trained_dtype,
        list(file_places([stored])),
    )


class _Update:
    """All tables share its files, so an update adds few however many tables there are."""

    def __init__(
        self, source: Workspace, staging: Staging, result: Published, progress: Progress | None
    ) -> None:
        self._source, self._staging, self._target = source.storage, staging, staging.space
        self._search = Search(source.folder.journal, staging.folder, staging.writer)
        self._result, self._progress = result, progress
        self._rows, self._tokens = SstSequence(staging), SstSequence(staging)
        self._listed = SstSequence(staging, filtered=False)
        self._outdated_bytes = 0

    def run(self, changed: Sequence[tuple[StoredTable, str]]) -> int:
        """Takes the source's tables with their dtypes here. Returns the bytes of outdated rows."""
        pairs = [(theirs, self._target_for(theirs, dtype)) for theirs, dtype in changed]
        pairs.sort(key=lambda pair: pair[1].number)  # keys must ascend
        targets = {ours.table.name: self._update(theirs, ours) for theirs, ours in pairs}
        for files in (self._rows, self._tokens, self._listed):
            files.finish()
        # In one file with the old lists' deletion, deleted rows would span all of the store's keys.
        self._target.storage.engine.flush()
        self._staging.finish([targets[theirs.table.name] for theirs, _ in changed])
        return self._outdated_bytes

    def _target_for(self, theirs: StoredTable, dtype: str) -> StoredTable:
        table = replace(theirs.table, dtype=dtype, admit_after=None)
        if not (old := self._target.catalog.get(table.name)):
            return self._staging.new_target(table)._replace(key=theirs.key)
        # Rows that are not stored stay right only if they are still computed in the same way.
        alike = _initial_rows(old, old.table) == _initial_rows(theirs, table)
        ours = self._staging.target(table.name, overwrite=not alike)
        return ours._replace(table=table, key=theirs.key)

    def _update(self, theirs: StoredTable, ours: StoredTable) -> StoredTable:
        result, codec, row_bytes = self._result, Codec([ours]), ours.table.row_bytes
        change = Change(str(ours.revision), self._staging.take_numbers())
        published = ours.origin and ours.origin.revision
        listed = self._search.changed_ids(ours.table.name, published, theirs.revision)
        versions = Version(self._source, theirs), Version(self._target.storage, ours)
        for new, old in side_by_side(*versions, listed):
            written, replaced, gone = difference(_quantised(new, theirs.table, ours.table), old)
            changed = Addresses.in_table(0, written.ids)
            records = Records(written.values, np.empty((len(written.ids), 0), np.float32))
            self._rows.add(codec.keys(changed), codec.encode(changed, records))
            access.delete(self._target, ours, gone)
            if ours.origin:
                both = np.union1d(written.ids, gone)
                self._listed.add(keys_of(change.number, both), np.zeros((len(both), 1), np.uint8))
            self._outdated_bytes += (replaced + len(gone)) * row_bytes
            result.compared += len(new.ids)
            result.written += len(written.ids)
            result.deleted += len(gone)
            result.written_bytes += records.rows.nbytes
            if self._progress:
                self._progress(result.compared * row_bytes, None)
        tokens = ours.tokens
        # The journal has no entry for a commit that changed a table's tokens.
        if listed is None and not self._are_alike(tokens, theirs.tokens):
            tokens = theirs.tokens and copy_tokens(self._source, theirs.tokens, self._tokens)
        changes = (*ours.origin.changes, change)[-_MOST_CHANGES:] if ours.origin else ()
        origin = Origin(theirs.trained_dtype, str(theirs.revision), changes)
        return ours._replace(
            tokens=tokens, step=theirs.step, origin=origin, former_files=theirs.former_files
        )

    def _are_alike(self, ours: Tokens | None, theirs: Tokens | None) -> bool:
        if ours and theirs and replace(ours, number=theirs.number) != theirs:
            return False
        return keeps_tokens(self._source, theirs, self._target.storage, ours)


def _quantised(rows: Rows, trained: Table, published: Table) -> Rows:
    values = arrays.widen(trained, rows.values)
    try:
        return Rows(rows.ids, arrays.narrow(published, rows.ids, values))
    except arrays.BadRowError as error:
        advice = "use a wider dtype" if np.isfinite(values).all() else _RESET
        raise InvalidValueError(f"{error}; {advice}") from None
