"""A user's ids from a file, a column for each feature. Only which ids are equal matters."""

import re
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
from ssdtable.formats.columns import ID, INDEX_NAMES
from ssdtable.formats.registry import by_extension
from ssdtable.formats.source import find_column
from ssdtable.formats.text import NUMBER
from ssdtable.store.arrays import Ids
from ssdtable.store.tensors.problems import bad, reading

_CRITEO_FIELDS = (39, 40)  # without the label, and with it
_CRITEO_IDS = 26
_CRITEO_ID = re.compile(r"[0-9a-f]{8}")
_BAG = re.compile(r"-?\d+( +-?\d+)+")
_ARROW_IDS = re.compile(r"u?int\d+|(large_)?(string|binary)(_view)?")


class Column(NamedTuple):
    name: str
    ids: Ids
    offsets: Ids  # `[samples + 1]`: a sample may have any number of ids


class Trace(NamedTuple):
    columns: list[Column]
    left_out: list[str]


def read_trace(path: Path, wanted: Sequence[str] | None, samples: int) -> Trace:
    readers = {"npy": _from_npy, "parquet": _from_parquet}
    kind = "parquet" if path.is_dir() else by_extension(path)
    if kind not in (None, "text", "csv", *readers):
        raise bad(path, f"ids cannot be read from {kind}; save them as npy, Parquet or CSV")
    with reading(path):
        trace = readers.get(kind or "", _from_text)(path, wanted, samples)
    if not any(len(column.ids) for column in trace.columns):
        raise bad(path, "it has no column of ids; those are of integers or text")
    return trace


def _chosen(
    path: Path, names: list[str], wanted: Sequence[str] | None, usual: Sequence[int]
) -> tuple[Sequence[int], list[str]]:
    """With the names of the others."""
    chosen = [find_column(path, names, name) for name in wanted] if wanted else usual
    return chosen, [name for at, name in enumerate(names) if at not in chosen]


def _from_npy(path: Path, wanted: Sequence[str] | None, samples: int) -> Trace:
    ids: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    if ids.dtype.kind not in "iu" or not 1 <= ids.ndim <= 3 or ids.size == 0:
        problem = f"its array is {ids.shape} of {ids.dtype}"
        shapes = "[samples], [samples, features] or [samples, features, ids]"
        raise bad(path, f"{problem}, not {shapes} integers")
    ids = ids[:samples].reshape(min(samples, len(ids)), *(*ids.shape[1:], 1, 1)[:2])
    names, offsets = list(map(str, range(ids.shape[1]))), np.arange(len(ids) + 1) * ids.shape[2]
    chosen, left_out = _chosen(path, names, wanted, range(len(names)))
    columns = [Column(names[at], ids[:, at].astype(np.int64).ravel(), offsets) for at in chosen]
    return Trace(columns, left_out)


def _from_parquet(path: Path, wanted: Sequence[str] | None, samples: int) -> Trace:
    data = pyarrow.dataset.dataset(path)
    names = data.schema.names
    usual = [
        at
        for at, field in enumerate(data.schema)
        if _ARROW_IDS.fullmatch(str(getattr(field.type, "value_type", field.type)))
        and not field.name.startswith("__index_level_")  # pandas'
    ]
    chosen, left_out = _chosen(path, names, wanted, usual)
    table = data.head(samples, columns=list({names[at] for at in chosen}))
    columns = [_arrow_column(names[at], table[names[at]].combine_chunks()) for at in chosen]
    return Trace(columns, left_out)


def _arrow_column(name: str, values: pa.Array) -> Column:
    offsets = np.arange(len(values) + 1)
    if "list" in str(values.type):
        offsets = np.append(0, np.cumsum(values.value_lengths().fill_null(0).to_numpy()))
        values = values.flatten()
    present = np.append(0, values.is_valid().to_numpy(zero_copy_only=False).cumsum())
    ids = values.drop_null().dictionary_encode().indices.to_numpy().astype(np.int64)
    return Column(name, ids, present[offsets])


def _from_text(path: Path, wanted: Sequence[str] | None, samples: int) -> Trace:
    sample, rows = delimited.cells(path)
    if not sample or sample[0][0].startswith("{"):
        raise bad(path, "it is not a table of cells; save the ids as CSV or Parquet")
    titles = _title_rows(sample)
    sample, rows = sample[titles:], islice(rows, titles, None)
    first = sample[0]
    unnamed = first[0] == "" and first[1:] == list(map(str, range(len(first) - 1)))  # pandas'
    header = unnamed or not any(map(_has_numbers, first))
    names = first if header else list(map(str, range(len(first))))
    below = list(zip(*(row for row in sample[header:] if len(row) == len(first)), strict=True))
    chosen, left_out = _chosen(path, names, wanted, _usual_columns(names, below))
    numbers: dict[str, int] = {}
    found = [(array("q"), array("q", [0])) for _ in chosen]
    for line, row in islice(rows, header, header + samples):
        if not max(chosen, default=0) < len(row) or any(map(str.strip, row[len(first) :])):
            raise bad(path, f"it has {len(row)} cells, not {len(first)}", f"line {line}")
        for at, (ids, offsets) in zip(chosen, found, strict=True):
            for item in _items(row[at].strip()):
                ids.append(numbers.setdefault(item, len(numbers)))
            offsets.append(len(ids))
    columns = zip(chosen, found, strict=True)
    return Trace([Column(names[at], *map(np.asarray, both)) for at, both in columns], left_out)


def _has_numbers(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _BAG.fullmatch(cell) or cell.startswith("["))


def _title_rows(sample: Sequence[Sequence[str]]) -> int:
    """Lone cells of text above a table of several columns, such as Excel's `sep=`."""
    for count, row in enumerate(sample):
        if any(row[1:]):
            return count
        if _has_numbers(row[0]):
            break
    return 0


def _items(cell: str) -> list[str]:
    if cell[:1] == "[" and cell[-1] == "]":
        return cell[1:-1].replace(",", " ").split()
    return cell.split() if not cell or _BAG.fullmatch(cell) else [cell]


def _usual_columns(names: Sequence[str], columns: Sequence[Sequence[str]]) -> Sequence[int]:
    features = [cell for cells in columns[-_CRITEO_IDS:] for cell in cells if cell]
    if len(columns) in _CRITEO_FIELDS and all(map(_CRITEO_ID.fullmatch, features)):
        return range(len(columns))[-_CRITEO_IDS:]

    def is_fraction(item: str) -> bool:
        return bool(NUMBER.fullmatch(item)) and not ID.fullmatch(item) and not item.isalnum()

    return [
        at
        for at, cells in enumerate(columns)
        if any(cells)
        and not (at == 0 and names[0] in INDEX_NAMES)
        and not any(is_fraction(item) for cell in cells for item in _items(cell))
    ]
