"""Delimited text as a sheet of cells: its delimiter, any titles, its header and its rows."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from ssdtable.formats import cells, compression, text
from ssdtable.formats.columns import LABEL_NAMES, Column, Kind, of_cells
from ssdtable.store.tensors.problems import bad

_SAMPLE_ROWS = 1000
_SCORED_ROWS = 20
_SCORED_CELLS = 50
_AFTER_QUOTE = re.compile(r'" +(\r?\n?)\Z')  # trailing spaces, which a strict reader refuses
_JSON = re.compile(rb'\s*(\[\s*)?{\s*"')
_INDEX_NAMES = ("", "Unnamed: 0")  # pandas' and R's

_Rows = list[list[str]]


class _Dialect(NamedTuple):
    delimiter: str
    quoting: int
    skipinitialspace: bool

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        if self.delimiter == "::":  # MovieLens's
            tabbed = (line.replace("::", "\t") for line in lines)
            return self._replace(delimiter="\t").reader(tabbed, strict)
        return csv.reader(lines, strict=strict, **self._asdict())


@dataclass(frozen=True)
class Sheet:
    path: Path
    dialect: _Dialect
    titles: list[str]  # the lines above the header, or above the first row
    named: bool  # it has a header
    unsure: bool  # its first row counts up, so it may be a header, and is taken for data
    columns: list[Column]
    rows: int  # an estimate

    def records(self, fewest: int) -> Iterator[tuple[int, list[str]]]:
        """Yields each row of data with its first line. A row of delimiters alone has no cells.

        A row must have `fewest` cells, and nothing past the last column.
        """
        width, above, line, blank = len(self.columns), len(self.titles) + self.named, 1, 0
        has_begun = not above
        with compression.opened(self.path) as raw, _decoded(raw) as file:
            # Read leniently, a stray quote would swallow the rows after it.
            reader = self.dialect.reader(_lines(self.path, file), strict=True)
            try:
                for row in reader:
                    if not any(map(str.strip, row)):
                        if (blank := blank + 1) > text.MAX_BLANK_LINES:
                            raise text.too_blank(self.path, f"line {line - text.MAX_BLANK_LINES}")
                        if len(row) > 1 and has_begun and self.dialect.delimiter != " ":
                            yield line, []
                    elif above:
                        above, blank, has_begun = above - 1, 0, above == 1 and self.named
                    elif len(row) < fewest or any(map(str.strip, row[width:])):
                        problem = f"it has {len(row)} cells, not {width}"
                        raise bad(self.path, problem, f"line {line}")
                    else:
                        blank, has_begun = 0, True
                        yield line, row
                    line = reader.line_num + 1
            except csv.Error as error:
                problem = f"a quote is stray or not closed, or a cell is too long ({error})"
                raise bad(self.path, problem, f"line {line}") from None


def open_sheet(path: Path, header: bool | None) -> Sheet:
    """Works out the sheet from the start of the file. `header` is None to tell from that too."""
    data, share = text.sample(path)
    if _JSON.match(data):
        raise bad(path, "it is JSON, and not a table of cells; save it as CSV or Parquet")
    dialect, sample = _split(data)
    if not sample:
        raise bad(path, "it has no rows, or a cell of its first is over the limit of 128 KiB")
    width = _width(sample)
    skipped = next((at for at, row in enumerate(sample) if not _is_title(row, width)), 0)
    # R's header is one cell short, and so may have passed for the last title.
    for at in range(max(0, skipped - 1), skipped + 1) if header is not False else ():
        if _lacks_corner(sample[at], [row for row in sample[at + 1 :] if len(row) == width]):
            sample[at], skipped, header = ["", *sample[at]], at, True
            break
    first, rest = sample[skipped], [row for row in sample[skipped + 1 :] if len(row) == width]
    first = [*first, *[""] * width][:width]
    header = _is_header(first, rest) if header is None else header
    if header and not rest:
        raise bad(path, "it has no rows with as many cells as its header")
    names = [name.removeprefix("# ") for name in first] if header else list(map(str, range(width)))
    indexed = names[0] in _INDEX_NAMES and width > 1
    columns = [
        of_cells(names[at], below, index=indexed and at == 0 and any(below))
        for at, below in enumerate(zip(*(rest if header else [first, *rest]), strict=True))
    ]
    titles = [" ".join(filter(None, row)) for row in sample[:skipped]]
    count = len(data.splitlines()) if len(sample) == _SAMPLE_ROWS else len(sample)
    return Sheet(path, dialect, titles, bool(header), header is None, columns, int(count / share))


def _decoded(file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")


def _lines(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, text.MAX_LINE_BYTES), ""), 1):
        if len(line) == text.MAX_LINE_BYTES:
            raise text.too_long(path, number)
        yield _AFTER_QUOTE.sub(r'"\1', line) if '" ' in line[-80:] else line


def _sample_rows(data: bytes, dialect: _Dialect) -> _Rows:
    rows = []
    with suppress(csv.Error):
        for row in dialect.reader(_decoded(io.BytesIO(data))):
            if any(stripped := [cell.strip() for cell in row]):
                rows.append(stripped)
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


class _Score(NamedTuple):
    """How well a dialect splits the rows. A field counts only if those before it tie."""

    even: bool  # most rows have the same number of cells
    headed: bool  # so has the first, which may be a header, and there are numbers
    tabless: bool  # no tab is left in the cells
    whole_ids: bool  # it does not cut an id such as `gene|7` and join its end to the values
    share: float  # of the text that is numbers
    even_rows: int
    tidiness: int


def _split(data: bytes) -> tuple[_Dialect, _Rows]:
    """Takes the dialect with the best score. On a tie, the first wins.

    `csv.Sniffer` would take decimal commas, and those within a vector, for delimiters.
    """

    def dialect(delimiter: str) -> _Dialect:
        """Spaces are skipped only if one always follows; otherwise a space may be a token's."""
        spaced = data.count(delimiter.encode()) == data.count(f"{delimiter} ".encode())
        return _Dialect(delimiter, csv.QUOTE_MINIMAL, spaced or delimiter == " ")

    # Many programs write TSV without quoting, and a token may be a quote.
    tabs = [dialect("\t"), _Dialect("\t", csv.QUOTE_NONE, False)]
    tabbed = [(each, _sample_rows(data, each)) for each in tabs]
    width = max(map(len, tabbed[0][1]), default=0)
    found = [max(tabbed, key=lambda each: sum(len(row) >= width for row in each[1]))]
    others = (dialect(each) for each in ("::", *";,|") if each.encode() in data)
    found += [(each, _sample_rows(data, each)) for each in others]
    best = max(found, key=lambda each: _score(each[1]))
    if _score(best[1]).even:
        return best
    # Spaces part the columns only if every row has as many. Otherwise each line is a bag.
    first, *rest = rows = _sample_rows(data, spaces := dialect(" ")) or [[]]
    width = len(rows[-1])
    fits = len(first) == width or len(first) == width - 1 > 1
    return (spaces, rows) if width > 1 and fits and all(len(r) == width for r in rest) else best


def _score(rows: _Rows) -> _Score:
    last = rows[len(rows) // 2 :][-_SCORED_ROWS:] or [[]]
    width = statistics.mode(map(len, last))
    filled = [cell for row in last for cell in row[:_SCORED_CELLS] if cell]
    lists = [cell for cell in filled if cell[0] + cell[-1] in ("[]", "{}")]
    # If a line is not split, a comma in it is more likely a delimiter than a decimal point.
    parted = filled if width > 1 else [cell for cell in filled if not re.search("[,;| ]", cell)]
    numbers = [cell for cell in parted if cells.is_number(cell) or cells.is_joined(cell)]
    share = sum(map(len, lists + numbers)) / max(1, sum(map(len, filled)))
    is_split = width > 1 or len(lists) == len(filled) > 0
    return _Score(
        even=is_split and 2 * sum(len(row) == width for row in last) > len(last),
        headed=share > 0 and len(rows[0]) == width,
        tabless=not all("\t" in "".join(row) for row in last),
        whole_ids=not all(map(_cuts_an_id, last)),
        share=share,
        even_rows=sum(len(row) == width for row in rows),
        tidiness=min(map(_tidiness, last)),
    )


def _cuts_an_id(row: Sequence[str]) -> bool:
    """Says whether the row's first joined cell has an integer, and then fractions."""
    joined = next(filter(cells.is_joined, row[:_SCORED_CELLS]), "")
    first, *others = list(map(cells.is_fraction, cells.items(joined))) or [True]
    return not first and any(others)


def _tidiness(row: Sequence[str]) -> int:
    """Ranks the ways to split a row such as `7|0.5,0.25`, all of which give numbers alone."""
    if not (joined := list(filter(cells.is_joined, row[:_SCORED_CELLS]))):
        return 2
    first, *others = map(cells.is_fraction, cells.items(joined[0]))
    split_an_id = all(others) and (not first or cells.is_fraction(row[0]))
    return int(not (cells.is_joined(row[0]) or split_an_id))


def _has_numbers(cell: str) -> bool:
    return not cells.is_text(cell) and not cells.is_null(cell)


def _width(sample: _Rows) -> int:
    """Returns the usual number of cells in a row of data. The row above them breaks a tie."""
    full = [row for row in sample if any(map(_has_numbers, row))] or sample[len(sample) // 2 :]
    return statistics.mode(map(len, [*sample[: sample.index(full[0])][-1:], *full, *full]))


def _is_title(row: Sequence[str], width: int) -> bool:
    filled = [cell for cell in row if cell]
    alone = len(filled) == 1 and (width > 2 or (width == 2 and bool(row[0])))
    sparse = len(row) < width or alone or filled[0].startswith("sep=")
    return sparse and all(map(cells.is_text, filled))


def _lacks_corner(row: Sequence[str], below: _Rows) -> bool:
    """Says whether this is a header with no cell above the rows' names, as R writes it."""
    if not any(r[-1] for r in below) or not len(row) == len(below[0]) - 1 > 1 or not all(row):
        return False
    if _is_header(below[0], below[1:]) or any(cells.is_fraction(r[0]) for r in below):
        return False
    if row[0].lower() in LABEL_NAMES and cells.is_fraction(below[0][1]):
        return False
    return all(map(cells.is_text, row)) or list(row) == list(map(str, range(len(row))))


def _is_header(first: Sequence[str], rest: _Rows) -> bool | None:
    """Returns None if it could be one or not."""
    if all(map(cells.is_text, first)):
        return True
    if not rest:
        return False
    columns = [of_cells(*each) for each in zip(first, zip(*rest, strict=True), strict=True)]
    valued = [c for c in columns if c.kind is not Kind.TEXT and any(map(_has_numbers, c.cells))]
    names = [column.name for column in valued if column.name]
    if not valued:
        return not any(map(_has_numbers, first))
    if names and all(map(cells.is_text, names)):
        return True
    # pandas numbers the columns of a bare array.
    below = [column for column in valued if cells.is_number(column.name)]
    numbers = [column.name for column in below]
    start = int(numbers[0]) if numbers and re.fullmatch("[0-9]{1,18}", numbers[0]) else 0
    if not numbers or numbers != [str(start + at) for at in range(len(numbers))]:
        return False
    fractions = [column.is_packed or column.has_fractions for column in below]
    if first[0] == "" or any(name.lower() in LABEL_NAMES for name in first):
        return start in (0, 1) or (len(numbers) > 1 and all(fractions))
    if len(numbers) == 1:
        return start == 0 and fractions[0] and any(map(cells.is_text, names))
    if (start == 0 and any(fractions)) or (start == 1 and all(fractions)):
        return True
    goes_on = below[0].cells[0] == str(start + len(numbers))
    return None if len(numbers) > 2 and (all(fractions) or (start == 0 and not goes_on)) else False
