"""CSV and TSV. `columns.py` says what their columns are."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MIN
from ssdtable._sizes import KIB
from ssdtable.formats import text
from ssdtable.formats.columns import Columns, integer_id, list_items, work_out
from ssdtable.formats.source import Choices, Chunk, Labels, Source
from ssdtable.store.tensors.problems import bad

_CHUNK_CHARACTERS = 512 * KIB  # as Python's strings, cells take several times their length
_SAMPLE_ROWS = 1000
_AFTER_QUOTE = re.compile(r'" +(\r?\n?)\Z')  # trailing spaces, which a strict reader refuses
_LISTS = re.compile(rb"\s*(\[[^\[\]]*\]\s*)+")  # whose commas are no delimiters


class _Dialect(NamedTuple):
    delimiter: str
    quoting: int
    skipinitialspace: bool

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        if self.delimiter == "::":  # MovieLens's
            tabbed = (line.replace("::", "\t") for line in lines)
            return self._replace(delimiter="\t").reader(tabbed, strict)
        return csv.reader(lines, strict=strict, **self._asdict())


def _decoded(file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")


def _sample_rows(data: bytes, dialect: _Dialect) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):
        for row in islice(dialect.reader(_decoded(io.BytesIO(data))), _SAMPLE_ROWS):
            if any(cells := [cell.strip() for cell in row]):
                rows.append(cells)
    return rows


def _dialect(data: bytes) -> _Dialect:
    """The one that gives the most numbers. `csv.Sniffer` takes decimal commas for delimiters."""

    def score(dialect: _Dialect) -> tuple[float, int]:
        rows = _sample_rows(data, dialect)[-20:]
        cells = [cell for row in rows for cell in row[:50] if cell]
        plain = [c for c in cells if text.NUMBER.fullmatch(c) or c[0] + c[-1] in ("[]", "{}")]
        return sum(map(len, plain)) / max(1, sum(map(len, cells))), len(_sample_rows(data, dialect))

    def spaced(delimiter: str) -> bool:
        """Only if there is always a space after it; otherwise a space may be a token's."""
        return data.count(delimiter.encode()) == data.count(f"{delimiter} ".encode())

    dialects = [_Dialect(each, csv.QUOTE_MINIMAL, spaced(each)) for each in ",\t;|"]
    # Many programs write TSV without quoting, and a token may be a quote.
    return max([*dialects, _Dialect("\t", csv.QUOTE_NONE, False)], key=score)


def open_delimited(path: Path, choices: Choices) -> Source:
    data, share = text.sample(path)
    dialect = _dialect(data)
    if not (sample := _sample_rows(data, dialect)):
        raise bad(path, "it has no rows, or a cell of its first is over the limit of 128 KiB")
    full = [row for row in sample if any(map(text.NUMBER.fullmatch, row))] or sample[-1:]
    width = statistics.mode(map(len, [*sample[: sample.index(full[0])][-1:], *full, *full]))
    columns = work_out(path, sample, width, choices)
    first = sample[columns.skipped] + [""] * width
    dim = len(list_items(first[columns.vector[0]])) if columns.listed else len(columns.vector)
    kind = None if columns.label is None else "tokens" if columns.tokens else "ids"
    names = [f'"{columns.names[at]}"' for at in columns.vector]
    note = f"column {names[0]}" if len(names) == 1 else f"columns {names[0]} to {names[-1]}"
    note += "" if columns.label is None else f', with {kind} from "{columns.names[columns.label]}"'
    rows = int(
        max(len(sample), len(data.splitlines()) if len(sample) == _SAMPLE_ROWS else 0) / share
    )
    return Source(path, rows, dim, partial(_chunks, path, dialect, columns, dim), kind, note=note)


def cells(path: Path) -> tuple[list[list[str]], Iterator[tuple[int, list[str]]]]:
    """Any such file's first rows, and all of them with their lines. Blank ones are left out."""
    data, _ = text.sample(path)

    def splits_evenly(dialect: _Dialect) -> tuple[bool, bool]:
        widths = list(map(len, _sample_rows(data, dialect))) or [1]
        even = len(set(widths)) == 1 < widths[0]
        return even, even or (dialect.delimiter != " " and statistics.mode(widths) > 1)

    dialects = [_Dialect(each, csv.QUOTE_MINIMAL, True) for each in (*"\t;|,", "::", " ")]
    dialect = dialects[0] if _LISTS.fullmatch(data) else max(dialects, key=splits_evenly)
    rows = ((line, row) for line, row in _rows(path, dialect) if any(map(str.strip, row)))
    return _sample_rows(data, dialect), rows


def _rows(path: Path, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line. Read leniently, a stray quote would swallow the rows after it."""
    with _decoded(text.opened(path)) as file:
        reader, line = dialect.reader(_lines(path, file), strict=True), 1
        try:
            for row in reader:
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            problem = f"a quote is stray or not closed, or a cell is too long ({error})"
            raise bad(path, problem, f"line {line}") from None


def _lines(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, text.MAX_LINE_BYTES), ""), 1):
        if len(line) == text.MAX_LINE_BYTES:
            raise text.too_long(path, number)
        yield _AFTER_QUOTE.sub(r'"\1', line) if '" ' in line[-80:] else line


def _records(path: Path, dialect: _Dialect, columns: Columns) -> Iterator[tuple[int, list[str]]]:
    """The rows of data."""
    width, gap, seen = len(columns.names), None, 0
    needed = 1 + max(*columns.vector, columns.label or 0)
    for line, row in _rows(path, dialect):
        if not any(map(str.strip, row)):
            # Without ids it may be a row of nulls, and skipping it would renumber the rest.
            if len(row) > 1 and columns.label is None and seen >= columns.skipped:
                gap = gap or line
        elif (seen := seen + 1) > columns.skipped:
            if gap:
                raise bad(path, "all its values are empty; delete it, or fill it in", f"line {gap}")
            if len(row) < needed or (len(row) != width and _is_ragged(row, width)):
                raise bad(path, f"it has {len(row)} cells, not {width}", f"line {line}")
            yield line, row


def _is_ragged(row: list[str], width: int) -> bool:
    """Not for a delimiter more or less at the end."""
    return any(map(str.strip, row[width:])) or len(row) < width - 1


def _chunks(path: Path, dialect: _Dialect, columns: Columns, dim: int) -> Iterator[Chunk]:
    records = _records(path, dialect, columns)
    while True:
        lines, cells, labels, size = [], [], [], 0
        for line, row in records:
            if columns.listed:
                values = list_items(row[columns.vector[0]])
            else:
                values = list(map(row.__getitem__, columns.vector))
            if len(values) != dim:
                raise bad(path, f"it has {len(values)} values, not {dim}", f"line {line}")
            lines.append(line)
            cells += values
            labels += [] if columns.label is None else [row[columns.label]]
            if (size := size + 8 * dim + sum(map(len, labels[-1:]))) > _CHUNK_CHARACTERS:
                break
        if not lines:
            return
        named = None if columns.label is None else _labels(path, labels, lines, columns.tokens)
        yield Chunk(named, _numbers(path, cells, lines, columns.comma).reshape(-1, dim), lines)


def _numbers(path: Path, cells: list[str], lines: list[int], comma: bool) -> NDArray[np.float64]:
    # Python would also read "1_000", and digits of other scripts.
    table = str.maketrans({",": ".", ".": "!", "_": "!"} if comma else {"_": "!"})
    pointed = "\0".join(cells).translate(table).split("\0")
    with suppress(ValueError):
        if len(pointed) == len(cells):
            return np.array(pointed, np.float64)
    at = next(at for at, cell in enumerate(cells) if not _is_float(cell.translate(table)))
    cell, dim = cells[at].strip(), len(cells) // len(lines)
    problem = f'is "{cell:.40}", which is not a number' if cell else "is empty"
    if text.NUMBER.fullmatch(cell):
        problem += f" in a file with decimal {'commas' if comma else 'points'}"
    raise bad(path, f"value {at % dim + 1} of {dim} {problem}", f"line {lines[at // dim]}")


def _is_float(cell: str) -> bool:
    with suppress(ValueError):
        return float(cell) is not None
    return False


def _labels(path: Path, cells: Sequence[str], lines: Sequence[int], tokens: bool) -> Labels:
    ids = []
    for cell, line in zip(cells, lines, strict=True):
        problem = ""
        if not cell:
            problem = "the id is empty"
        elif tokens and "\n" in cell:
            problem = "the token holds a newline; close its quote, or choose another --id-column"
        elif not tokens:
            if (number := integer_id(cell.strip())) is not None and INT64_MIN <= number < 2**64:
                ids.append(number % 2**64)
            else:
                problem = f'the id "{cell:.40}" is not a 64-bit integer; try --string-ids'
        if problem:
            raise bad(path, problem, f"line {line}")
    if tokens:
        return [cell.encode(errors="surrogateescape") for cell in cells]
    return np.array(ids, np.uint64).view(np.int64)
