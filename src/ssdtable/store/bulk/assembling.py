"""Makes one block of a table from other blocks of it, cut otherwise. It costs the stored rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError
from ssdtable.store import arrays
from ssdtable.store.arrays import Addresses, Ids, Records
from ssdtable.store.bulk.staging import SstSequence, Staging
from ssdtable.store.fields import LAST_STEP, Layout
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import Codec
from ssdtable.store.rows.storage import Storage
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Shard
from ssdtable.store.tensors.from_files import FromFiles

_CHUNK_BYTES = 8 * MIB


class Area(NamedTuple):
    """A part of a whole table."""

    rows: range
    columns: range

    def __and__(self, other: "Area") -> "Area":
        return Area(
            *(
                range(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(self, other, strict=True)
            )
        )

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


class Block(NamedTuple):
    open: Callable[[], Store]  # read-only
    table: str
    area: Area


class _Source(NamedTuple):
    storage: Storage
    stored: StoredTable
    area: Area


def assemble(staging: Staging, name: str, area: Area, blocks: Sequence[Block]) -> StoredTable:
    """Returns the target that replaces table `name`. The blocks cover `area`, each part once."""
    target, files = staging.target(name, overwrite=True), SstSequence(staging)
    blocks = [block for block in blocks if (block.area & area).size]
    edges = {
        edge for b in blocks for edge in ((b.area & area).rows.start, (b.area & area).rows.stop)
    }
    for index, (start, stop) in enumerate(pairwise(sorted(edges))):
        with ExitStack() as opened:
            sources = [
                _Source(space.storage, space.catalog[block.table], block.area)
                for block in blocks
                if start in block.area.rows
                for space in [workspace_of(opened.enter_context(block.open()))]
            ]
            if index == 0:
                target = _follow(target, area, sources[0])
                if isinstance(target.table.init, FromFiles):
                    staging.space.find_new_files([target])
                    target = target.with_files_at(staging.space.catalog.file_places())
            _check_same_files(target, sources)
            codec = Codec([target], target.fields)
            for ids, found in _stored_rows(sources, range(start, stop)):
                addresses = Addresses.in_table(0, ids - area.rows.start)
                records = codec.initial_records(addresses, staging.space.init_files)
                _combine(target, area, records, ids, zip(sources, found, strict=True))
                files.add(codec.keys(addresses), codec.encode(addresses, records))
    files.finish()
    return target


def _follow(target: StoredTable, area: Area, source: _Source) -> StoredTable:
    """Returns the target with the source's initial rows, optimizer and step."""
    stored = source.stored
    theirs, zero_id = stored.table, stored.table.zero_id
    if zero_id is not None:
        whole = zero_id + source.area.rows.start
        zero_id = whole - area.rows.start if whole in area.rows else None
    place = theirs.shard or Shard(theirs.name)
    moved = Shard(
        place.of,
        place.row_offset + area.rows.start - source.area.rows.start,
        place.column_offset + area.columns.start - source.area.columns.start,
    )
    is_narrower = isinstance(theirs.init, FromFiles) and len(area.columns) < theirs.init.shape[1]
    shard = moved if target.table.shard or moved != Shard(place.of) or is_narrower else None
    table = replace(target.table, init=theirs.init, shard=shard, zero_id=zero_id)
    target = target._replace(
        table=table, key=stored.key, step=stored.step, written_step=stored.written_step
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
    sources: Sequence[_Source], rows: range
) -> Iterator[tuple[Ids, list[tuple[Ids, Records]]]]:
    """Yields the ids that any source has, in order, with what each has of them."""
    codecs = [Codec([source.stored], source.stored.fields) for source in sources]
    most = max(1, _CHUNK_BYTES // sum(codec.widest_value + 32 for codec in codecs) // len(codecs))
    start = rows.start
    while start < rows.stop:
        found = []
        for (storage, stored, area), codec in zip(sources, codecs, strict=True):
            first = start - area.rows.start
            ids, records = storage.scan(stored, codec, first, most)
            found.append((ids + area.rows.start, records))
        start = min([rows.stop, *(int(ids[-1]) + 1 for ids, _ in found if len(ids) == most)])
        found = [
            (ids[ids < start], records.take(slice((ids < start).sum()))) for ids, records in found
        ]
        yield np.unique(np.concatenate([ids for ids, _ in found])), found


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
        places, shared = ids.searchsorted(own_ids), (source.area & area).columns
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
