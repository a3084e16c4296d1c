"""Parquet and Arrow: a column of lists for the rows, and perhaps one of ids."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from ssdtable._sizes import MIB
from ssdtable.formats.source import (
    Choices,
    Chunk,
    Contents,
    Labels,
    Source,
    check_shape,
    find_column,
    id_column,
    rows_per_chunk,
)
from ssdtable.store.tensors.problems import bad, listing

# Gives batches of the columns named, of at most so many rows.
_Batches = Callable[[list[str], int], Iterator[pa.RecordBatch]]


def open_parquet(path: Path, choices: Choices) -> Source:
    def batches(columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        # Without a buffer, it would read a whole row group's column at once.
        with pa.OSFile(bytes(path)) as file:
            parquet = pq.ParquetFile(
                file, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True
            )
            yield from parquet.iter_batches(size, columns=columns, use_threads=False)

    with pa.OSFile(bytes(path)) as file:
        parquet = pq.ParquetFile(file)
        return _source(path, choices, parquet.schema_arrow, parquet.metadata.num_rows, batches)


def _ipc(path: Path) -> tuple[mmap.mmap, pa.Schema, Iterator[pa.RecordBatch]]:
    """A file or a stream. It is mapped, since one batch may be the whole of it."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    if mapped[:6] != b"ARROW1":
        reader = pa.ipc.open_stream(pa.py_buffer(mapped))
        return mapped, reader.schema, iter(reader)
    reader = pa.ipc.open_file(pa.py_buffer(mapped))
    return mapped, reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def open_arrow(path: Path, choices: Choices) -> Source:
    def batches(columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        mapped, _, whole = _ipc(path)
        for batch in whole:
            chosen = batch.select(columns)
            chosen.validate(full=True)  # Arrow would follow a damaged offset anywhere
            for start in range(0, len(chosen), size):
                yield chosen.slice(start, size)
                mapped.madvise(mmap.MADV_DONTNEED)

    return _source(path, choices, _ipc(path)[1], None, batches)


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def _element(kind: pa.DataType) -> pa.DataType:
    """That of a list; null for any other type."""
    kind = _storage(kind)
    listed = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return kind.value_type if listed else pa.null()


def _vector_field(path: Path, schema: pa.Schema, wanted: str | None) -> pa.Field:
    if wanted is not None:
        field = schema.field(find_column(path, schema.names, wanted))
        if not types.is_floating(element := _element(field.type)) and not types.is_integer(element):
            raise bad(path, f'column "{field.name}" is of {field.type}, not lists of numbers')
        return field
    found = [field for field in schema if types.is_floating(_element(field.type))]
    if len(found) == 1:
        return found[0]
    shown = listing([f"{field.name} ({field.type})" for field in found or schema])
    problem = "several columns are lists of floats" if found else "no column is of lists of floats"
    raise bad(path, f"{problem}; choose with --vector-column from {shown}")


def _label_kind(path: Path, field: pa.Field, choices: Choices) -> str:
    kind = _storage(field.type)
    if types.is_integer(kind):
        return "tokens" if choices.string_ids else "ids"
    if "string" in str(kind) or "binary" in str(kind):
        return "tokens"
    problem = f'column "{field.name}" is of {kind}, and ids must be integers or strings'
    raise bad(path, f"{problem}; choose another with --id-column, or none")


def _range_indexes(schema: pa.Schema) -> dict[str, tuple[int, int]]:
    """pandas keeps an evenly spaced index as its start and step, in no column."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = [each for each in indexes if isinstance(each, dict) and each.get("name")]
    return {str(each["name"]): (each["start"], each["step"]) for each in ranges}


def _source(
    path: Path, choices: Choices, schema: pa.Schema, rows: int | None, batches: _Batches
) -> Source:
    vector = _vector_field(path, schema, choices.vector_column)
    spaced = _range_indexes(schema)
    fields = [*schema, *(pa.field(name, pa.int64()) for name in spaced)]
    index = id_column(path, [field.name for field in fields], choices.id_column)
    label = None if index is None else fields[index]
    kind = label and _label_kind(path, label, choices)
    element = _element(vector.type)
    first = next((batch.column(0) for batch in batches([vector.name], 1) if len(batch)), None)
    if first is None:
        return Source(path, 0, 1, lambda: iter(()))
    _check_present(path, first, 0, "the vector is null")
    dim = len(_plain(first)[0])
    check_shape(path, 1, dim)

    def chunks() -> Iterator[Chunk]:
        done = 0
        names = [vector.name, *([label.name] if label and label.name not in spaced else [])]
        for batch in batches(names, rows_per_chunk(dim)):
            if label and label.name in spaced:
                start, step = spaced[label.name]
                ids = pa.array(start + step * np.arange(done, done + len(batch)))
                batch = batch.append_column(label, ids)
            labels = label and _labels(path, batch.column(label.name), done, kind == "tokens")
            yield Chunk(labels, _rows(path, batch.column(vector.name), done, dim))
            done += len(batch)

    if rows is None:
        rows = max(1, path.stat().st_size * 8 // (dim * element.bit_width))
    note = f'column "{vector.name}"' + (f', with {kind} from "{label.name}"' if label else "")
    dtype = "float16" if types.is_float16(element) else "float32"
    return Source(path, rows, dim, chunks, kind, dtype, note)


def _plain(column: pa.Array) -> pa.Array:
    if types.is_dictionary(column.type):
        return column.dictionary_decode()
    return getattr(column, "storage", column)


def _check_present(path: Path, column: pa.Array, first: int, problem: str, dim: int = 1) -> None:
    if column.null_count:
        raise bad(path, problem, f"row {first + pc.index(column.is_null(), True).as_py() // dim}")


def _labels(path: Path, column: pa.Array, first: int, tokens: bool) -> Labels:
    column = _plain(column)
    _check_present(path, column, first, "the id is null")
    if not tokens:
        ids: Labels = column.to_numpy().astype(np.int64)  # a uint64 keeps its bits
        return ids
    text = column.cast(pa.string()) if types.is_integer(column.type) else column
    return list(text.cast(pa.large_binary()).to_numpy(zero_copy_only=False))


def _rows(path: Path, column: pa.Array, first: int, dim: int) -> Any:
    column = _plain(column)
    _check_present(path, column, first, "the vector is null")
    lengths = column.value_lengths().to_numpy()
    for at in np.flatnonzero(lengths != dim)[:1]:
        raise bad(path, f"it has {lengths[at]} values, not {dim}", f"row {first + at}")
    values = column.flatten()
    _check_present(path, values, first, "a value is null", dim)
    return values.to_numpy().reshape(-1, dim)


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
