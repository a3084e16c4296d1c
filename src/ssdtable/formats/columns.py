"""A column as `layout.py` sees it, whether its file declares a type or has only text."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from ssdtable.formats import cells as cell
from ssdtable.store.tensors.problems import bad, listing, quoted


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
    type: str = ""  # as the file declares it; a CSV declares none
    index: bool = False  # it names the rows, as an index of pandas or R does
    cells: Sequence[str] = ()  # its first ones, if it is written as text

    @property
    def is_packed(self) -> bool:
        """Says whether one of its cells could be a whole vector."""
        return self.kind in (Kind.LISTS, Kind.JOINED)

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
    kind, length = Kind.NUMBERS, None
    if not any(cells):
        kind = Kind.EMPTY
    elif all(map(cell.is_integer, cells)):
        kind = Kind.INTEGERS
    elif len(numbers) < len(filled):
        lists, joined = (list(filter(test, filled)) for test in (cell.is_list, cell.is_joined))
        if 2 * len(packed := max(lists, joined, key=len)) >= len(filled):
            vectors = list(map(cell.items, packed))
            kind = Kind.LISTS if packed is lists else Kind.JOINED
            length = statistics.mode(map(len, vectors))
            numbers = [each for vector in vectors for each in vector if cell.is_number(each)]
        elif 2 * sum(map(cell.is_text, filled)) > len(filled):
            kind, numbers = Kind.TEXT, []
    whole = bool(numbers) and all(map(cell.is_whole, numbers))
    return Column(name, kind, whole, length, index=index, cells=cells)


def find(path: Path, columns: Sequence[Column], wanted: str) -> int:
    """Finds a column by its name, or else by its number from 0."""
    names = [column.name for column in columns]
    if wanted in names:
        return names.index(wanted)
    if wanted in map(str, range(len(names))):
        return int(wanted)
    raise bad(path, f'it has no column "{wanted}"; its columns are {listing(names)}')
