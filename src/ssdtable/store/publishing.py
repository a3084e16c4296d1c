"""Keeps a store for serving in step with one that is trained.

The two are compared row by row, after quantisation, so it needs no record of what training touched,
and is right after a restore or from another store. Each update lists the ids that it changed, so
that a reader can keep the rest of its cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError
from ssdtable.store import access, arrays, compaction
from ssdtable.store.arrays import Bytes, Ids
from ssdtable.store.bulk.naming import copy_tokens
from ssdtable.store.bulk.staging import Progress, SstSequence, Staging, staged
from ssdtable.store.codec import Addresses, Codec, Records, keys_of
from ssdtable.store.database import Database
from ssdtable.store.entries import entries
from ssdtable.store.manifest import Change, Origin, StoredTable, key_range

_CHUNK_BYTES = 8 * MIB
_MOST_CHANGES = 8  # a reader that has missed more starts with an empty cache


@dataclass
class Published:
    rows: int = 0  #: in the store now, of the tables that had changed
    written: int = 0  #: new or changed
    deleted: int = 0
    written_bytes: int = 0  #: of rows


def publish(
    source: Database, target: Database, dtype: str | None, progress: Progress | None
) -> Published:
    """`source` is a reader, and `target` the writer of a published store. It does not commit."""
    result = Published()
    for name in target.manifest.tables.keys() - source.manifest.tables.keys():
        access.drop(target, name)
    for theirs in source.manifest.tables.values():
        ours = target.manifest.tables.get(theirs.table.name)
        wanted = dtype or (ours or theirs).table.dtype
        if ours and ours.table.dtype != wanted:
            raise InvalidValueError(
                f"{target.folder.root} is published as {ours.table.dtype}, and its readers could "
                f"not follow a change to {wanted}; publish to a new folder"
            )
        if not (ours and ours.origin and ours.origin.revision == theirs.revision):
            with staged(target) as staging:
                _Update(source, theirs, staging, wanted, result).run(progress)
    if target.manifest.meta != source.manifest.meta:
        target.manifest.meta = source.manifest.meta
        target.touch()
    compaction.catch_up(target.engine, 0)  # closing would cut it short, and files would pile up
    return result


class _Update:
    def __init__(
        self, source: Database, theirs: StoredTable, staging: Staging, dtype: str, result: Published
    ) -> None:
        self._source, self._theirs, self._staging, self._result = source, theirs, staging, result
        self._database = database = staging.database
        self._table = table = replace(theirs.table, dtype=dtype, admit_after=None)
        old = database.manifest.tables.get(table.name)
        # Rows that are not stored stay right only if they are still computed in the same way.
        self._alike = bool(
            old and (replace(old.table, rows=table.rows), old.key) == (table, theirs.key)
        )
        self._ours = (
            staging.target(table.name, overwrite=not self._alike)
            if old
            else staging.new_target(table)
        )
        if not self._alike:
            self._ours.table, self._ours.key = table, theirs.key

    def run(self, progress: Progress | None) -> None:
        ours, result, database = self._ours, self._result, self._database
        rows, listed, codec = SstSequence(self._staging), SstSequence(self._staging), Codec([ours])
        change = Change(str(ours.revision), database.manifest.take_numbers())
        for ids, new, old_ids, old in self._side_by_side():
            places = old_ids.searchsorted(ids)
            differs = ~np.isin(ids, old_ids, assume_unique=True)
            differs[~differs] = (new[~differs] != old[places[~differs]]).any(axis=1)
            changed = Addresses.in_table(0, ids[differs])
            gone = np.setdiff1d(old_ids, ids, assume_unique=True)
            records = Records(new[differs], np.empty((len(changed.ids), 0), np.float32))
            rows.add(codec.keys(changed), codec.encode(changed, records))
            if len(gone):
                access.delete(database, ours.table.name, gone)
            if self._alike:
                both = np.union1d(changed.ids, gone)
                listed.add(keys_of(change.number, both), np.zeros((len(both), 1), np.uint8))
            result.rows += len(ids)
            result.written += len(changed.ids)
            result.deleted += len(gone)
            result.written_bytes += records.rows.nbytes
            if progress:
                progress(result.rows * ours.table.row_bytes, None)
        rows.finish()
        listed.finish()
        self._finish([*ours.origin.changes, change] if self._alike and ours.origin else [])

    def _side_by_side(self) -> Iterator[tuple[Ids, Bytes, Ids, Bytes]]:
        """For each stretch of ids: the source's rows, quantised, and those published before."""
        sides = [(self._source.engine, self._theirs), (self._database.engine, self._ours)]
        codecs = [Codec([stored]) for _, stored in sides]
        most, start = max(1, _CHUNK_BYTES // access.scan_row_bytes(self._theirs)), INT64_MIN
        while start <= INT64_MAX:
            found = [
                access.scan_from(*side, codec, start, most)
                for side, codec in zip(sides, codecs, strict=True)
            ]
            last = min([INT64_MAX, *(int(ids[-1]) for ids, _ in found if len(ids) == most)])
            (ids, new), (old_ids, old) = ((i[i <= last], r.rows[i <= last]) for i, r in found)
            yield (
                ids,
                arrays.narrow(self._table, ids, arrays.widen(self._theirs.table, new)),
                old_ids,
                old,
            )
            start = last + 1

    def _finish(self, changes: list[Change]) -> None:
        ours, theirs, engine = self._ours, self._theirs, self._database.engine
        unwanted = [key_range(change.number) for change in changes[:-_MOST_CHANGES]]
        tokens = ours.tokens
        if not self._has_their_tokens():
            unwanted += [key_range(tokens.number, 2)] if tokens else []
            tokens = theirs.tokens and copy_tokens(
                self._source.engine, theirs.tokens, self._staging
            )

        def amend() -> None:
            ours.table, ours.tokens, ours.step = self._table, tokens, theirs.step
            ours.origin = Origin(
                theirs.table.dtype, str(theirs.revision), tuple(changes[-_MOST_CHANGES:])
            )
            for keys in unwanted:
                engine.delete_range(*keys)

        self._staging.finish([ours], amend)

    def _has_their_tokens(self) -> bool:
        ours, theirs = self._ours.tokens, self._theirs.tokens
        if not ours or not theirs or replace(ours, number=theirs.number) != theirs:
            return ours is theirs
        here = entries(self._database.engine, ours.number, ours.longest)
        there = entries(self._source.engine, theirs.number, theirs.longest)
        pairs = zip(chain.from_iterable(here), chain.from_iterable(there), strict=True)
        return all(np.array_equal(a, b) for a, b in pairs)  # type: ignore[arg-type]
