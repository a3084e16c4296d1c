"""NumPy's .npy, and .npz: a zip of them. Object arrays are pickles, and are never loaded."""

import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ssdtable.formats.matrix import Matrix, check_matrix, table_dtype
from ssdtable.formats.source import Choices, Chunk, Contents, Source, rows_per_chunk
from ssdtable.store.tensors.choosing import choose_tensor
from ssdtable.store.tensors.headers import npy_header
from ssdtable.store.tensors.problems import bad


def open_npy(path: Path, choices: Choices) -> Source:
    with path.open("rb") as file:
        shape, by_column, dtype = npy_header(file)
        strides = (dtype.itemsize, shape[0] * dtype.itemsize) if by_column and shape else None
        matrix = Matrix(path, file.tell(), shape, dtype, strides)
    matrix.check_ends_the_file()
    return matrix.source()


def open_npz(path: Path, choices: Choices) -> Source:
    with zipfile.ZipFile(path) as archive:
        headers, sizes = {}, {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    headers[member.filename[:-4]] = npy_header(file)
                    sizes[member.filename[:-4]] = member.file_size - file.tell()
    name = choose_tensor(path, {name: each[0] for name, each in headers.items()}, choices.tensor)
    shape, by_column, dtype = headers[name]
    check_matrix(path, shape, dtype)
    (rows, dim), row_bytes = shape, shape[1] * dtype.itemsize
    if sizes[name] != rows * row_bytes:
        raise bad(
            path, f"the header says {rows} rows, and the array has {sizes[name] // row_bytes}"
        )

    def chunks() -> Iterator[Chunk]:
        with zipfile.ZipFile(path) as archive:
            if by_column:  # a member can only be read from its start
                with tempfile.TemporaryDirectory(prefix="ssdtable-") as folder:
                    unpacked = Path(archive.extract(f"{name}.npy", folder))
                    yield from open_npy(unpacked, choices).chunks()
                return
            with archive.open(f"{name}.npy") as file:
                npy_header(file)
                while data := file.read(rows_per_chunk(dim) * row_bytes):
                    yield Chunk(None, np.frombuffer(data, dtype).reshape(-1, dim))

    return Source(path, rows, dim, chunks, None, table_dtype(dtype), f'tensor "{name}"')


def write(file: IO[bytes], contents: Contents) -> None:
    table = contents.table
    dtype = "<f2" if table.dtype == "float16" else "<f4"
    header = {"descr": dtype, "fortran_order": False, "shape": (table.rows, table.dim)}
    npy.write_array_header_1_0(file, header)
    for _, rows in contents.chunks():
        file.write(rows.astype(dtype, copy=False).data)
