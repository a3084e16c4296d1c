"""What every format's reader gives, and its writer takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.table import MAX_DIM, Table
from ssdtable.store.tensors.problems import bad, listing
from ssdtable.store.transfers import PIECE_BYTES

MAX_ROWS = 2**40
NO_COLUMN = "none"

Labels = Ids | list[bytes]  # ids, or tokens


@dataclass(frozen=True)
class Choices:
    """What the user says to read."""

    tensor: str | None = None
    id_column: str | None = None
    vector_column: str | None = None
    string_ids: bool = False
    header: bool | None = None


class Chunk(NamedTuple):
    labels: Labels | None
    rows: NDArray[Any]  # `[n, dim]` numbers; the reader does not use them again
    lines: Sequence[int] | Ids | None = None  # of a text file, for each row


@dataclass(frozen=True)
class Source:
    """One file, whose header has been checked. It is open only while it is being read."""

    path: Path
    rows: int  # an estimate, unless there is `read`
    dim: int
    chunks: Callable[[], Iterator[Chunk]]
    labels: str | None = None  # "ids" or "tokens"
    dtype: str = "float32"  # for a new table
    note: str = ""  # what was taken from it, if there was a choice
    read: Callable[[int, int], NDArray[Any]] | None = None  # from a row to before another

    def __post_init__(self) -> None:
        check_shape(self.path, self.rows, self.dim)


class Contents(NamedTuple):
    """A table on its way to a file."""

    table: Table
    chunks: Callable[[], Iterator[tuple[Ids, Floats]]]
    tokens: Callable[[Ids], list[bytes]] | None  # a row without a token gives its id's digits
    tensor: str  # the name for its tensor, in a format that has names


def check_shape(path: Path, rows: int, dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise bad(path, f"its rows have {dim} values; the limits are 1 and {MAX_DIM}")
    if not 0 <= rows <= MAX_ROWS:
        raise bad(path, f"it claims {rows} rows; the limit is {MAX_ROWS}")


def rows_per_chunk(dim: int) -> int:
    return max(1, PIECE_BYTES // (4 * dim + 8))


def find_column(path: Path, names: Sequence[str], wanted: str) -> int:
    """By name, or else by number from 0."""
    if wanted in names:
        return names.index(wanted)
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    raise bad(path, f'it has no column "{wanted}"; its columns are {listing(names)}')


def id_column(path: Path, names: Sequence[str], wanted: str | None) -> int | None:
    """The one asked for, or else the one named id, in any case."""
    if wanted is None:
        folded = names if "id" in names else [name.lower() for name in names]
        return folded.index("id") if "id" in folded else None
    return None if wanted == NO_COLUMN and wanted not in names else find_column(path, names, wanted)
