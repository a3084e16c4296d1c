"""Decides what the fields are in text that has no header: a token and values, or values alone."""

import statistics
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ssdtable.formats import cells, doubts
from ssdtable.formats.columns import Kind, of_cells
from ssdtable.formats.source import NO_COLUMN, Choices
from ssdtable.store.tensors.problems import bad, option, quoted

_SAMPLE_LINES = 100  # whose values are looked at


class Fields(NamedTuple):
    tokens: bool
    dim: int
    doubts: tuple[str, ...]


def fields_of(path: Path, lines: list[list[str]], choices: Choices, is_glove: bool) -> Fields:
    """`lines` has the fields of each of the file's first lines."""
    is_told = bool(choices.id_column or choices.string_ids or is_glove)
    tokens, found = (choices.id_column != NO_COLUMN, []) if is_told else _has_tokens(path, lines)
    dim = statistics.mode(_trailing_numbers(fields[tokens:]) for fields in lines)
    if dim == 0 or (len(lines) > 1 and all(map(cells.is_text, lines[0][1:] or ["0"]))):
        problem = f"it is not a token and numbers; for columns, try {option('format', 'csv')}"
        raise bad(path, problem, "line 1")
    if all(len(fields) > 2 and _ends_a_cell(fields[-2]) for fields in lines):
        problem = f"its values have delimiters between them; try {option('format', 'csv')}"
        raise bad(path, problem, "line 1")
    if not choices.id_column:
        whole = [fields for fields in lines[:_SAMPLE_LINES] if len(fields) >= dim + tokens]
        found += doubts.glued(path, [" ".join(fields[:-dim]) for fields in whole])
        if whole and not is_told:
            found += _doubts_about_columns(whole, dim, tokens)
    return Fields(tokens, dim, tuple(found))


def first_or_none() -> str:
    return f"{option('id_column', '0')} or {option('id_column', NO_COLUMN)}"


def _has_tokens(path: Path, lines: list[list[str]]) -> tuple[bool, list[str]]:
    """Distinct integers are tokens, as in a graph's node embeddings. Any doubt comes second."""
    firsts, advice = [fields[0] for fields in lines], f"say which with {first_or_none()}"
    if words := [first for first in firsts if not cells.is_number(first)]:
        problem = f"its lines start with fractions, which {quoted(words[0])} turns into tokens"
        is_stray = 2 * sum(map(cells.is_fraction, firsts)) > len(firsts)
        return True, [f"{problem}; mend that value, or {advice}"] * is_stray
    tokens = all(map(cells.is_integer, firsts))
    if tokens and len(set(firsts)) < 0.9 * len(firsts):
        problem = "its lines start with integers that repeat, which may be tokens or values"
        raise bad(path, f"{problem}; {advice}")
    others = [field for fields in lines for field in fields[1:] if cells.is_number(field)]
    taken = f"its lines start with whole numbers, such as {quoted(firsts[0])}, which are taken as"
    if tokens and all(map(cells.is_integer, others)):
        return True, [f"{taken} tokens but could be values; {advice}"]
    is_distinct = len(set(firsts)) == len(firsts)
    if not tokens and others and is_distinct and all(map(cells.is_whole, firsts)):
        return False, [f"{taken} values but could be ids; {advice}"]
    return tokens, []


def _ends_a_cell(field: str) -> bool:
    return field[-1] in ",;" and cells.is_number(field[:-1])


def _trailing_numbers(fields: list[str]) -> int:
    return len(list(takewhile(cells.is_number, reversed(fields))))


def _doubts_about_columns(lines: list[list[str]], dim: int, tokens: bool) -> Iterator[str]:
    """Looks for what only a table has: a header, a column of counts, or a second one of text."""
    confirm = option("id_column", "0" if tokens else NO_COLUMN)
    advice = f"read it as columns with {option('format', 'csv')}, or confirm with {confirm}"
    values = [of_cells("", each) for each in zip(*(fields[-dim:] for fields in lines), strict=True)]
    if doubt := doubts.numbered_header(values):
        yield f"{doubt}; {advice}"
    if all(len(fields) > dim + 1 for fields in lines):
        token = quoted(" ".join(lines[-1][:-dim]))
        yield f"each of its tokens has several words, as {token}; {advice}"
    if 2 * sum(not column.whole for column in values) > dim:
        for place, column in ("first", values[0]), ("last", values[-1]):
            if column.kind is Kind.INTEGERS and len(lines) > 1:
                problem = f"the {place} value is always an integer, as {quoted(column.cells[0])}"
                yield f"{problem}, unlike the rest; {advice}"
