"""Makes one block of a table from other blocks of it, cut otherwise. It costs the stored rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError
from ssdtable.store import arrays
from ssdtable.store.arrays import Addresses, Ids, Records
from ssdtable.store.bulk.staging import SstSequence, Staging
from ssdtable.store.fields import LAST_STEP, Layout
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import Codec
from ssdtable.store.rows.sketch import Sketch
from ssdtable.store.rows.storage import Storage
from ssdtable.store.spread import HASHES, hash_of
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Shard
from ssdtable.store.tensors.from_files import FromFiles

_CHUNK_BYTES = 8 * MIB


class Area(NamedTuple):
    """A part of a whole table.

    A block numbers its rows from 0. If it is `hashed`, it has the ids whose hashes are in `rows`
    instead, and does not renumber them.
    """

    rows: range
    columns: range
    hashed: bool = False

    @classmethod
    def whole(cls, rows: int | None, dim: int) -> "Area":
        return cls(HASHES if rows is None else range(rows), range(dim), rows is None)

    @property
    def first_id(self) -> int:
        """The id in the whole table that the block calls 0."""
        return 0 if self.hashed else self.rows.start

    @property
    def ids(self) -> range:
        """The range that its ids in the whole table are in."""
        return range(INT64_MIN, INT64_MAX + 1) if self.hashed else self.rows

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        places = hash_of(ids) if self.hashed else ids
        return np.asarray((places >= self.rows.start) & (places < self.rows.stop))

    def may_overlap(self, other: "Area") -> bool:
        rows = _common(self.rows, other.rows) if self.hashed == other.hashed else self.rows
        return bool(rows and other.rows and _common(self.columns, other.columns))


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class Block(NamedTuple):
    open: Callable[[], Store]  # read-only
    table: str
    area: Area


class _Source(NamedTuple):
    storage: Storage
    stored: StoredTable
    area: Area


def assemble(staging: Staging, name: str, area: Area, blocks: Sequence[Block]) -> StoredTable:
    """Returns the target that replaces table `name`.

    The blocks cover `area`, each part once, and any two have the same rows or none in common.
    """
    target, files = staging.target(name, overwrite=True), SstSequence(staging)
    blocks = [block for block in blocks if block.area.may_overlap(area)]
    bands = sorted({block.area.rows for block in blocks}, key=lambda rows: rows.start)
    sketch = None
    for index, band in enumerate(bands):
        with ExitStack() as opened:
            sources = [
                _Source(space.storage, space.catalog[block.table], block.area)
                for block in blocks
                if block.area.rows == band
                for space in [workspace_of(opened.enter_context(block.open()))]
            ]
            if index == 0:
                target = _follow(target, area, sources[0])
                if isinstance(target.table.init, FromFiles):
                    staging.space.find_new_files([target])
                    target = target.with_files_at(staging.space.catalog.file_places())
                sketch = Sketch(target.table) if _has_counts(area, sources[0]) else None
            elif sources[0].area.hashed:  # its ids lie among those of the bands before it
                files.finish()
                files = SstSequence(staging)
            _check_same_files(target, sources)
            _copy(staging, target, area, sources, files)
            if sketch and (number := sources[0].stored.counts):
                sketch.load(sources[0].storage.queue, number)
    files.finish()
    if sketch:
        target = target._replace(counts=(number := staging.take_numbers()))
        pages = SstSequence(staging)
        for keys, values in sketch.entries(number):
            pages.add(keys, values)
        pages.finish()
    return target


def _copy(
    staging: Staging,
    target: StoredTable,
    area: Area,
    sources: Sequence[_Source],
    files: SstSequence,
) -> None:
    codec = Codec([target], target.fields)
    for ids, found in _stored_rows(sources, area):
        addresses = Addresses.in_table(0, ids - area.first_id)
        records = codec.initial_records(addresses, staging.space.init_files)
        _combine(target, area, records, ids, zip(sources, found, strict=True))
        files.add(codec.keys(addresses), codec.encode(addresses, records))


def _has_counts(area: Area, source: _Source) -> bool:
    """Counts for admission can be carried over only where ids keep their numbers."""
    return area.hashed and source.area.hashed and bool(source.stored.counts)


def _follow(target: StoredTable, area: Area, source: _Source) -> StoredTable:
    """Returns the target with the source's initial rows, optimizer and step."""
    stored = source.stored
    theirs, zero_id = stored.table, stored.table.zero_id
    if zero_id is not None:
        whole = zero_id + source.area.first_id
        zero_id = whole - area.first_id if whole in area.ids else None
    place = theirs.shard or Shard(theirs.name)
    moved = Shard(
        place.of,
        place.row_offset + area.first_id - source.area.first_id,
        place.column_offset + area.columns.start - source.area.columns.start,
    )
    is_narrower = isinstance(theirs.init, FromFiles) and len(area.columns) < theirs.init.shape[1]
    shard = moved if target.table.shard or moved != Shard(place.of) or is_narrower else None
    table = replace(target.table, init=theirs.init, shard=shard, zero_id=zero_id)
    if area.hashed and not table.admit_after:
        table = replace(table, admit_after=theirs.admit_after, sketch_bytes=theirs.sketch_bytes)
    if _has_counts(area, source):
        table = replace(table, sketch_bytes=theirs.sketch_bytes)
        target = target._replace(counted_step=stored.counted_step)
    target = target._replace(
        table=table,
        key=stored.key,
        step=stored.step,
        written_step=stored.written_step,
        step_times=stored.step_times,
    )
    fields = [
        replace(f, count=1 if f.row_wise or f == LAST_STEP else table.dim) for f in stored.fields
    ]
    return target.trained_with(stored.optimizer, tuple(fields)) if stored.optimizer else target


def _check_same_files(target: StoredTable, sources: Sequence[_Source]) -> None:
    """Rows that a source still has in files would be lost if the target had another init."""
    for table in (source.stored.table for source in sources):
        if isinstance(table.init, FromFiles) and table.init != target.table.init:
            raise InvalidValueError(
                f'block "{table.name}" starts from files, and other blocks of its table do not; '
                "bulk_init all of them or none"
            )


def _stored_rows(
    sources: Sequence[_Source], wanted: Area
) -> Iterator[tuple[Ids, list[tuple[Ids, Records]]]]:
    """Yields the area's ids that any source has, in order, with what each has of them."""
    codecs = [Codec([source.stored], source.stored.fields) for source in sources]
    most = max(1, _CHUNK_BYTES // sum(codec.widest_value + 32 for codec in codecs) // len(codecs))
    span = _common(sources[0].area.ids, wanted.ids)
    start = span.start
    while start < span.stop:
        found = []
        for (storage, stored, area), codec in zip(sources, codecs, strict=True):
            ids, records = storage.scan(stored, codec, start - area.first_id, most)
            found.append((ids + area.first_id, records))
        last = min([span.stop - 1, *(int(ids[-1]) for ids, _ in found if len(ids) == most)])
        found = [
            (ids[kept], records.take(kept))
            for ids, records in found
            for kept in [np.flatnonzero((ids <= last) & wanted.holds(ids))]
        ]
        yield np.unique(np.concatenate([ids for ids, _ in found])), found
        start = last + 1


def _starts(fields: Layout) -> dict[str | None, int]:
    starts = accumulate((field.count for field in fields), initial=0)
    return dict(zip((field.name for field in fields), starts, strict=False))


def _combine(
    target: StoredTable,
    area: Area,
    out: Records,
    ids: Ids,
    parts: Iterator[tuple[_Source, tuple[Ids, Records]]],
) -> None:
    """A row-wise field is a mean over columns, so each source counts by its share of them."""
    rows, ours = arrays.widen(target.table, out.rows), _starts(target.fields)
    for source, (own_ids, records) in parts:
        places, shared = ids.searchsorted(own_ids), _common(source.area.columns, area.columns)
        to, origin = shared.start - area.columns.start, shared.start - source.area.columns.start
        count, theirs = len(shared), _starts(source.stored.fields)
        values = arrays.widen(source.stored.table, records.rows)
        rows[places, to : to + count] = values[:, origin : origin + count]
        for field in (field for field in target.fields if field.name in theirs):
            here, there = out.state[:, ours[field.name] :], records.state[:, theirs[field.name] :]
            if field == LAST_STEP:
                steps, last = here[:, 0].view(np.uint32), there[:, 0].view(np.uint32)
                steps[places] = np.maximum(steps[places], last)
            elif not field.row_wise:
                here[places, to : to + count] = there[:, origin : origin + count]
            elif count == len(area.columns):
                here[places, 0] = there[:, 0]
            else:
                here[places, 0] += (there[:, 0] - field.initial) * (count / len(area.columns))
    out.rows[:] = arrays.narrow(target.table, ids, rows)
