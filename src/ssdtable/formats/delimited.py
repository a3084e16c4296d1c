"""CSV and TSV. `sheets.py` finds their cells, and `layout.py` says what their columns are."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ssdtable._sizes import KIB
from ssdtable.formats import cells, doubts, parsing
from ssdtable.formats.columns import Kind
from ssdtable.formats.layout import Layout, of_rows
from ssdtable.formats.sheets import Sheet, open_sheet
from ssdtable.formats.source import Choices, Chunk, Labels, Source
from ssdtable.store.tensors.problems import bad, option, quoted, warn

_CHUNK_CHARACTERS = 512 * KIB  # as Python's strings, cells take several times their length
_TOTAL_TOLERANCE = 1e-3  # a spreadsheet saves its sums rounded, as it shows them


def open_delimited(path: Path, choices: Choices) -> Source:
    sheet = open_sheet(path, choices.header)
    either = f"say which with {option('header', True)} or {option('header', False)}"
    if sheet.unsure:
        raise bad(path, f"its first row counts up, so it may be a header or values; {either}")
    titles = [title for title in sheet.titles if not title.startswith("sep=")]
    if titles and not sheet.named and cells.is_text(sheet.columns[0].cells[0]):
        problem = f"{quoted(titles[-1])} has no values; if it is a title, delete it"
        raise bad(path, problem, "before the first whole row")
    layout = of_rows(path, sheet.columns, choices, sheet.named)
    values = [sheet.columns[at] for at in layout.vector]
    dim = (values[0].length or 0) if layout.packed else len(values)
    account = layout.account.leaving_out(f"the line {quoted(title)}" for title in sheet.titles)
    if choices.header is None and not sheet.named and (doubt := doubts.numbered_header(values)):
        account = account.leaving_out((), [f"{doubt}; {either}"])
    chunks, names = partial(_chunks, sheet, layout, dim), [column.name for column in values]
    return Source(path, sheet.rows, dim, chunks, layout.labels, account=account, names=names)


def _chunks(sheet: Sheet, layout: Layout, dim: int) -> Iterator[Chunk]:
    marks = "".join(cell for at in layout.vector for cell in sheet.columns[at].cells)
    comma = marks.count(",") > marks.count(".")
    names = [sheet.columns[at].name for at in layout.vector]
    is_numbered = (
        sheet.named and dim > 1 and not layout.packed and all(map(cells.is_integer, names))
    )
    header = np.array(names, np.float64) if is_numbered else None
    count, total, chunk = 0, np.zeros(dim), None
    for lines, labels, values in _pieces(sheet, layout, dim):
        fault = partial(_fault, sheet.path, lines)
        named = None if layout.label is None else _labels(labels, layout.tokens, fault)
        if layout.packed:
            rows = parsing.vectors(values, dim, fault)
        else:
            rows = parsing.numbers(values, dim, comma, fault)
        if header is not None and (at := _place_of(header, rows)) is not None:
            doubt = "its values repeat the header; if files were joined, delete each such line"
            warn(sheet.path, doubt, f"line {lines[at]}")
            header = None
        with np.errstate(all="ignore"):
            count, total = count + len(rows), total + rows.sum(0)
            last = rows[-1].copy()
            is_total = last.any() and np.allclose(total - last, last, _TOTAL_TOLERANCE)
        yield (chunk := Chunk(named, rows, lines))
    if chunk and count > 2 and is_total:
        doubt = "it is the sum of the rows above it; if it is a row of totals, delete it"
        warn(sheet.path, doubt, f"line {lines[-1]}")


def _place_of(row: NDArray[np.float64], rows: NDArray[np.float64]) -> int | None:
    likely = np.flatnonzero(rows[:, -1] == row[-1])
    return next(iter(likely[(rows[likely] == row).all(1)].tolist()), None)


def _fault(path: Path, lines: Sequence[int], problem: str, at: int) -> Exception:
    return bad(path, problem, f"line {lines[at]}")


def _pieces(
    sheet: Sheet, layout: Layout, dim: int
) -> Iterator[tuple[list[int], list[str], list[str]]]:
    """Yields the lines, the ids' cells and the vectors' cells of some rows at a time."""
    label, vector, taken = layout.label, layout.vector, {layout.label, *layout.vector}
    empty = [at for at, c in enumerate(sheet.columns) if c.kind is Kind.EMPTY and at not in taken]
    # A delimiter more or less at the end of a row does no harm.
    fewest = max(len(sheet.columns) - 2, *vector, label or 0) + 1
    lines: list[int] = []
    labels: list[str] = []
    values: list[str] = []
    size = gap = 0
    for line, row in sheet.records(fewest):
        if not row:
            # Without ids it may be a row of nulls, and skipping it would renumber the rest.
            gap = gap or (line if label is None else 0)
            continue
        if gap:
            raise bad(
                sheet.path, "all its values are empty; delete it, or fill it in", f"line {gap}"
            )
        if empty and (stray := _first_filled(row, empty)):
            doubt = f"{quoted(stray)} is left out, since its column is empty at the file's start"
            warn(sheet.path, f"{doubt}; {option('vector_column')} chooses", f"line {line}")
            empty = []
        lines.append(line)
        values += map(row.__getitem__, vector)
        size += 8 * dim + len(values[-1])
        if label is not None:
            labels.append(row[label])
            size += len(row[label])
        if size > _CHUNK_CHARACTERS:
            yield lines, labels, values
            lines, labels, values, size = [], [], [], 0
    if lines:
        yield lines, labels, values


def _first_filled(row: Sequence[str], places: Sequence[int]) -> str | None:
    return next((cell for at in places for cell in row[at : at + 1] if cell.strip()), None)


def _labels(labels: Sequence[str], tokens: bool, fault: parsing.Fault) -> Labels:
    if not tokens:
        return parsing.ids(labels, fault)
    for at, cell in enumerate(labels):
        if not cell:
            raise fault("the id is empty", at)
        if "\n" in cell:
            advice = f"close its quote, or choose another column with {option('id_column')}"
            raise fault(f"the token holds a newline; {advice}", at)
    return [cell.encode(errors="surrogateescape") for cell in labels]
