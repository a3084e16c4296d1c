"""Parquet and Arrow. `layout.py` says what their columns are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ssdtable.formats import arrow_values
from ssdtable.formats.arrow_files import SAMPLE_ROWS, ArrowFile, open_files
from ssdtable.formats.columns import Column, Kind, series
from ssdtable.formats.layout import of_rows
from ssdtable.formats.source import (
    Choices,
    Chunk,
    Contents,
    Part,
    Source,
    check_shape,
    rows_per_chunk,
)
from ssdtable.store.tensors.problems import bad, reading


def open_parts(parts: Sequence[Part], choices: Choices) -> Iterator[Source]:
    for file in open_files(parts):
        with reading(file.path):
            source = _source(file, choices)
        yield source


def _source(file: ArrowFile, choices: Choices) -> Source:
    path, columns = file.path, file.columns(sampled=False)
    nothing = Source(path, 0, 1, lambda: iter(()))
    if file.rows == 0:
        return nothing
    has_lists = any(column.kind is Kind.LISTS and not column.whole for column in columns)
    wanted = choices.vector_column
    if not has_lists or (wanted and not any(c.is_packed and c.name == wanted for c in columns)):
        columns = _marking_whole_floats(file, file.columns(sampled=True))
    layout = of_rows(path, columns, choices)
    names = [columns[at].name for at in layout.vector]
    label = None if layout.label is None else columns[layout.label].name
    if (first := next(file.batches(names[:1], 1), None)) is None:
        return nothing
    dim = len(names)
    if layout.packed:
        known = columns[layout.vector[0]].length
        dim = known or arrow_values.first_length(first[names[0]], partial(_fault, path, 0))
    check_shape(path, 1, dim)

    def chunks() -> Iterator[Chunk]:
        done = 0
        for batch in file.batches(names if label is None else [*names, label], rows_per_chunk(dim)):
            fault, labels = partial(_fault, path, done), None
            if label is not None:
                labels = arrow_values.labels(batch[label], layout.tokens, fault)
            if layout.packed:
                yield Chunk(labels, arrow_values.packed_rows(batch[names[0]], dim, fault))
            else:
                yield Chunk(labels, arrow_values.wide_rows(batch.select(names).columns, fault))
            done += len(batch)

    stored = [file.schema.field(name).type for name in names if name not in file.computed]
    elements = set(map(arrow_values.element, stored))
    dtype = "float16" if elements == {pa.float16()} else "float32"
    bits = max((each.bit_width for each in elements if pa.types.is_primitive(each)), default=64)
    rows = file.rows or max(1, path.stat().st_size * 8 // (dim * bits))
    doubts = [each.doubt for name, each in file.computed.items() if name == label and each.doubt]
    account = layout.account.leaving_out((), doubts)
    return Source(path, rows, dim, chunks, layout.labels, dtype, account, names=names)


def _marking_whole_floats(file: ArrowFile, columns: list[Column]) -> list[Column]:
    """pandas turns ids and counts into floats once they have had a gap, so the type cannot tell."""
    stem = series(columns)  # columns such as e0 and e1 are values, and may be thousands
    names = [c.name for c in columns if c.kind is Kind.NUMBERS and (not stem or c.stem != stem)]
    if not names or (first := next(file.batches(names, SAMPLE_ROWS), None)) is None:
        return columns
    whole = {name for name in names if arrow_values.are_varied_integers(first[name])}
    return [replace(c, whole=True) if c.name in whole else c for c in columns]


def _fault(path: Path, first: int, problem: str, at: int) -> Exception:
    return bad(path, problem, f"row {first + at}")


def _id_type(contents: Contents) -> pa.DataType:
    if not contents.tokens:
        return pa.int64()
    try:
        for ids, _ in contents.chunks():
            b" ".join(contents.tokens(ids)).decode()
    except UnicodeDecodeError:
        return pa.binary()
    return pa.string()


def write(file: IO[bytes], contents: Contents) -> None:
    dim, dtype = contents.table.dim, "f2" if contents.table.dtype == "float16" else "f4"
    id_type = _id_type(contents)
    schema = pa.schema({"id": id_type, "vector": pa.list_(pa.from_numpy_dtype(dtype), dim)})
    with pq.ParquetWriter(
        file, schema, compression="none", use_dictionary=False, write_page_checksum=True
    ) as writer:
        for ids, rows in contents.chunks():
            labels = pa.array(contents.tokens(ids) if contents.tokens else ids, id_type)
            vectors = pa.FixedSizeListArray.from_arrays(rows.astype(dtype).ravel(), dim)
            writer.write_batch(pa.record_batch([labels, vectors], schema=schema))
