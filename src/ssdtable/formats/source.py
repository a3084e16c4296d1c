"""What every format's reader gives, and its writer takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.table import MAX_DIM, Table
from ssdtable.store.tensors.problems import bad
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


class Part(NamedTuple):
    """A file to read, or a model's folder."""

    path: Path
    format: str | None
    keys: tuple[tuple[str, str], ...] = ()  # columns and their values, from its folders' names


class Account(NamedTuple):
    """What a reader makes of a file, for the user to check."""

    note: str = ""  # what it takes, if there is a choice
    left_out: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # each gives another reading, and the option that chooses it

    def leaving_out(self, more: Iterable[str], doubts: Iterable[str] = ()) -> "Account":
        return Account(self.note, (*self.left_out, *more), (*self.doubts, *doubts))


NO_ACCOUNT = Account()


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
    account: Account = NO_ACCOUNT
    read: Callable[[int, int], NDArray[Any]] | None = None  # from a row to before another
    names: Sequence[str] = ()  # of the columns that its values are from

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
