"""Bulk load: a user's rows, in any order and any size of piece, into sorted files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MAX, INT64_MIN, Progress
from ssdtable._sizes import MIB, Size, parse_size
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store import arrays
from ssdtable.store.arrays import Bytes, Ids
from ssdtable.store.bulk import sorter
from ssdtable.store.bulk.naming import Namer
from ssdtable.store.bulk.ranges import Range, write_ranges
from ssdtable.store.bulk.staging import SstSequence, Staging, disk_bytes, staged
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access, tokens
from ssdtable.store.rows.codec import keys_of
from ssdtable.store.table import Table
from ssdtable.store.workspace import Workspace

PIECE_BYTES = 1 * MIB  # converted at a time; the temporaries are a few times this

_Part = tuple[Any, Any]  # ids, a range of them or tokens; and rows


def load_budget(table: Table, chunk_bytes: Size) -> int:
    return parse_size("chunk_bytes", chunk_bytes, 2 * sorter.bytes_per_row(1 + table.row_bytes))


class Loader:
    """Input goes straight into files for as long as it ascends, and the rest is sorted.

    Ids are checked against `bounds`, which is the target's table unless that may grow.
    """

    def __init__(
        self, staging: Staging, target: StoredTable, bounds: Table, budget: int, expected: int
    ) -> None:
        self._staging = staging
        self._target = target
        self._bounds = bounds
        self._budget = budget
        self._expected = expected
        self._width = 1 + bounds.row_bytes
        self._ascending = SstSequence(staging, "ascending")
        self._sorter: sorter.Sorter | None = None
        self._namer: Namer | None = None
        self._recorder = staging.recorder_for(target)
        self.count, self.lowest, self.highest = 0, INT64_MAX, INT64_MIN
        staging.check_free_space(disk_bytes(expected, self._width), "free some")

    def add(self, labels: NDArray[Any] | list[bytes], rows: NDArray[Any]) -> None:
        """Takes ids or tokens for about `PIECE_BYTES` of rows."""
        given = self._number(labels) if isinstance(labels, list) else labels
        ids = arrays.checked_ids(self._bounds, given)
        values = np.empty((len(ids), self._width), np.uint8)
        values[:, 0], values[:, 1:] = 0, arrays.narrow(self._bounds, ids, rows)
        if self._recorder and self._recorder.is_whole:
            self._recorder.add(keys_of(self._target.number, ids))
        ordered = 0 if self._sorter else self._ascending_count(ids)
        self._ascending.add(keys_of(self._target.number, ids[:ordered]), values[:ordered])
        if ordered < len(ids):
            self._sort(ids[ordered:], values[ordered:])
        self.count += len(ids)
        self.lowest, self.highest = (
            int(ids.min(initial=self.lowest)),
            int(ids.max(initial=self.highest)),
        )

    def _ascending_count(self, ids: Ids) -> int:
        """The same rows ascend however the input is cut, as resuming needs."""
        if self.count and len(ids) and ids[0] <= self.highest:
            return 0
        falls = np.flatnonzero(ids[1:] <= ids[:-1])
        return int(falls[0]) + 1 if len(falls) else len(ids)

    def _sort(self, ids: Ids, values: Bytes) -> None:
        if not self._sorter:
            needed = disk_bytes(2 * self._expected - self.count, self._width)
            advice = "ids that are out of order need room to be sorted"
            self._staging.check_free_space(needed, advice)
            budget = self._budget * 3 // 4 if self._namer else self._budget
            prefix, writer = self._staging.folder / "rows", self._staging.writer
            self._sorter = sorter.Sorter(prefix, self._width, budget, writer)
        self._sorter.add(ids, values)

    def _number(self, given: list[bytes]) -> Ids:
        if not self._namer:
            self._check_room_for_tokens()
            self._namer = Namer(self._staging, self._target.tokens, self._budget // 4)
        return self._namer.number(given)

    def _check_room_for_tokens(self) -> None:
        target, space = self._target, self._staging.space
        first = target.tokens.count if target.tokens else INT64_MIN
        with space.transaction():
            taken = access.first_stored(space, target, first)
        if taken is not None:
            problem = (
                f"row {taken} stored without a token, where new tokens would go; "
                "delete such rows first"
                if target.tokens
                else "rows but no tokens, so tokens cannot be matched to them; overwrite it, or "
                "use another table"
            )
            raise InvalidValueError(f'table "{target.table.name}" has {problem}')

    @property
    def repeated_tokens(self) -> int:
        return self._namer.repeats if self._namer else 0

    def add_range(
        self, count: int, fill: Callable[[Ids, Bytes], None], progress: Progress | None
    ) -> None:
        """Takes ids 0 to `count - 1`. On any thread, `fill` writes the stored form of some rows."""

        def entries(first: int, keys: Bytes, values: Bytes) -> None:
            ids = np.arange(first, first + len(keys))
            keys[:] = keys_of(self._target.number, ids)
            fill(ids, values[:, 1:])

        write_ranges(self._staging, [Range(self._target, count, entries)], self._budget, progress)
        self.count, self.lowest, self.highest = count, 0, count - 1
        self._recorder = None  # a load that is resumed skips the rows of its finished files

    def finish(self, rows: int | None) -> Table:
        """Makes the rows the table's, and `rows` its size. Returns the table as it then is."""
        target = self._target
        self._ascending.finish()
        merged = SstSequence(self._staging, "sorted")
        for ids, values in self._sorter.sorted() if self._sorter else ():
            merged.add(keys_of(target.number, ids), values)
        merged.finish()
        named = self._namer.finish() if self._namer else target.tokens
        self._staging.finish(
            [target._replace(table=replace(target.table, rows=rows), tokens=named)], self._recorder
        )
        return self._staging.space.catalog[target.table.name].table


def bulk_load(
    space: Workspace,
    name: str,
    source: Any,
    chunk_bytes: Size,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    with space.transactions.job(write=True):
        table = space.catalog[name].table
        budget = load_budget(table, chunk_bytes)
        parts, count = _parts(table, source)
        with staged(space) as staging:
            target, kinds = staging.target_to_load(name, overwrite=overwrite), set()
            loader = Loader(staging, target, table, budget, count or 0)
            for part in _unlocked(space, parts):
                for labels, rows in _pieces(table, part, min(PIECE_BYTES, budget // 4)):
                    kinds.add(isinstance(labels, list))
                    if len(kinds) > 1:
                        raise InvalidTypeError("a bulk load takes ids or tokens, not some of each")
                    loader.add(labels, rows)
                    if progress:
                        progress(loader.count * table.row_bytes, count and count * table.row_bytes)
            loader.finish(table.rows)


def _parts(table: Table, source: Any) -> tuple[Iterable[_Part], int | None]:
    """Returns the source as pairs of ids and rows, and the number of rows if it is known."""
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


def _unlocked(space: Workspace, parts: Iterable[_Part]) -> Iterator[_Part]:
    """Lets go of the store while the source runs, since it may use it from other threads."""
    source, end = iter(parts), object()
    while True:
        with space.transactions.letting_others_in():
            part: Any = next(source, end)
        if part is end:
            return
        yield part


def _pieces(table: Table, part: object, size: int) -> Iterator[tuple[Any, NDArray[Any]]]:
    """Yields a piece at a time, since one part may be a file mapped whole."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise InvalidTypeError(
            f"each item for bulk_load must be a pair (ids, rows), not {type(part).__name__}"
        )
    labels = _labels(part[0])
    rows = part[1] if hasattr(part[1], "shape") else arrays.as_array("rows", part[1])
    arrays.check_rows_shape(table, (len(labels),), rows)
    for piece in arrays.pieces(len(labels), 4 * table.dim + 8, size):
        some = labels[piece]
        if isinstance(some, range):
            some = np.arange(some.start, some.stop, some.step)
        yield some, arrays.as_array("rows", rows[piece])


def _labels(given: Any) -> range | list[bytes] | NDArray[Any]:
    if isinstance(given, range):
        return given
    if isinstance(given, list) and given and isinstance(given[0], str | bytes):
        return tokens.encoded(given)
    ids = arrays.as_array("ids", given)
    if ids.ndim != 1:
        raise InvalidValueError(f"ids has shape {ids.shape}; bulk_load needs one dimension")
    return ids
