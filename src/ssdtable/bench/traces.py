"""A user's ids from a file, a column for each feature. Only which ids are equal matters."""

from array import array
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset
from numpy.typing import NDArray

from ssdtable.formats import delimited
from ssdtable.formats.columns import ID
from ssdtable.formats.registry import by_extension
from ssdtable.formats.source import bad, find_column, reading
from ssdtable.formats.text import NUMBER
from ssdtable.store.arrays import Ids

_CRITEO_FIELDS, _CRITEO_IDS = 40, range(14, 40)


class Column(NamedTuple):
    name: str
    ids: Ids
    offsets: Ids  # `[samples + 1]`: a sample may have any number of ids


def read_trace(path: Path, wanted: Sequence[str] | None, samples: int) -> list[Column]:
    readers = {"npy": _from_npy, "parquet": _from_parquet}
    kind = "parquet" if path.is_dir() else by_extension(path)
    with reading(path):
        columns = readers.get(kind or "", _from_text)(path, wanted, samples)
    if not any(len(column.ids) for column in columns):
        raise bad(path, "it has no column of ids; those are of integers or text")
    return columns


def _chosen(
    path: Path, names: list[str], wanted: Sequence[str] | None, usual: Sequence[int]
) -> Sequence[int]:
    return [find_column(path, names, name) for name in wanted] if wanted else usual


def _from_npy(path: Path, wanted: Sequence[str] | None, samples: int) -> list[Column]:
    ids: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    if ids.dtype.kind not in "iu" or not 1 <= ids.ndim <= 3 or ids.size == 0:
        problem = f"its array is {ids.shape} of {ids.dtype}"
        raise bad(
            path,
            f"{problem}, not [samples], [samples, features] or [samples, features, ids] integers",
        )
    ids = ids[:samples].reshape(min(samples, len(ids)), *(*ids.shape[1:], 1, 1)[:2])
    names, offsets = list(map(str, range(ids.shape[1]))), np.arange(len(ids) + 1) * ids.shape[2]
    chosen = _chosen(path, names, wanted, range(len(names)))
    return [Column(names[at], np.asarray(ids[:, at], np.int64).ravel(), offsets) for at in chosen]


def _from_parquet(path: Path, wanted: Sequence[str] | None, samples: int) -> list[Column]:
    data = pyarrow.dataset.dataset(path)
    kinds = [str(getattr(field.type, "value_type", field.type)) for field in data.schema]
    usual = [
        at for at, kind in enumerate(kinds) if "int" in kind or "string" in kind or "binary" in kind
    ]
    names = [data.schema.names[at] for at in _chosen(path, data.schema.names, wanted, usual)]
    table = data.head(samples, columns=list(dict.fromkeys(names)))
    return [_arrow_column(name, table[name].combine_chunks()) for name in names]


def _arrow_column(name: str, values: pa.Array) -> Column:
    offsets = np.arange(len(values) + 1)
    if "list" in str(values.type):
        offsets = np.append(0, np.cumsum(values.value_lengths().fill_null(0).to_numpy()))
        values = values.flatten()
    present = np.append(0, values.is_valid().to_numpy(zero_copy_only=False).cumsum())
    ids = values.drop_null().dictionary_encode().indices.to_numpy().astype(np.int64)
    return Column(name, ids, present[offsets])


def _from_text(path: Path, wanted: Sequence[str] | None, samples: int) -> list[Column]:
    sample, rows = delimited.cells(path)
    first = sample[0]
    criteo = len(first) == _CRITEO_FIELDS and first[0] in ("0", "1")
    header = not criteo and not any(NUMBER.fullmatch(cell) for cell in first)
    names = first if header else list(map(str, range(len(first))))
    below = [row for row in sample[header:] if len(row) == len(first)]
    usual = [
        at
        for at, cells in enumerate(zip(*below, strict=True))
        if any(cells)
        and not any(NUMBER.fullmatch(c) and not ID.fullmatch(c) and not c.isalnum() for c in cells)
    ]
    chosen = _chosen(path, names, wanted, _CRITEO_IDS if criteo else usual)
    numbers: dict[str, int] = {"": -1}
    found = array("q")
    for line, row in islice(rows, header, header + samples):
        if not max(chosen, default=0) < len(row) or any(map(str.strip, row[len(first) :])):
            raise bad(path, f"it has {len(row)} cells, not {len(first)}", f"line {line}")
        found.extend([numbers.setdefault(row[at].strip(), len(numbers)) for at in chosen])
    table = np.asarray(found).reshape(-1, len(chosen) or 1).T
    return [
        Column(names[at], ids[ids >= 0], np.append(0, (ids >= 0).cumsum()))
        for at, ids in zip(chosen, table, strict=False)
    ]
