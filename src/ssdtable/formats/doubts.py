"""Looks for other readings of a file's columns than the one that `layout.py` has chosen.

A *doubt* quotes a column and names the option that settles it, and becomes a warning. Where the
chosen reading cannot be defended, the file is refused with the same advice.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ssdtable.formats import cells
from ssdtable.formats.columns import TOKEN_NAMES, Column, Kind, series, span
from ssdtable.formats.source import NO_COLUMN, Choices
from ssdtable.store.tensors.choosing import natural_order
from ssdtable.store.tensors.problems import bad, listing, option, quoted

_KEY_NAME = re.compile(r"(.*[\W_])?(idx|index|key)", re.I)
_VECTOR_NAME = re.compile(r"(.*[\W_])?(embs?|embed(ding)?s?|vecs?|vectors?|features)", re.I)
_PAIR = re.compile(r"-?\d+,\d+")
_GLUED = re.compile(r"[:;,|=\[( \t]([+-]?\d*\.\d+(e[+-]?\d+)?)\Z", re.I | re.A)  # as in "7:0.25"


@dataclass(frozen=True)
class Reading:
    """One way to read a file's columns."""

    path: Path
    choices: Choices
    named: bool  # the columns have names, and not only their numbers
    first: Column  # of the file
    ids: Column | None
    tokens: bool
    values: Sequence[Column]
    left: Sequence[Column]

    def doubts(self) -> Iterator[str]:
        if self.ids and self.tokens and not (self.ids.type or self.choices.string_ids):
            yield from self._about_tokens(self.ids)
        if self.choices.id_column is None:
            yield from self._about_ids()
        if not self.choices.vector_column:
            if not self.values[0].is_packed:
                self._check_no_value_is_an_id()
                yield from self._about_values()
            yield from self._about_the_rest()

    @cached_property
    def _series(self) -> tuple[str, ...] | None:
        return series(self.values) if self.named else None

    @property
    def _is_file_order(self) -> bool:
        return self.ids is None or ((self.ids.index or not self.named) and self.ids.counts_rows)

    @property
    def _lacks_ids(self) -> bool:
        return self._is_file_order and self.choices.id_column is None

    @cached_property
    def _is_counts(self) -> bool:
        return all(column.whole for column in self.values)

    def _about_tokens(self, ids: Column) -> Iterator[str]:
        if ids.name.lower() not in TOKEN_NAMES and ids.mostly(cells.ID.fullmatch):
            problem = f"{ids} has {quoted(ids.strays[0])} among integers"
            yield f"{problem}, so all its ids are tokens; {keep_tokens()}"
        if not self.named and self.choices.id_column is None:
            yield from glued(self.path, ids.cells)

    def _about_ids(self) -> Iterator[str]:
        """Looks among the columns that are left out for the ids."""
        if self.ids and self.ids.name.lower() == "id":
            return
        rivals = [c for c in self.left if _could_be_ids(c)]
        likely = [
            c
            for c in rivals
            if c.has_id_name or _KEY_NAME.fullmatch(c.name) or (c.index and not c.counts_rows)
        ]
        if rivals := likely or (rivals if self._is_file_order else []):
            now = f"the ids are from {self.ids}" if self.ids else "rows are numbered in file order"
            problem = f"{listing(list(map(str, rivals[:3])))} could be the ids, but {now}"
            yield f"{problem}; say which with {either(rivals[0], self.ids)}"

    def _check_no_value_is_an_id(self) -> None:
        if self.choices.id_column == NO_COLUMN:
            return
        for column in (each for each in self.values if each.whole):
            apart = self._series and column.stem != self._series and column.is_distinct
            if column.name.lower().endswith("id") or (apart and self.ids and self._lacks_ids):
                problem = f"{column} may be ids or values; say which with {either(column)}"
                raise bad(self.path, f"{problem}, or with {option('vector_column', 'FIRST:LAST')}")

    def _about_values(self) -> Iterator[str]:
        """Looks among a vector's columns for one that is out of order, or unlike the rest."""
        values = self.values
        if len(values) == 1 and values[0].mostly(_PAIR.fullmatch):
            problem = f"{values[0]} is read with decimal commas, as in {quoted(values[0].cells[0])}"
            yield f"{problem}; put [ ] around vectors of two, or confirm with {_choose(values)}"
        names = [column.name for column in values if self._series and column.stem == self._series]
        if names != sorted(names, key=natural_order):
            problem = f"its values are taken in the file's order, {listing(names)}"
            yield f"{problem}, and not by number; reorder them, or confirm with {_choose(values)}"
        fractional = 2 * sum(not column.whole for column in values) >= len(values)
        marks = [(column, self._is_odd(column, fractional)) for column in values]
        if odd := [column for column, is_odd in marks if is_odd]:
            rest = [column for column, is_odd in marks if not is_odd] or values
            advice = f"choose the values, as with {_choose(rest)}"
            if self._lacks_ids and odd[0].whole:
                advice += f", or the ids with {option('id_column', odd[0].name)}"
            which = listing(list(map(str, odd[:3])))
            if any(column.type and column.kind is Kind.INTEGERS for column in odd):
                raise bad(self.path, f"{which} may or may not be part of the vector; {advice}")
            yield f"the vector includes {which}, unlike its other columns; {advice}"

    def _is_odd(self, column: Column, fractional: bool) -> bool:
        """`fractional` says that at least half of the vector's columns have fractions."""
        if column is self.first and self.choices.id_column is not None and not self.ids:
            return False
        if self._series:
            return column.stem != self._series
        leads, trails = column is self.values[0], column is self.values[-1]
        if not column.whole or (leads and trails):
            return False
        if column.is_constant:  # a value that is never used, or a label that the file is sorted by
            return fractional and column.kind is Kind.INTEGERS and (leads or trails)
        return fractional or (leads and column.is_distinct and self._lacks_ids)

    def _about_the_rest(self) -> Iterator[str]:
        """Looks among the columns that are left out for the vector, or a part of it."""
        floats, confirm = [c for c in self.left if c.has_fractions], _choose(self.values)
        length = self.values[0].length if self.values[0].kind is Kind.JOINED else None
        is_short = length is not None and length <= 2 * len(floats)
        if floats and (self._is_counts or is_short or (self.named and series(floats))):
            yield self._rival(span(floats), floats)
        for column in self.left:
            is_text, is_hidden = column.kind is Kind.TEXT, self._may_hide_the_vector(column)
            if column.is_packed:
                if self._is_counts or not column.whole or is_hidden:
                    yield self._rival(str(column), [column])
            elif is_text and (odd := _unreadable(column)):
                problem = f"{column} has numbers that cannot be read, as {quoted(odd)}"
                advice = f"write them plainly, or leave it out with {confirm}"
                yield self._unless_counts(f"{problem}; {advice}", not cells.is_amount(odd))
            elif is_hidden and not column.is_numeric:
                problem = f"{column} could be the vector, but it is not a list of numbers"
                advice = f"save it as one, or leave it out with {confirm}"
                yield self._unless_counts(f"{problem}; {advice}", False)
            elif self._series and column.stem == self._series:
                yield f"{column} is not of numbers; mend it, or leave it out with {confirm}"

    def _may_hide_the_vector(self, column: Column) -> bool:
        """Says whether a column's name or shape suits a vector better than the chosen ones do."""
        if self._series or _VECTOR_NAME.fullmatch(self.values[0].name):
            return False
        if _VECTOR_NAME.fullmatch(column.name):
            return True
        if self.values[0].is_packed or column.ragged:
            return False
        if column.is_packed:
            return column.length is None or column.length > len(self.values)
        return column.kind is Kind.OTHER and "<" in column.type  # nested lists, or a struct

    def _unless_counts(self, doubt: str, is_vector: bool) -> str:
        """Refuses if the chosen values are mere counts: one column, or any beside a vector."""
        if self._is_counts and not self._series and (is_vector or len(self.values) == 1):
            raise bad(self.path, doubt)
        return doubt

    def _rival(self, which: str, rivals: Sequence[Column]) -> str:
        problem = f"{which} could be the vector, but it is from {span(self.values)}"
        return f"{problem}; say which with {_choose(rivals)} or {_choose(self.values)}"


def _could_be_ids(column: Column) -> bool:
    if column.type and column.kind is Kind.NUMBERS:  # pandas' integers, if they have had a gap
        return column.has_id_name
    is_exact = column.whole or column.kind is Kind.TEXT
    return column.can_label and is_exact and not column.is_constant


def _unreadable(column: Column) -> str | None:
    """Returns one of a column's cells, if most are amounts or vectors in an unknown form."""
    for test in (cells.is_mostly_fractions, cells.is_amount):
        if column.mostly(test):
            return next(filter(test, column.cells))
    return None


def glued(path: Path, tokens: Sequence[str]) -> Iterator[str]:
    """Doubts tokens that end in a fraction. A name such as lr=0.1 may, but in no negative one."""
    found = [each for each in map(_GLUED.search, tokens) if each]
    if 2 * len(found) > len(tokens):
        example, confirm = quoted(found[0].string), option("id_column", "0")
        problem = f"each token ends in what seems to be its first value, as {example}"
        advice = f"put the delimiter between them, or pass {confirm} if it is no value"
        if any(each[1].startswith("-") for each in found):
            raise bad(path, f"{problem}; {advice}")
        yield f"{problem}; {advice}"


def numbered_header(values: Sequence[Column]) -> str | None:
    """Returns the doubt that a first row of distinct integers, above fractions, is a header."""
    firsts = [column.cells[0] for column in values]
    if not all(map(cells.is_integer, firsts)) or len(set(firsts)) < len(firsts):
        return None
    if (len(firsts) == 1 and firsts != ["0"]) or not all(c.has_fractions for c in values):
        return None
    return f"its first row's {quoted(' '.join(firsts))} is taken as values, but could be a header"


def either(column: Column, other: Column | None = None) -> str:
    """Spells the choice between the ids of one column and those of another, or none."""
    second = option("id_column", other.name if other else NO_COLUMN)
    return f"{option('id_column', column.name)} or {second}"


def keep_tokens() -> str:
    return f"{option('string_ids', True)} keeps ids as they are written"


def _choose(columns: Sequence[Column]) -> str:
    ends = columns if len(columns) == 1 else [columns[0], columns[-1]]
    return option("vector_column", ":".join(column.name for column in ends))
