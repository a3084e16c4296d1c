"""Works out from a CSV's first rows whether it has a header, and what each column is."""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from ssdtable.formats.source import NO_COLUMN, Choices, find_column, id_column
from ssdtable.formats.text import INTEGER, NUMBER
from ssdtable.store.tensors.problems import bad, listing

# pandas writes integers as "7.0" once a column has had a gap, and savetxt with all of a double's
# digits. "007" is a token, and "1.2E+18" has been rounded.
ID = re.compile(r"-?(0|[1-9]\d{0,19})([.,]0+)?|-?\d\.\d{18}e\+(0\d|1[0-4])", re.A)

_NULLS = {"", "na", "n/a", "#n/a", "null", "none"}
INDEX_NAMES = ("", "Unnamed: 0")  # pandas' and R's
_TOKEN_NAMES = ("token", "word")
_GROUPED = re.compile(r"[+-]?\d[\d.,' ]*\d|#[A-Z/0]+[!?]", re.A)  # as a spreadsheet mangles one


class Columns(NamedTuple):
    skipped: int  # rows before the data: any titles, and the header
    names: list[str]
    vector: list[int]
    listed: bool  # the vector is one cell, as in "[0.1, 0.2]"
    label: int | None
    tokens: bool
    comma: bool  # for a decimal point


def integer_id(cell: str) -> int | None:
    number = Decimal(cell.replace(",", ".")) if ID.fullmatch(cell) else None
    return int(number) if number is not None and number == int(number) else None


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return not (_is_number(cell) or cell.lower() in _NULLS or _GROUPED.fullmatch(cell))


def _is_fraction(cell: str) -> bool:
    return _is_number(cell) and not INTEGER.fullmatch(cell)


def _is_list(cell: str) -> bool:
    return cell[:1] in ("[", "{") and all(map(_is_number, list_items(cell)[:1] or [""]))


def list_items(cell: str) -> list[str]:
    """None of one that is cut off."""
    cell = cell.strip()
    inner = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "{}") else ""
    if re.search(r"\d,\d", inner) and re.search(r"[\s;]", inner.strip()) and "." not in inner:
        return inner.replace(",", ".").replace(";", " ").split()
    return inner.replace(",", " ").split()


def _is_numeric(cells: Sequence[str]) -> bool:
    """By majority, so that one bad cell is an error and does not drop its column."""
    return 2 * sum(map(_is_text, cells)) <= sum(cell.lower() not in _NULLS for cell in cells)


def _is_title(row: Sequence[str], width: int) -> bool:
    filled = [cell for cell in row if cell]
    sparse = len(row) < width or (len(filled) == 1 and width > 2)
    return sparse and all(map(_is_text, filled)) and not any(map(_is_list, filled))


def _is_header(path: Path, first: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """`columns` are the cells below."""
    above = [
        name
        for name, cells in zip(first, columns, strict=True)
        if (cells and _is_list(cells[0])) or (_is_numeric(cells) and any(map(_is_number, cells)))
    ]
    names = [name for name in above if name and not _is_list(name)]
    if names and all(map(_is_text, names)):
        return True
    # pandas numbers the columns of a bare array.
    numbers = [name for name in above if _is_number(name)]
    start = int(numbers[0]) if numbers and INTEGER.fullmatch(numbers[0]) else 0
    if not numbers or numbers != [str(start + at) for at in range(len(numbers))]:
        return False
    below = [cells for name, cells in zip(first, columns, strict=True) if name in numbers]
    fractions = [any(map(_is_fraction, cells)) for cells in below]
    named = first[0] == "" or any(name.lower() in ("id", *_TOKEN_NAMES) for name in first)
    if named or len(numbers) == 1:
        return named and start in (0, 1)
    if (start == 0 and any(fractions)) or (start == 1 and all(fractions)):
        return True
    goes_on = below[0][0] == str(start + len(numbers))
    if len(numbers) > 2 and (all(fractions) or (start == 0 and not goes_on)):
        problem = "its first row counts up, so it may be a header or values"
        raise bad(path, f"{problem}; say which with --header or --no-header")
    return False


def work_out(path: Path, sample: list[list[str]], width: int, choices: Choices) -> Columns:
    """`sample` has no blank rows, and most of its rows have `width` cells."""
    skipped = next((at for at, row in enumerate(sample) if not _is_title(row, width)), 0)
    first = [*sample[skipped], *[""] * width][:width]
    rest = [row for row in sample[skipped + 1 :] if len(row) == width]
    if (header := choices.header) is None:
        header = all(map(_is_text, first)) and not any(map(_is_list, first))
        header = header or (bool(rest) and _is_header(path, first, list(zip(*rest, strict=True))))
    if (
        skipped
        and not header
        and _is_text(first[0])
        and not sample[skipped - 1][0].startswith("sep=")
    ):
        problem = f'"{sample[skipped - 1][0]:.40}" has no values; if it is a title, delete it'
        raise bad(path, problem, "before the first whole row")
    if header and not rest:
        raise bad(path, "it has no rows with as many cells as its header")
    columns = list(zip(*(rest if header else [first, *rest]), strict=True))
    names = [name.removeprefix("# ") for name in first] if header else list(map(str, range(width)))

    label = id_column(path, names, choices.id_column)
    index = 0 if header and names[0] in INDEX_NAMES and width > 1 else None
    used = [at for at in range(width) if any(columns[at]) or (header and names[at] and at != index)]
    if label is None and choices.id_column is None and width > 1:
        label = _implied_label(path, names if header else None, columns, used, index, choices)
    free = [at for at in used if at not in (label, index) and not names[at].startswith("Unnamed: ")]
    vector = _vector(path, names, columns, free, choices)
    for at in () if choices.vector_column or choices.id_column == NO_COLUMN else vector:
        if names[at].lower().endswith("id") and all(map(ID.fullmatch, columns[at])):
            problem = f'column "{names[at]}" may be ids or values; say which with --id-column'
            raise bad(
                path, f"{problem} {names[at]}, --id-column none or --vector-column FIRST:LAST"
            )
    listed = _is_list(columns[vector[0]][0])
    tokens = label is not None and (
        choices.string_ids
        or names[label].lower() in _TOKEN_NAMES
        or not all(integer_id(cell) is not None for cell in columns[label] if cell)
    )
    if label is not None and tokens and not choices.string_ids:
        _check_not_rounded(path, names[label], columns[label])
    marks = "".join(cell for at in vector for cell in columns[at])
    comma = not listed and marks.count(",") > marks.count(".")
    return Columns(skipped + header, names, vector, listed, label, tokens, comma)


def _implied_label(
    path: Path,
    names: list[str] | None,
    columns: Sequence[Sequence[str]],
    used: list[int],
    index: int | None,
    choices: Choices,
) -> int | None:
    """With no column named id: one of tokens, or a first of text or, unnamed, of integers."""
    for at in (at for at, name in enumerate(names or ()) if name.lower() in _TOKEN_NAMES):
        return at
    first, *others = [at for at in used if at != index] or [0]
    cells = columns[first]
    if _is_list(cells[0]) or not others:
        return index
    mostly_values = 2 * sum(map(_is_fraction, cells)) >= len(cells)
    if any(map(_is_text, cells)) and not mostly_values:
        return first
    if index is not None or not all(map(INTEGER.fullmatch, cells)):
        return index
    # Integers beside fractions are no part of the vector, unless they are all alike.
    beside = [at for at in others if any(_is_fraction(c) or _is_list(c) for c in columns[at])]
    if choices.vector_column or len(set(cells)) == 1 < len(cells) or len(beside) * 2 <= len(others):
        return first if choices.string_ids else None
    if names is None and len(set(cells)) == len(cells) > 1:
        return first
    if len(cells) > 1 and not _is_list(columns[beside[0]][0]):
        name = names[first] if names else first
        problem = f'column "{name}" has integers alone, so it may be ids or values'
        raise bad(path, f"{problem}; say which with --id-column {name} or --id-column none")
    return None


def _vector(
    path: Path,
    names: list[str],
    columns: Sequence[Sequence[str]],
    free: list[int],
    choices: Choices,
) -> list[int]:
    if wanted := choices.vector_column:
        first, _, last = (wanted, "", "") if wanted in names else wanted.partition(":")
        start, stop = (find_column(path, names, name) for name in (first, last or first))
        found = list(range(start, stop + 1))
    elif len(found := [at for at in free if _is_list(columns[at][0])]) > 1:
        lists = listing([names[at] for at in found])
        raise bad(path, f"several columns are lists; choose with --vector-column from {lists}")
    if not (found := found or [at for at in free if _is_numeric(columns[at])]):
        raise bad(path, f"no column is of numbers; its columns are {listing(names)}")
    return found


def _check_not_rounded(path: Path, name: str, cells: Sequence[str]) -> None:
    if all(map(_is_number, cells)) and name.lower() not in _TOKEN_NAMES:
        for cell in (cell for cell in cells if _is_fraction(cell) and integer_id(cell) is None):
            problem = f'the id "{cell}" is not a whole number, or a spreadsheet has rounded it'
            raise bad(path, f"{problem}; --string-ids keeps ids as they are written")
