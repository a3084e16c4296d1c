"""A user's ids from a file, a column for each feature. Only which ids are equal matters."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ssdtable.formats import arrow_values, cells, columns, compression, folders, layout
from ssdtable.formats.arrow_files import ArrowFile, open_files
from ssdtable.formats.columns import Kind
from ssdtable.formats.registry import by_extension
from ssdtable.formats.sheets import open_sheet
from ssdtable.formats.signatures import explained
from ssdtable.formats.source import Part
from ssdtable.store.arrays import Ids
from ssdtable.store.tensors.headers import check_is_file, npy_header
from ssdtable.store.tensors.problems import bad, option, reading, warn

_BATCH_ROWS = 2**16


class Wanted(NamedTuple):
    """What the user says to read. None leaves a choice to the file."""

    samples: int
    columns: Sequence[str] | None = None
    bags: Sequence[str] | None = None
    header: bool | None = None


class Column(NamedTuple):
    name: str
    ids: Ids
    offsets: Ids  # `[samples + 1]`: a sample may have any number of ids


class Trace(NamedTuple):
    columns: list[Column]
    left_out: list[str]
    bags: list[str]  # the columns whose text was split into several ids


def read_trace(path: Path, wanted: Wanted) -> Trace:
    with explained(path, by_extension(path)):
        if path.is_dir():
            has_arrow = any(by_extension(file) == "arrow" for file in folders.files_in(path))
            parts, account = folders.parts_of(path, None if has_arrow else "parquet")
            for doubt in account.doubts:
                warn(path, doubt)
            trace = _from_arrow(parts, wanted)
        else:
            check_is_file(path)
            trace = _from_file(path, wanted)
    if not any(len(column.ids) for column in trace.columns):
        raise bad(path, "it has no column of ids; those are of integers or text")
    return trace


def _from_file(path: Path, wanted: Wanted) -> Trace:
    kind = by_extension(compression.inner_name(path))
    if kind in (None, "text", "csv"):
        return _from_text(path, wanted)
    if kind not in ("npy", "parquet", "arrow"):
        raise bad(path, f"ids cannot be read from {kind}; save them as npy, Parquet or CSV")
    if compression.is_compressed(path):
        raise bad(path, f"the {kind} format cannot be read while it is compressed; unpack it first")
    return _from_npy(path, wanted) if kind == "npy" else _from_arrow([Part(path, kind)], wanted)


def _features(path: Path, found: Sequence[columns.Column], wanted: Wanted) -> layout.Features:
    if wanted.header is not None and any(column.type for column in found):
        raise bad(path, f"{option('header')} means nothing for a file that is not text")
    features = layout.of_features(path, found, wanted.columns, wanted.bags)
    for doubt in features.doubts:
        warn(path, doubt)
    return features


def _trace(read: list[Column], found: Sequence[columns.Column], features: layout.Features) -> Trace:
    left_out = [column.name for at, column in enumerate(found) if at not in features.chosen]
    return Trace(read, left_out, [found[at].name for at in features.bags])


def _splitter(column: columns.Column) -> Callable[[str], list[str]]:
    return partial(cells.bag, between=cells.separator("".join(column.cells)))


def _from_npy(path: Path, wanted: Wanted) -> Trace:
    with path.open("rb") as file:
        shape, _, dtype = npy_header(file)
    if dtype.kind not in "iu" or not 1 <= len(shape) <= 3 or 0 in shape:
        shapes = "[samples], [samples, features] or [samples, features, ids]"
        raise bad(path, f"its array is {shape} of {dtype}, not {shapes} integers")
    ids: NDArray[Any] = np.lib.format.open_memmap(path, "r")[: wanted.samples]
    ids = ids.reshape(len(ids), *(*shape[1:], 1, 1)[:2])
    names, offsets = map(str, range(ids.shape[1])), np.arange(len(ids) + 1) * ids.shape[2]
    found = [columns.Column(name, Kind.INTEGERS, True, type=str(dtype)) for name in names]
    features = _features(path, found, wanted)
    read = [Column(str(at), ids[:, at].astype(np.int64).ravel(), offsets) for at in features.chosen]
    return _trace(read, found, features)


def _from_arrow(parts: Sequence[Part], wanted: Wanted) -> Trace:
    files = open_files(parts)
    first = next((file for file in files if file.rows != 0), files[0])
    # An evenly spaced index and a folder's name are no features, unless they are asked for.
    found = [
        replace(column, kind=Kind.OTHER) if column.name in first.computed else column
        for column in first.columns(sampled=True)
    ]
    features = _features(first.path, found, wanted)
    tables = list(_head(files, [found[at].name for at in features.chosen], wanted.samples))
    if not tables:
        raise bad(first.path, "it has no rows")
    table, read = pa.concat_tables(tables, promote_options="permissive"), []
    for at in features.chosen:
        name, values = found[at].name, table[found[at].name].combine_chunks()
        if at in features.bags and not arrow_values.is_list(values.type):
            values = pa.array(
                map(_splitter(found[at]), arrow_values.texts(values)), pa.list_(pa.string())
            )
        read.append(_arrow_column(name, values))
    return _trace(read, found, features)


def _head(files: Sequence[ArrowFile], names: Sequence[str], samples: int) -> Iterator[pa.Table]:
    """Yields the first rows. A part may lack a column, whose cells there are then null."""
    for file in files:
        present = [name for name in names if name in (*file.schema.names, *file.computed)]
        with reading(file.path):
            for batch in file.batches(present, _BATCH_ROWS):
                some = batch.slice(0, samples)
                yield pa.table(list(map(arrow_values.plain, some.columns)), some.schema.names)
                if not (samples := samples - len(some)):
                    return


def _arrow_column(name: str, values: pa.Array) -> Column:
    offsets = np.arange(len(values) + 1)
    if arrow_values.is_list(values.type):
        offsets = np.append(0, np.cumsum(values.value_lengths().fill_null(0).to_numpy()))
        values = arrow_values.plain(arrow_values.decodable(values.flatten()))
    present = np.append(0, values.is_valid().to_numpy(zero_copy_only=False).cumsum())
    ids = values.dictionary_encode().indices.drop_null().to_numpy().astype(np.int64)
    return Column(name, ids, present[offsets])


def _from_text(path: Path, wanted: Wanted) -> Trace:
    sheet = open_sheet(path, wanted.header)
    found = sheet.columns
    features = _features(path, found, wanted)
    # Among numbers, a cell that joins several is a bag even if none of the first cells was.
    watched = [at for at, c in enumerate(found) if c.kind is not Kind.TEXT and wanted.bags is None]
    splitters = list(map(_splitter, found))
    numbers: dict[str, int] = {}
    read = [(at, at in features.bags, array("q"), array("q", [0])) for at in features.chosen]
    rows = filter(None, (row for _, row in sheet.records(max(features.chosen, default=0) + 1)))
    for row in islice(rows, wanted.samples):
        for at, is_bag, ids, offsets in read:
            if cell := row[at].strip():
                joins = not cell.isalnum() and (is_bag or (at in watched and cells.is_bag(cell)))
                for item in splitters[at](cell) if joins else (cell,):
                    ids.append(numbers.setdefault(item, len(numbers)))
            offsets.append(len(ids))
    done = [Column(found[at].name, *map(np.asarray, both)) for at, _, *both in read]
    return _trace(done, found, features)
