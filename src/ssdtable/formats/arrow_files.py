"""Parquet and Arrow files as columns, with those that pandas and Hive keep outside the data."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ssdtable._sizes import KIB, MIB
from ssdtable.formats import arrow_values, cells
from ssdtable.formats.columns import Column, Kind, of_cells
from ssdtable.formats.signatures import explained
from ssdtable.formats.source import NO_COLUMN, Part
from ssdtable.store.tensors.problems import bad, option, quoted

SAMPLE_ROWS = 100

_UNNAMED_INDEX = "__index_level_0__"


class _Computed(NamedTuple):
    """A column that is not stored."""

    type: pa.DataType
    values: Callable[[int, int], pa.Array]  # from a row to before another
    is_index: bool = False
    doubt: str = ""  # about taking it for the ids


@dataclass(frozen=True)
class ArrowFile:
    path: Path
    schema: pa.Schema
    rows: int | None  # an Arrow file does not say
    stored: Callable[[list[str], int], Iterator[pa.RecordBatch]]
    computed: Mapping[str, _Computed] = field(default_factory=dict)

    def batches(self, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        """Yields at least the named columns, in batches of at most `size` rows."""
        done, stored = 0, [name for name in dict.fromkeys(names) if name not in self.computed]
        if twice := [name for name in stored if len(self.schema.get_all_field_indices(name)) > 1]:
            raise bad(
                self.path, f"several of its columns are named {quoted(twice[0])}; rename them"
            )
        for batch in self.stored(stored or self.schema.names[:1], size):
            for name in filter(self.computed.__contains__, dict.fromkeys(names)):
                values = self.computed[name].values(done, done + len(batch))
                batch = batch.append_column(name, values)
            if len(batch):
                yield batch
            done += len(batch)

    def columns(self, sampled: bool) -> list[Column]:
        """If `sampled`, the first cells of each column of strings are read, for what they join."""
        indexes = _indexes(self.schema)
        found = [arrow_values.column(f.name, f.type, f.name in indexes) for f in self.schema]
        texts = [column.name for column in found if column.kind is Kind.TEXT and sampled]
        if texts and (first := next(self.batches(texts, SAMPLE_ROWS), None)):
            found = [_sampled(c, first[c.name]) if c.name in texts else c for c in found]
        others = self.computed.items()
        return found + [arrow_values.column(name, c.type, c.is_index) for name, c in others]

    def count_rows(self) -> int:
        if self.rows is not None:
            return self.rows
        return sum(map(len, self.stored(self.schema.names[:1], 2**62)))


def _sampled(column: Column, values: pa.Array) -> Column:
    seen = of_cells(column.name, [text.strip() for text in arrow_values.texts(values)])
    like = replace(seen, kind=Kind.JOINED) if seen.is_packed else replace(column, cells=seen.cells)
    return replace(like, type=column.type, index=column.index)


def open_files(parts: Sequence[Part]) -> list[ArrowFile]:
    """Opens the parts of one table, which share pandas' index."""
    files = []
    for part in parts:
        with explained(part.path, part.format):
            file = _parquet(part.path) if part.format == "parquet" else _ipc(part.path)
            keys = {name: _key(value) for name, value in part.keys if name not in file.schema.names}
            files.append(replace(file, computed=keys))
    with explained(parts[0].path, parts[0].format):
        indexes = _range_indexes(files)
    return [replace(f, computed={**f.computed, **i}) for f, i in zip(files, indexes, strict=True)]


def _parquet(path: Path) -> ArrowFile:
    def batches(columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        # Without a buffer, it would read a whole row group's column at once. Each has its own.
        buffer = max(2 * MIB // max(2, len(columns)), 4 * KIB)
        with pa.OSFile(bytes(path)) as file:
            parquet = pq.ParquetFile(
                file, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
            yield from parquet.iter_batches(size, columns=columns, use_threads=False)

    with pa.OSFile(bytes(path)) as file:
        parquet = pq.ParquetFile(file)
        return ArrowFile(path, parquet.schema_arrow, parquet.metadata.num_rows, batches)


def _mapped(path: Path) -> tuple[mmap.mmap, pa.Schema, Iterator[pa.RecordBatch]]:
    """Opens a file or a stream. It is mapped, since one batch may be the whole of it."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    if mapped[:6] != b"ARROW1":
        reader = pa.ipc.open_stream(pa.py_buffer(mapped))
        return mapped, reader.schema, iter(reader)
    reader = pa.ipc.open_file(pa.py_buffer(mapped))
    return mapped, reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _ipc(path: Path) -> ArrowFile:
    def batches(columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        mapped, _, whole = _mapped(path)
        for batch in whole:
            chosen = batch.select(columns)
            chosen.validate(full=True)  # Arrow would follow a damaged offset anywhere
            chosen = pa.record_batch(list(map(arrow_values.decodable, chosen.columns)), columns)
            for start in range(0, len(chosen), size):
                yield chosen.slice(start, min(size, len(chosen) - start))
                mapped.madvise(mmap.MADV_DONTNEED)

    return ArrowFile(path, _mapped(path)[1], None, batches)


def _key(text: str) -> _Computed:
    number = cells.integer_id(text)
    value = pa.scalar(text if number is None or abs(number) >= 2**63 else number)
    return _Computed(value.type, lambda start, stop: pa.repeat(value, stop - start))


def _indexes(schema: pa.Schema) -> list[object]:
    return list((schema.pandas_metadata or {}).get("index_columns", ()))


def _range_of(file: ArrowFile) -> tuple[str, range] | None:
    """pandas keeps an evenly spaced index as its start, stop and step, in no column."""
    for index in _indexes(file.schema):
        if isinstance(index, dict):
            name = _UNNAMED_INDEX if index.get("name") is None else str(index["name"])
            if name not in file.schema.names:
                return name, range(index["start"], index["stop"], index["step"])
    return None


def _range_indexes(files: Sequence[ArrowFile]) -> list[dict[str, _Computed]]:
    found = list(map(_range_of, files))
    ranges = [each[1] for each in found if each]
    named = any(each[0] != _UNNAMED_INDEX for each in found if each)
    stored = any(_UNNAMED_INDEX in file.schema.names for file in files)
    ends = [0, *accumulate(map(len, ranges))]
    if not named and not stored:
        # Such an index is only the rows' numbers, in its own part or in the whole.
        starts = [each.start for each in ranges]
        if all(each.step == 1 for each in ranges) and (not any(starts) or starts == ends[:-1]):
            return [{} for _ in files]
    counts = [file.count_rows() if each else 0 for file, each in zip(files, found, strict=True)]
    # A frame that is cut into parts after it has left pandas gives each part the whole index.
    is_whole = len(set(found)) == 1 and not any(file.computed for file in files)
    is_whole = is_whole and [sum(counts)] == [len(each) for each in ranges[:1]]
    indexes: list[dict[str, _Computed]] = []
    for file, each, count, end in zip(files, found, counts, accumulate(counts), strict=True):
        if not each:
            indexes.append({})
            continue
        name, ids = each[0], each[1][end - count : end] if is_whole else each[1]
        problem = f'pandas\' index "{name}" was saved for {len(ids)} rows, and the file has {count}'
        advice = f"save it as a column, or pass {option('id_column', NO_COLUMN)}"
        doubt = "" if len(ids) == count else f"{problem}, so its ids are not known; {advice}"
        values = (
            partial(_fail, file.path, doubt) if doubt and len(files) > 1 else partial(_ids, ids)
        )
        indexes.append({name: _Computed(pa.int64(), values, True, doubt)})
    return indexes


def _ids(index: range, start: int, stop: int) -> pa.Array:
    return pa.array(index.start + index.step * np.arange(start, stop))


def _fail(path: Path, problem: str, start: int, stop: int) -> pa.Array:
    raise bad(path, problem)
