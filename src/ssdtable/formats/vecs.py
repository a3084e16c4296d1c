"""The formats of nearest-neighbour benchmarks.

In .fvecs and .bvecs, each row starts with its dim, as an int32. In .fbin, the file starts with its
rows and dim, as two uint32s.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdtable.formats.matrix import Matrix
from ssdtable.formats.source import Choices, Source
from ssdtable.store.tensors.problems import bad


def _header(path: Path, count: int) -> list[int]:
    numbers: list[int] = np.fromfile(path, "<u4", count).tolist()
    if len(numbers) < count:
        raise bad(path, "the file is cut off within its header")
    return numbers


def _open_prefixed(path: Path, dtype: np.dtype[Any]) -> Source:
    (dim,) = _header(path, 1)
    stride = 4 + dim * dtype.itemsize
    rows, rest = divmod(path.stat().st_size, stride)
    matrix = Matrix(path, 4, (rows, dim), dtype, (stride, dtype.itemsize))
    prefixes = Matrix(path, 0, (rows, 1), np.dtype("<u4"), (stride, 4))

    def read(start: int, stop: int) -> NDArray[Any]:
        dims = prefixes.read(start, stop)[:, 0]
        for at in np.flatnonzero(dims != dim)[:1]:
            raise bad(path, f"it has {dims[at]} values, not {dim}", f"row {start + at}")
        return matrix.read(start, stop)

    if rest:
        read(0, min(rows, 2**20 // stride))
        problem = f"the file is cut off, or not all its rows have {dim} values"
        raise bad(path, problem, f"row {rows}")
    return matrix.source(read=read)


def open_fvecs(path: Path, choices: Choices) -> Source:
    return _open_prefixed(path, np.dtype("<f4"))


def open_bvecs(path: Path, choices: Choices) -> Source:
    return _open_prefixed(path, np.dtype("u1"))


def open_fbin(path: Path, choices: Choices) -> Source:
    matrix = Matrix(path, 8, tuple(_header(path, 2)), np.dtype("<f4"))
    matrix.check_ends_the_file()
    return matrix.source()
