"""Sets two versions of a table side by side, a stretch of ids at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable._sizes import MIB
from ssdtable.store import arrays
from ssdtable.store.arrays import Addresses, Bytes, Ids
from ssdtable.store.manifest import StoredTable, Tokens
from ssdtable.store.rows import access
from ssdtable.store.rows.codec import Codec
from ssdtable.store.rows.storage import Storage

_CHUNK_BYTES = 8 * MIB


class Rows(NamedTuple):
    ids: Ids  # ascending
    values: Bytes

    def take(self, chosen: NDArray[np.bool_]) -> "Rows":
        return Rows(self.ids[chosen], self.values[chosen])


class Version:
    """A flushed table. Its rows are the stored ones, and those of the ids `in_files`."""

    def __init__(self, storage: Storage, stored: StoredTable, in_files: range = range(0)) -> None:
        self.stored = stored
        self._storage, self._codec, self._in_files = storage, Codec([stored]), in_files

    def scan(self, first: int, most: int) -> Rows:
        ids, records = self._storage.scan(self.stored, self._codec, first, most)
        if not (in_files := self._in_files[max(first, 0) :][:most]):
            return Rows(ids, records.rows)
        return self._fetch(np.union1d(ids, np.arange(in_files.start, in_files.stop))[:most])

    def find(self, ids: Ids) -> Rows:
        found, records = self._storage.find(self.stored, self._codec, ids)
        in_files = ids[(ids >= 0) & (ids < len(self._in_files))]
        if np.isin(in_files, found).all():
            return Rows(found, records.rows)
        return self._fetch(np.union1d(found, in_files))

    def _fetch(self, ids: Ids) -> Rows:
        return Rows(ids, self._storage.fetch(self._codec, Addresses.in_table(0, ids))[0].rows)


def side_by_side(
    new: Version, old: Version | None, listed: Iterable[Ids] | None
) -> Iterator[tuple[Rows, Rows]]:
    """Yields both versions' rows in ascending stretches: those of the `listed` ids, or all."""
    row_bytes = access.scan_row_bytes(new.stored)
    if listed is None or old is None:
        yield from _scan(new, old, max(1, _CHUNK_BYTES // row_bytes))
        return
    for chunk in listed:
        for piece in arrays.pieces(len(chunk), row_bytes, _CHUNK_BYTES):
            yield new.find(chunk[piece]), old.find(chunk[piece])


def _scan(new: Version, old: Version | None, most: int) -> Iterator[tuple[Rows, Rows]]:
    first = INT64_MIN
    while first <= INT64_MAX:
        now = new.scan(first, most)
        was = old.scan(first, most) if old else Rows(now.ids[:0], now.values[:0])
        end = min([INT64_MAX, *(int(each.ids[-1]) for each in (now, was) if len(each.ids) == most)])
        yield now.take(now.ids <= end), was.take(was.ids <= end)
        first = end + 1


class Difference(NamedTuple):
    written: Rows  # those that are new, or have other bytes
    replaced: int  # how many of them are not new
    gone: Ids


def difference(new: Rows, old: Rows) -> Difference:
    differs = ~np.isin(new.ids, old.ids, assume_unique=True)
    stays = np.isin(old.ids, new.ids, assume_unique=True)
    replaced = np.zeros(0, bool)
    if stays.any():
        differs[~differs] = replaced = (new.values[~differs] != old.values[stays]).any(axis=1)
    return Difference(new.take(differs), int(replaced.sum()), old.ids[~stays])


def keeps_tokens(new: Storage, now: Tokens | None, old: Storage, was: Tokens | None) -> bool:
    """Returns whether every id that had a token still has the same one."""
    if not (now and was):
        return now is was
    if now.count < was.count:
        return False
    width = max(now.longest, was.longest)
    chunks = zip(old.entries(was.number, width), new.entries(now.number, width), strict=False)
    return all(
        np.array_equal(before.values, after.values[: len(before.ids)])
        and np.array_equal(before.lengths, after.lengths[: len(before.ids)])
        for before, after in chunks
    )
