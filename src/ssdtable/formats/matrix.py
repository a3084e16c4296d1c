"""A matrix at a known place in a file.

It is read, not mapped: a mapping's pages would count as the process's memory, and a file that
shrank meanwhile would kill it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdtable.formats.source import NO_ACCOUNT, Account, Chunk, Source, check_shape, rows_per_chunk
from ssdtable.store.table import DTYPES
from ssdtable.store.tensors.problems import bad, quoted

BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # NumPy has none


@dataclass(frozen=True)
class Matrix:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, int] | None = None  # in bytes; by default, row after row

    def __post_init__(self) -> None:
        check_matrix(self.path, self.shape, self.dtype)

    @property
    def _steps(self) -> tuple[int, int]:
        return self.strides or (self.shape[1] * self.dtype.itemsize, self.dtype.itemsize)

    def end(self, rows: int) -> int:
        """The offset just past so many rows."""
        down, across = self._steps
        last = (rows - 1) * down + (self.shape[1] - 1) * across
        return self.offset + (last + self.dtype.itemsize if rows else 0)

    def source(
        self, account: Account = NO_ACCOUNT, read: Callable[[int, int], Any] | None = None
    ) -> Source:
        rows, dim = self.shape
        size, reader = self.path.stat().st_size, read or self.read
        if self.end(rows) > size:
            whole = max(0, (size - self.end(1)) // max(1, self._steps[0]) + 1)
            problem = f"the file is cut off, or its header is wrong: it says {rows} rows of {dim}"
            raise bad(self.path, problem, f"row {whole}")

        def chunks() -> Iterator[Chunk]:
            for start in range(0, rows, step := rows_per_chunk(dim)):
                yield Chunk(None, reader(start, min(start + step, rows)))

        return Source(self.path, rows, dim, chunks, None, table_dtype(self.dtype), account, reader)

    def check_ends_the_file(self) -> None:
        if (extra := self.path.stat().st_size - self.end(self.shape[0])) > 0:
            claim = "the header says {} rows of {}".format(*self.shape)
            raise bad(self.path, f"{claim}, and {extra} more bytes follow them")

    def read(self, start: int, stop: int) -> NDArray[Any]:
        (down, across), dim, item = self._steps, self.shape[1], self.dtype.itemsize
        count, first = stop - start, self.offset + start * down
        with self.path.open("rb", 0) as file:
            if across <= down:
                data: Any = np.empty(self.end(count) - self.offset, np.uint8)
                self._fill(file.fileno(), data, first, start)
            else:  # column after column
                data = np.empty((dim, (count - 1) * down + item), np.uint8)
                for column in range(dim):
                    self._fill(file.fileno(), data[column], first + column * across, start)
                across = data.shape[1]
        rows: NDArray[Any] = np.ndarray((count, dim), self.dtype, data, strides=(down, across))
        if self.dtype == BFLOAT16:
            rows = np.left_shift(rows["bfloat16"], 16, dtype=np.uint32).view(np.float32)
        return rows

    def _fill(self, descriptor: int, out: NDArray[np.uint8], offset: int, row: int) -> None:
        if os.preadv(descriptor, [out.data], offset) != len(out):
            raise bad(self.path, "the file was cut off while it was being read", f"row {row}")


def check_matrix(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if len(shape) != 2:
        raise bad(path, f"its array has shape {shape}; it must be 2-D, a row for each id")
    if dtype.kind not in "fiu" and dtype != BFLOAT16:
        raise bad(path, f"its array is of {dtype}; it must be of real numbers")
    check_shape(path, *shape)


def tensor_account(
    note: str, rows: int, others: Mapping[str, tuple[Sequence[int], bool]]
) -> Account:
    """`others` has each tensor that is left out, with its shape and whether it could hold ids."""
    doubts = (
        f"{quoted(name)} could be the ids, but rows are numbered in file order; "
        "to load rows under their ids, save both in an npz or a Parquet file"
        for name, (shape, is_ids) in others.items()
        if is_ids and tuple(shape) in ((rows,), (rows, 1))
    )
    return Account(note).leaving_out((f"tensor {quoted(name)}" for name in others), doubts)


def named_dtype(path: Path, name: str) -> np.dtype[Any]:
    """Little-endian, for torch's name of a dtype."""
    if name == "bfloat16":
        return BFLOAT16
    if name not in np.sctypeDict:
        raise bad(path, f"its tensor is of {name}; save it as float32, float16 or bfloat16")
    return np.dtype(name).newbyteorder("<")


def table_dtype(dtype: np.dtype[Any]) -> str:
    name = "bfloat16" if dtype == BFLOAT16 else dtype.name
    return name if name in DTYPES else "float32"
