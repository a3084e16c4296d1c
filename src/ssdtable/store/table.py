"""What a table is: its name, shape, dtype and initial rows."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple

from ssdtable._arguments import INT64_MAX, INT64_MIN, integer, label, one_of
from ssdtable._sizes import MIB, Size, parse_size
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store.init import Init, Uniform, computed_part
from ssdtable.store.tensors.from_files import FromFiles

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike

MAX_DIM = 2**16
MAX_TOKEN_BYTES = 4096
SKETCH_PAGE_BYTES = 4096


class Dtype(NamedTuple):
    element_bytes: int
    largest: float


DTYPES = {
    "float32": Dtype(4, 3.4028234663852886e38),
    "float16": Dtype(2, 65504.0),
    "bfloat16": Dtype(2, 3.3895313892515355e38),
}


QUANTIZED = {"int8": 8, "int4": 4}  # bits; for published tables alone


def dtype_name(dtype: DTypeLike | torch.dtype) -> str:
    """The name of a dtype given as a string, or as NumPy's or torch's."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return one_of("dtype", name, [*DTYPES, *QUANTIZED])


@dataclass(frozen=True)
class Shard:
    """Marks a table as a block of the table named `of`, whose initial rows it then shares.

    The block starts at row `row_offset` and column `column_offset` of that table.
    """

    of: str
    row_offset: int = 0
    column_offset: int = 0

    def __post_init__(self) -> None:
        label("table", self.of)
        for name in ("row_offset", "column_offset"):
            object.__setattr__(self, name, integer(name, getattr(self, name), 0))


@dataclass(frozen=True)
class Table:
    """Describes a table of `rows` rows of `dim` values. With `rows=None`, any int64 is an id.

    Args:
        dtype: Is "float32", "float16" or "bfloat16". A published table may be "int8" or "int4".
        init: Gives the distribution of the initial rows, or the files that hold them.
        shard: Gives the table the initial rows of a block of a larger table.
        zero_id: Names a row that starts as zeros, for padding. A row of `FromFiles` is not zeroed.
        admit_after: Keeps rare ids out of the store. With `admit_after=k`, an id is first trained
            and stored in the `k`th step that uses it.
        sketch_bytes: Sets the memory for counting each id's steps for `admit_after`.
    """

    name: str
    rows: int | None
    dim: int
    dtype: str = "float32"
    init: Init = Uniform(-0.01, 0.01)  # noqa: RUF009 (immutable)
    _: KW_ONLY
    shard: Shard | None = None
    zero_id: int | None = None
    admit_after: int | None = None
    sketch_bytes: Size = 16 * MIB

    def __post_init__(self) -> None:
        where = f'of table "{label("table", self.name)}"'
        if self.rows is not None:
            object.__setattr__(self, "rows", integer(f"rows {where}", self.rows, 1))
        object.__setattr__(self, "dim", integer(f"dim {where}", self.dim, 1, MAX_DIM))
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if not isinstance(self.init, Init):
            raise InvalidTypeError(
                f"init {where} must be Uniform, Normal, Constant or FromFiles, not {self.init!r}"
            )
        # Uniform's width is computed in float32, and can be twice its reach.
        reach = computed_part(self.init)._reach  # noqa: SLF001
        if reach > min(DTYPES[float_dtype(self)].largest, DTYPES["float32"].largest / 2):
            raise InvalidValueError(f"init {where} is {self.init}, which overflows {self.dtype}")
        if self.zero_id is not None:
            limits = (INT64_MIN, INT64_MAX) if self.rows is None else (0, self.rows - 1)
            object.__setattr__(self, "zero_id", integer(f"zero_id {where}", self.zero_id, *limits))
        if self.admit_after is not None:
            steps = integer(f"admit_after {where}", self.admit_after, 1, 255)
            object.__setattr__(self, "admit_after", steps)
        size = parse_size(f"sketch_bytes {where}", self.sketch_bytes, SKETCH_PAGE_BYTES)
        object.__setattr__(self, "sketch_bytes", size - size % SKETCH_PAGE_BYTES)
        if not isinstance(self.shard, Shard | None):
            raise InvalidTypeError(f"shard {where} must be a Shard, not {self.shard!r}")
        if isinstance(self.init, FromFiles):
            width, end = (
                self.init.shape[1],
                self.dim + (self.shard.column_offset if self.shard else 0),
            )
            if end > width or (end < width and not self.shard):
                raise InvalidValueError(
                    f'table "{self.name}" needs rows of {end} values, and its init is {self.init}; '
                    "take the table's shape from init.shape"
                )

    @property
    def row_bytes(self) -> int:
        """The size of one row, without optimizer state."""
        if bits := QUANTIZED.get(self.dtype):
            return 8 + -(-self.dim * bits // 32) * 4
        return self.dim * DTYPES[self.dtype].element_bytes


def float_dtype(table: Table) -> str:
    """Returns the narrowest dtype of floats that holds the table's values."""
    return "float32" if table.dtype in QUANTIZED else table.dtype


def ids_in_files(table: Table) -> range:
    """Returns the ids whose initial rows are in files."""
    if not isinstance(table.init, FromFiles):
        return range(0)
    count = table.init.shape[0] - (table.shard.row_offset if table.shard else 0)
    return range(min(count, table.rows or count))


def check_fits_files(table: Table) -> None:
    """Raises unless a new table has its files' rows, since a wrong pattern would give zeros."""
    if not isinstance(table.init, FromFiles):
        return
    if table.rows != (len(ids_in_files(table)) if table.shard else table.init.shape[0]):
        start = f" from row {table.shard.row_offset} on" if table.shard else ""
        raise InvalidValueError(
            f'table "{table.name}" has rows={table.rows}{start}, and its init is {table.init}; '
            "take the table's shape from init.shape, and grow() it afterwards for more rows"
        )


def table_list(tables: object) -> list[Table]:
    """Checks a user's collection of tables."""
    listed = [tables] if isinstance(tables, Table) else tables
    if not hasattr(listed, "__iter__") or isinstance(listed, str):
        raise InvalidTypeError(f"tables must be a list of Table, not {tables!r}")
    by_name: dict[str, Table] = {}
    for table in listed:
        if not isinstance(table, Table):
            raise InvalidTypeError(f"tables must be a list of Table, but it holds {table!r}")
        if table.name in by_name:
            raise InvalidValueError(f'two tables are named "{table.name}"; names must differ')
        by_name[table.name] = table
    return list(by_name.values())


def check_same_shape(found: Table, wanted: Table, where: str) -> None:
    """Raises unless the tables agree in rows, dim and dtype."""
    differences = [
        f"{field}={getattr(found, field)!r}, not {getattr(wanted, field)!r}"
        for field in ("rows", "dim", "dtype")
        if getattr(found, field) != getattr(wanted, field)
    ]
    if differences:
        raise InvalidValueError(f'table "{found.name}" in {where} has {"; ".join(differences)}')
