"""Decides what each column is, for every format that has columns: an id, a value or left out.

Every column that is left out is named. Where no reading is the likelier one, the file is refused,
with the option that settles it. `doubts.py` then looks for other readings than the chosen one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ssdtable.formats import cells
from ssdtable.formats.columns import TOKEN_NAMES, Column, Kind, find, span
from ssdtable.formats.doubts import Reading, either, keep_tokens
from ssdtable.formats.source import NO_COLUMN, Account, Choices
from ssdtable.store.tensors.problems import bad, listing, option, quoted


class Layout(NamedTuple):
    """Where the rows of a table are, among a file's columns."""

    label: int | None
    tokens: bool
    vector: list[int]
    packed: bool  # the vector is one cell
    account: Account

    @property
    def labels(self) -> str | None:
        return None if self.label is None else "tokens" if self.tokens else "ids"


class Features(NamedTuple):
    """Where the ids of a training log are, among a file's columns."""

    chosen: list[int]
    bags: list[int]  # those whose cells are text that joins several ids
    doubts: list[str]


def of_rows(path: Path, columns: Sequence[Column], choices: Choices, named: bool = True) -> Layout:
    """Lays out a file to load. `named` is False if its columns have only their numbers."""
    return _Rows(path, columns, choices, named).layout()


@dataclass(frozen=True)
class _Rows:
    path: Path
    columns: Sequence[Column]
    choices: Choices
    named: bool

    def layout(self) -> Layout:
        label = self._named_label()
        free = [at for at in range(len(self.columns)) if at != label and self._is_data(at)]
        vector = self._chosen_vector() or self._packed_vector(free)
        if label is None and self.choices.id_column is None:
            label = self._implied_label(free, vector)
        vector = vector or self._wide_vector([at for at in free if at != label])
        packed = len(vector) == 1 and self.columns[vector[0]].is_packed
        tokens = label is not None and self._has_tokens(self.columns[label])
        taken = {label, *vector}
        last = max(at for at, c in enumerate(self.columns) if at in taken or self._is_there(c))
        left = [column for at, column in enumerate(self.columns[: last + 1]) if at not in taken]
        values = [self.columns[at] for at in vector]
        ids = None if label is None else self.columns[label]
        chosen = Reading(
            self.path, self.choices, self.named, self.columns[0], ids, tokens, values, left
        )
        note = span(values)
        note += f", with {'tokens' if tokens else 'ids'} from {quoted(ids.name)}" if ids else ""
        account = Account(note, tuple(map(str, left)), tuple(chosen.doubts()))
        return Layout(label, tokens, vector, packed, account)

    @property
    def _is_typed(self) -> bool:
        return any(column.type for column in self.columns)

    def _is_there(self, column: Column) -> bool:
        """A delimiter at the end of each line makes a column that has no name and no cells."""
        return column.kind is not Kind.EMPTY or (self.named and bool(column.name))

    def _is_data(self, at: int) -> bool:
        column = self.columns[at]
        return self._is_there(column) and not (column.index or column.is_unnamed_index)

    def _named_label(self) -> int | None:
        """Returns the column that was asked for, or whose name says that it is the ids."""
        names = [column.name for column in self.columns]
        if (wanted := self.choices.id_column) is not None:
            numbered = wanted == NO_COLUMN and wanted not in names
            return None if numbered else find(self.path, self.columns, wanted)
        folded = names if "id" in names else [name.lower() for name in names]
        if "id" in folded:
            return folded.index("id")
        for at, column in enumerate(self.columns):
            # A column of tokens that is declared as integers holds a text's tokens, which repeat.
            is_text = column.kind is Kind.TEXT or bool(column.cells)
            if column.name.lower() in TOKEN_NAMES and is_text and len(names) > 1:
                return at
        index = self._index()
        return None if index is None or self.columns[index].is_unnamed_index else index

    def _index(self) -> int | None:
        """An index of several levels gives no one id."""
        found = [at for at, column in enumerate(self.columns) if column.index]
        return found[0] if len(found) == 1 and self.columns[found[0]].can_label else None

    def _chosen_vector(self) -> list[int]:
        if not (wanted := self.choices.vector_column):
            return []
        names = [column.name for column in self.columns]
        # A name may hold a colon itself.
        splits = [(wanted[: m.start()], wanted[m.end() :]) for m in re.finditer(":", wanted)]
        known = (pair for pair in [(wanted, wanted), *splits] if set(pair) <= set(names))
        first, last = next(known, splits[0] if splits else (wanted, wanted))
        start, stop = (find(self.path, self.columns, name) for name in (first, last or first))
        if stop < start:
            raise bad(self.path, f'column "{last}" comes before "{first}"; swap them')
        for column in self.columns[start : stop + 1]:
            fits = column.is_numeric or (start == stop and column.is_packed)
            if column.type and not fits:
                problem = f"{column} is of {column.type}, not lists of numbers or numbers"
                raise bad(self.path, problem)
        return list(range(start, stop + 1))

    def _packed_vector(self, free: list[int]) -> list[int]:
        """Returns the one column whose cells are vectors, unless each value has its own column."""
        plain = [self.columns[at] for at in free if self.columns[at].is_numeric]
        floats = sum(column.has_fractions for column in plain)

        def is_vector(column: Column) -> bool:
            if column.kind is Kind.LISTS:
                # Integers may be a text's token ids, or tags.
                return not (column.whole and (column.type or (column.ragged and len(plain) > 1)))
            longer = column.length is None or column.length >= max(len(plain), floats + 1)
            outweighed = column.whole and floats
            return column.kind is Kind.JOINED and longer and not outweighed

        found = [at for at in free if is_vector(self.columns[at])]
        found = [at for at in found if self.columns[at].kind is Kind.LISTS] or found
        found = [at for at in found if not self.columns[at].whole] or found
        if len(found) > 1:
            raise self._no_vector("several columns hold vectors", [self.columns[i] for i in found])
        return found

    def _wide_vector(self, free: list[int]) -> list[int]:
        found = [at for at in free if self.columns[at].is_numeric]
        if self._is_typed and sum(self.columns[at].has_fractions for at in found) < 2:
            problem = "no column is of lists of floats, and fewer than two are of floats"
            raise self._no_vector(problem, self.columns)
        if not found:
            shown = listing([f"{c.name} ({quoted(c.cells[0])})" for c in self.columns])
            raise bad(self.path, f"no column is of numbers; its columns are {shown}")
        return found

    def _no_vector(self, problem: str, columns: Sequence[Column]) -> Exception:
        shown = listing([f"{c.name} ({c.type})" if c.type else c.name for c in columns])
        return bad(self.path, f"{problem}; choose with {option('vector_column')} from {shown}")

    def _implied_label(self, free: list[int], vector: list[int]) -> int | None:
        """Returns the index or the first column, where one of those is plainly the ids."""
        index, kinds = self._index(), [self.columns[at].kind for at in vector]
        if self._is_typed and kinds == [Kind.LISTS]:
            # Such files hold any columns in any order, and an index of integers is often only
            # what a filter or a shuffle left behind.
            return index if index is not None and self.columns[index].kind is Kind.TEXT else None
        rest = sorted(set(free) - set(vector))
        if len(free) < 2 or not rest:
            return index
        if free[0] in vector:
            return self._lone_id(rest, kinds) if index is None else index
        first, others = self.columns[free[0]], [self.columns[at] for at in free[1:]]
        words = sum(map(cells.is_text, first.cells))
        if 2 * words == len(first.cells) == 2 * sum(map(cells.is_fraction, first.cells)) > 0:
            problem = f"{first} has as many words as fractions, so it may be tokens or values"
            raise bad(self.path, f"{problem}; say which with {either(first)}")
        if _reads_as_tokens(first):
            return free[0]
        if index is not None:
            return index
        if (lone := self._lone_id(rest, kinds)) is not None or first.kind is not Kind.INTEGERS:
            return lone
        if self.choices.string_ids or self.choices.vector_column:
            return free[0] if self.choices.string_ids else None
        # Integers beside fractions are no part of the vector, unless they are all alike.
        beside = sum(c.is_packed or c.has_fractions for c in others)
        if first.is_constant or (2 * beside <= len(others) and kinds != [Kind.JOINED]):
            return None
        if not self.named and first.is_distinct and len(first.cells) > 1:
            return free[0]
        if len(first.cells) == 1 or kinds == [Kind.LISTS]:
            return None
        problem = f"{first} has integers alone, so it may be ids or values"
        raise bad(self.path, f"{problem}; say which with {either(first)}")

    def _lone_id(self, rest: list[int], kinds: list[Kind]) -> int | None:
        """Finds the one column with a name such as item_id, which could not pass for a value."""
        if kinds == [Kind.LISTS] or self.choices.vector_column:
            return None
        found = [at for at in rest if self.columns[at].has_id_name]
        if len(found) != 1:
            return None
        column = self.columns[found[0]]
        return found[0] if column.is_numeric and column.whole and column.is_distinct else None

    def _has_tokens(self, column: Column) -> bool:
        if not column.can_label:
            problem = f"{column} is of {column.type}, and ids must be integers or strings"
            advice = f"save it as one of those, or choose another with {option('id_column')}"
            raise bad(self.path, f"{problem}; {advice}, or {option('id_column', NO_COLUMN)}")
        if self.choices.string_ids or column.type:
            return self.choices.string_ids or column.kind is not Kind.INTEGERS
        if column.name.lower() in TOKEN_NAMES:
            return True
        strays = column.strays
        if all(map(cells.is_number, column.cells)):
            for stray in filter(cells.is_fraction, strays):
                problem = f'the id "{stray}" is not a whole number, or a spreadsheet has rounded it'
                raise bad(self.path, f"{problem}; {keep_tokens()}")
        if len(strays) == 1 < len(column.cells) and cells.TOTAL.fullmatch(strays[0]):
            problem = f"{column} has integers and {quoted(strays[0])}, which marks a row of totals"
            raise bad(self.path, f"{problem}; delete that row")
        return bool(strays)


def of_features(
    path: Path, columns: Sequence[Column], wanted: Sequence[str] | None, bags: Sequence[str] | None
) -> Features:
    """Lays out a training log. By default, each column of integers or text is a feature."""
    if bags is None:
        joined = [at for at, column in enumerate(columns) if _has_bags(column)]
    else:
        joined = [find(path, columns, name) for name in bags if name != NO_COLUMN]
    usual = _criteo_features(columns) or [
        at for at, column in enumerate(columns) if _is_feature(column, at in joined)
    ]
    chosen = [find(path, columns, name) for name in wanted] if wanted else usual
    doubts = []
    for at, column in enumerate(columns) if bags is None else ():
        several = column.mostly(lambda cell: len(cells.bag(cell)) > 1)
        if at in chosen and at not in joined and several:
            doubts.append(
                f"each cell of {column}, such as {quoted(max(column.cells[:9], key=len))}, counts "
                f"as one id; if it joins several ids, pass {option('bag_columns', column.name)}"
            )
    return Features(chosen, [at for at in joined if at in chosen], doubts)


def _has_bags(column: Column) -> bool:
    """Many bags have one id, so a few that have more decide. A stray one among names does not."""
    several = [cell for cell in column.cells if len(cells.bag(cell)) > 1 or cell[:1] == "["]
    sure = list(filter(cells.is_bag, several))
    spoken = [cell for cell in several if not cells.is_number(cell)]
    return 2 * len(sure) > len(spoken)


def _is_feature(column: Column, is_bag: bool) -> bool:
    def is_fraction(item: str) -> bool:
        return cells.is_number(item) and not cells.ID.fullmatch(item) and not item.isalnum()

    if column.kind in (Kind.EMPTY, Kind.OTHER) or column.is_unnamed_index:
        return False
    if column.kind in (Kind.TEXT, Kind.WORDS):
        return True
    if not column.cells:
        return column.whole
    split = cells.bag if is_bag or column.is_packed else str.split
    return not any(is_fraction(item) for cell in column.cells for item in split(cell))


def _criteo_features(columns: Sequence[Column]) -> list[int]:
    """A Criteo log has a label or none, 13 counts, and 26 features of eight hexadecimal digits."""
    found = [cell for column in columns[-26:] for cell in column.cells if cell]
    is_log = len(columns) in (39, 40) and all(re.fullmatch("[0-9a-f]{8}", c) for c in found)
    return list(range(len(columns))[-26:]) if is_log and found else []


def _reads_as_tokens(column: Column) -> bool:
    if column.type or column.is_packed:
        return column.kind is Kind.TEXT or (column.kind is Kind.JOINED and bool(column.cells))
    is_vector = column.mostly(cells.is_mostly_fractions) and column.cells[0].endswith(("]", ")"))
    fractions = 2 * sum(map(cells.is_fraction, column.cells)) >= len(column.cells)
    return any(map(cells.is_text, column.cells)) and not fractions and not is_vector
