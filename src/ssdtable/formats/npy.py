"""NumPy's .npy, and .npz: a zip of them. Object arrays are pickles, and are never loaded."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ssdtable.formats.columns import Column, Kind
from ssdtable.formats.layout import of_rows
from ssdtable.formats.matrix import Matrix, check_matrix, table_dtype
from ssdtable.formats.source import (
    Account,
    Choices,
    Chunk,
    Contents,
    Labels,
    Source,
    rows_per_chunk,
)
from ssdtable.store.arrays import pieces
from ssdtable.store.table import MAX_TOKEN_BYTES
from ssdtable.store.tensors.choosing import choose_tensor
from ssdtable.store.tensors.headers import npy_header
from ssdtable.store.tensors.problems import bad, quoted
from ssdtable.store.transfers import PIECE_BYTES

_ID_ARRAYS = ("ids", "id")
_TOKEN_ARRAYS = ("tokens", "words")  # if they are of strings
_LABEL_KINDS = {"i": Kind.INTEGERS, "u": Kind.INTEGERS, "U": Kind.TEXT, "S": Kind.TEXT}


class _Member(NamedTuple):
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]
    size: int  # of its data, in bytes

    def could_label(self, rows: int) -> bool:
        fits = self.shape in ((rows,), (rows, 1)) and self.size == rows * self.dtype.itemsize > 0
        return fits and self.dtype.kind in _LABEL_KINDS and self.size <= rows * 4 * MAX_TOKEN_BYTES


def open_npy(path: Path, choices: Choices) -> Source:
    with path.open("rb") as file:
        shape, by_column, dtype = npy_header(file)
        strides = (dtype.itemsize, shape[0] * dtype.itemsize) if by_column and shape else None
        matrix = Matrix(path, file.tell(), shape, dtype, strides)
    matrix.check_ends_the_file()
    return matrix.source()


def open_npz(path: Path, choices: Choices) -> Source:
    with zipfile.ZipFile(path) as archive:
        members = {}
        for entry in archive.infolist():
            if entry.filename.endswith(".npy"):
                with archive.open(entry) as file:
                    header = npy_header(file)
                    members[entry.filename[:-4]] = _Member(*header, entry.file_size - file.tell())
    name = choose_tensor(path, {name: each.shape for name, each in members.items()}, choices.tensor)
    shape, by_column, dtype, size = members[name]
    check_matrix(path, shape, dtype)
    (rows, dim), row_bytes = shape, shape[1] * dtype.itemsize
    if size != rows * row_bytes:
        raise bad(path, f"the header says {rows} rows, and the array has {size // row_bytes}")
    label, kind, account = _labelling(path, members, name, choices)

    def matrix(archive: zipfile.ZipFile) -> Iterator[Chunk]:
        if by_column:  # a member can only be read from its start
            with tempfile.TemporaryDirectory(prefix="ssdtable-") as folder:
                yield from open_npy(Path(archive.extract(f"{name}.npy", folder)), choices).chunks()
            return
        with archive.open(f"{name}.npy") as file:
            npy_header(file)
            while data := file.read(rows_per_chunk(dim) * row_bytes):
                yield Chunk(None, np.frombuffer(data, dtype).reshape(-1, dim))

    def chunks() -> Iterator[Chunk]:
        with zipfile.ZipFile(path) as archive:
            if label is None:
                yield from matrix(archive)
                return
            with archive.open(f"{label}.npy") as file:
                item = npy_header(file)[2]
                for _, values, _ in matrix(archive):
                    for piece in pieces(len(values), item.itemsize, PIECE_BYTES):
                        ids = np.frombuffer(file.read(len(values[piece]) * item.itemsize), item)
                        yield Chunk(_labels(ids, kind == "tokens"), values[piece])

    return Source(path, rows, dim, chunks, kind, table_dtype(dtype), account)


def _labelling(
    path: Path, members: Mapping[str, _Member], matrix: str, choices: Choices
) -> tuple[str | None, str | None, Account]:
    """Returns the array of ids and their kind. An array with an id for each row is a column."""
    rows, others = members[matrix].shape[0], [name for name in members if name != matrix]
    usable = [name for name in others if members[name].could_label(rows)]
    columns = [Column(matrix, Kind.LISTS, type="vectors")]
    for name in usable:
        kind = _LABEL_KINDS[members[name].dtype.kind]
        columns.append(Column(name, kind, kind is Kind.INTEGERS, type=str(members[name].dtype)))
    unusable = {
        name: f"array {quoted(name)} is {members[name].shape} of {members[name].dtype}, and ids "
        f"must be {rows} integers or strings that are not pickled"
        for name in others
        if name not in usable
    }
    if choices.id_column in unusable:
        raise bad(path, unusable[choices.id_column])
    texts = [column.name for column in columns if column.kind is Kind.TEXT]
    named = [n for n in _ID_ARRAYS if n in usable] + [n for n in _TOKEN_ARRAYS if n in texts]
    usual = next(iter(named), None)
    layout = of_rows(path, columns, replace(choices, id_column=choices.id_column or usual))
    label = None if layout.label is None else columns[layout.label].name
    doubts = [
        f"{problem}, so rows are numbered in file order"
        for name, problem in unusable.items()
        if label is choices.id_column is None
        and (name in _ID_ARRAYS + _TOKEN_ARRAYS or members[name].dtype.hasobject)
    ]
    note = f'tensor "{matrix}"' + (f', with {layout.labels} from "{label}"' if label else "")
    left_out = tuple(f"tensor {quoted(name)}" for name in others if name != label)
    return label, layout.labels, Account(note, left_out, (*layout.account.doubts, *doubts))


def _labels(ids: NDArray[Any], tokens: bool) -> Labels:
    if not tokens:
        return ids.astype(np.int64)  # a uint64 keeps its bits
    if ids.dtype.kind == "S":
        return list(ids.tolist())
    return [str(each).encode(errors="surrogateescape") for each in ids.tolist()]


def write(file: IO[bytes], contents: Contents) -> None:
    table = contents.table
    dtype = "<f2" if table.dtype == "float16" else "<f4"
    header = {"descr": dtype, "fortran_order": False, "shape": (table.rows, table.dim)}
    npy.write_array_header_1_0(file, header)
    for _, rows in contents.chunks():
        file.write(rows.astype(dtype, copy=False).data)
