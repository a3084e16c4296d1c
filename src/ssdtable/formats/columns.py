"""A column as `layout.py` sees it, whether its file declares a type or has only text."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from ssdtable.formats import cells as cell
from ssdtable.store.tensors.problems import bad, listing, quoted

TOKEN_NAMES = ("token", "word")
LABEL_NAMES = ("id", *TOKEN_NAMES)

_ID_NAME = re.compile(r"(?i:(.*[\W_])?ids?|[ui]id|.*:token)|.*[a-z]I[Dd]")  # ":token" is RecBole's
_UNNAMED = re.compile(r"Unnamed: .*|__index_level_\d+__|__null_dask_index__")  # pandas' and Dask's
_NUMBERED = re.compile(r"(\D*)\d+(\D*)")


class Kind(Enum):
    EMPTY = auto()
    INTEGERS = auto()
    NUMBERS = auto()
    LISTS = auto()
    JOINED = auto()  # several numbers that are not in a list, and so are less surely a vector
    TEXT = auto()
    WORDS = auto()  # lists of strings
    OTHER = auto()


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    whole: bool = False  # none of its numbers has a fractional part
    length: int | None = None  # the usual count of numbers in a joined cell, where it is known
    ragged: bool = False  # its cells join so many different counts that they seem to be bags
    type: str = ""  # as the file declares it; a CSV declares none
    index: bool = False  # it names the rows, as an index of pandas or R does
    cells: Sequence[str] = ()  # its first ones, if it is written as text

    @property
    def is_packed(self) -> bool:
        """Says whether one of its cells could be a whole vector."""
        return self.kind in (Kind.LISTS, Kind.JOINED)

    @property
    def is_numeric(self) -> bool:
        return self.kind in (Kind.EMPTY, Kind.INTEGERS, Kind.NUMBERS)

    @property
    def has_fractions(self) -> bool:
        if self.type or self.kind is not Kind.NUMBERS:
            return self.kind is Kind.NUMBERS
        return any(map(cell.is_fraction, self.cells))

    @property
    def can_label(self) -> bool:
        """Says whether its cells could be ids or tokens."""
        return self.kind in (Kind.INTEGERS, Kind.TEXT) or bool(self.cells)

    @property
    def is_distinct(self) -> bool:
        return len(set(self.cells)) == len(self.cells)

    @property
    def is_constant(self) -> bool:
        return len(set(self.cells)) == 1 < len(self.cells)

    @property
    def counts_rows(self) -> bool:
        """Says whether its cells are the numbers of their rows, from 0 or from 1."""
        first = int(list(self.cells[:2]) == ["1", "2"])
        return bool(self.cells) and all(c == str(at) for at, c in enumerate(self.cells, first))

    @property
    def is_unnamed_index(self) -> bool:
        return bool(_UNNAMED.fullmatch(self.name)) if self.name else self.index

    @property
    def has_id_name(self) -> bool:
        """Says whether its name is one such as item_id or userId."""
        return bool(_ID_NAME.fullmatch(self.name))

    @property
    def stem(self) -> tuple[str, ...] | None:
        """Returns what stands before and after the number in a name such as e7."""
        found = _NUMBERED.fullmatch(self.name)
        return found.groups() if found else None

    @property
    def strays(self) -> list[str]:
        """Returns the cells that are not integer ids."""
        return [each for each in self.cells if each and cell.integer_id(each) is None]

    def mostly(self, test: Callable[[str], object]) -> bool:
        """Says whether at least half of the cells that are not null pass the test."""
        filled = [each for each in self.cells if not cell.is_null(each)]
        return 0 < len(filled) <= 2 * sum(1 for each in filled if test(each))

    def __str__(self) -> str:
        """Names it for a message. A number alone says little, so its first cell follows."""
        first = next(filter(None, self.cells), "")
        telling = first and (not self.name or self.name.isdecimal())
        return f"column {quoted(self.name)}" + (f" ({quoted(first)})" if telling else "")


def of_cells(name: str, cells: Sequence[str], index: bool = False) -> Column:
    """Goes by the majority, so that one bad cell is an error and does not drop its column."""
    filled = [each for each in cells if not cell.is_null(each) and each != "[]"]
    numbers = list(filter(cell.is_number, filled))
    kind, length, ragged = Kind.NUMBERS, None, False
    if not any(cells):
        kind = Kind.EMPTY
    elif all(map(cell.is_integer, cells)):
        kind = Kind.INTEGERS
    elif not filled and "[]" in cells:
        kind = Kind.WORDS
    elif len(numbers) < len(filled):
        lists, joined = (list(filter(test, filled)) for test in (cell.is_list, cell.is_joined))
        if 2 * len(packed := max(lists, joined, key=len)) >= len(filled):
            vectors = list(map(cell.items, packed))
            kind = Kind.LISTS if packed is lists else Kind.JOINED
            length = statistics.mode(lengths := list(map(len, vectors)))
            ragged = "[]" in cells or 2 * lengths.count(length) <= len(filled)
            numbers = [each for vector in vectors for each in vector if cell.is_number(each)]
        elif 2 * sum(map(cell.is_text, filled)) > len(filled):
            kind, numbers = Kind.TEXT, []
    whole = bool(numbers) and all(map(cell.is_whole, numbers))
    return Column(name, kind, whole, length, ragged, index=index, cells=cells)


def find(path: Path, columns: Sequence[Column], wanted: str) -> int:
    """Finds a column by its name, or else by its number from 0."""
    names = [column.name for column in columns]
    if wanted in names:
        return names.index(wanted)
    if wanted in map(str, range(len(names))):
        return int(wanted)
    raise bad(path, f'it has no column "{wanted}"; its columns are {listing(names)}')


def series(columns: Sequence[Column]) -> tuple[str, ...] | None:
    """Returns the stem of names such as e0, e1 and e2, if half of the columns have it."""
    stems = Counter(column.stem for column in columns if column.stem).most_common(1)
    return next((stem for stem, count in stems if 2 * count >= max(4, len(columns))), None)


def span(columns: Sequence[Column]) -> str:
    """Names a run of columns for a message."""
    first, last = quoted(columns[0].name), quoted(columns[-1].name)
    return f"column {first}" if len(columns) == 1 else f"columns {first} to {last}"
