"""Everything about a store except its rows, and its JSON form (docs/format.md)."""

from __future__ import annotations

import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from ssdtable import _core
from ssdtable._arguments import INT64_MIN
from ssdtable.errors import InvalidValueError, NewerFormatError, NotFoundError
from ssdtable.store import init
from ssdtable.store.table import DTYPES, QUANTIZED, Shard, Table

_MOST_LAYOUTS = 256  # a tag is one byte
# The attributes of a Table, and of a StoredTable, that are JSON as they are.
_OF_TABLE = ("zero_id", "admit_after", "sketch_bytes")
_OF_STORED = ("number", "optimizer", "step", "revision", "counts", "counted_step", "written_step")


@dataclass(frozen=True)
class Field:
    """`count` numbers stored after each row. A field named None is skipped: it has been reset."""

    name: str | None
    count: int
    initial: float = 0.0
    dtype: str = "float32"

    @property
    def row_wise(self) -> bool:
        """Whether it is one number for a row, of any dim."""
        return str(self.name).startswith("row_")


Layout = tuple[Field, ...]

# The last field of a trained row. In memory, its bits are in the place of a float.
LAST_STEP = Field("last_step", 1, dtype="uint32")


def key_range(number: int, count: int = 1) -> tuple[bytes, bytes]:
    return _core.key(number, INT64_MIN), _core.key(number + count, INT64_MIN)


@dataclass(frozen=True)
class Tokens:
    """The names of a table's first `count` rows: see tokens.py."""

    number: int  # starts their keys, and the next number starts those of their index
    count: int = 0
    longest: int = 0
    collided: tuple[int, ...] = ()  # the ids of those that the index has no key for


class Change(NamedTuple):
    since: str  # the revision before it
    number: int  # starts the keys of the ids that it changed


class Origin(NamedTuple):
    """Of a published table."""

    dtype: str  # that it was trained in
    revision: str  # in the store that it came from
    changes: tuple[Change, ...]  # the last few, oldest first


@dataclass
class Publication:
    """Of a published store."""

    dtype: str | None = None  # for tables that come later
    updates: int = 0  # since it was last compacted
    outdated_bytes: int = 0  # of the rows that those replaced or deleted


@dataclass
class StoredTable:
    table: Table
    number: int
    key: int
    layouts: list[Layout] = field(default_factory=lambda: [()])  # by tag
    optimizer: str | None = None
    step: int = 0
    revision: str | None = None  # the id of the last commit that changed it; None if changed since
    tokens: Tokens | None = None
    counts: int | None = None  # the number that starts the keys of its sketch
    counted_step: int = 0  # at which its sketch last started again
    written_step: int = 0  # of its last load, whose rows have no `LAST_STEP`
    origin: Origin | None = None

    @property
    def stream(self) -> _core.Stream:
        shard = self.table.shard or Shard(self.table.name)
        return _core.Stream(self.key, shard.row_offset, shard.column_offset)

    @property
    def trained_dtype(self) -> str:
        return self.origin.dtype if self.origin else self.table.dtype

    @property
    def fields(self) -> Layout:
        """The optimizer state that its rows have now."""
        return self.layouts[-1] if self.optimizer else ()

    @property
    def key_ranges(self) -> list[tuple[bytes, bytes]]:
        """Of its rows, then of all else that it has."""
        numbers = [
            self.counts,
            *(change.number for change in (self.origin.changes if self.origin else ())),
        ]
        numbers += [self.tokens.number, self.tokens.number + 1] if self.tokens else []
        return [key_range(number) for number in (self.number, *filter(None, numbers))]

    def check_optimizer(self, optimizer: str) -> None:
        if self.optimizer not in (None, optimizer):
            raise InvalidValueError(
                f'table "{self.table.name}" was trained with {self.optimizer}, not {optimizer}; '
                "pass reset_state=True to keep its rows and start the new optimizer afresh"
            )

    def train_with(self, optimizer: str, fields: Layout) -> None:
        """Makes `fields` the last layout, which updated rows are written in."""
        self.check_optimizer(optimizer)
        if self.layouts[-1] != fields:
            if len(self.layouts) == _MOST_LAYOUTS:
                raise InvalidValueError(
                    f'table "{self.table.name}" has changed its optimizer {_MOST_LAYOUTS - 1} '
                    "times, which is the limit; bulk_load its scan() with overwrite=True"
                )
            self.layouts.append(fields)
        self.optimizer = optimizer

    def reset_state(self) -> None:
        """Gives every row its initial optimizer state, without rewriting any."""
        self.layouts = [tuple(replace(f, name=None) for f in layout) for layout in self.layouts]
        self.optimizer = None
        self.step = self.counted_step = self.written_step = 0

    def to_json(self) -> dict[str, Any]:
        table = self.table
        return {
            "name": table.name,
            "rows": table.rows,
            "dim": table.dim,
            "codec": table.dtype,
            "init": {"kind": init.kind_of(table.init), **asdict(table.init)},
            "init_version": init.VERSION,
            "key": f"{self.key:016x}",
            "shard": asdict(table.shard) if table.shard else None,
            "layouts": [[asdict(f) for f in layout] for layout in self.layouts],
            **{key: getattr(table, key) for key in _OF_TABLE},
            **{key: getattr(self, key) for key in _OF_STORED},
            "origin": self.origin and self.origin._asdict(),
            "tokens": self.tokens and asdict(self.tokens),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> StoredTable:
        layouts = [tuple(Field(**f) for f in layout) for layout in data["layouts"]]
        if (
            data["init_version"] != init.VERSION
            or data["codec"] not in DTYPES | QUANTIZED
            or any(f.dtype not in ("float32", "uint32") for layout in layouts for f in layout)
        ):
            raise NewerFormatError(
                f'table "{data["name"]}" (codec {data["codec"]}, init version '
                f"{data['init_version']}) needs a later ssdtable; upgrade it"
            )
        parameters = dict(data["init"])
        table = Table(
            data["name"],
            data["rows"],
            data["dim"],
            data["codec"],
            init.KINDS[parameters.pop("kind")](**parameters),
            shard=Shard(**data["shard"]) if data["shard"] else None,
            **{key: data[key] for key in _OF_TABLE},
        )
        if tokens := data["tokens"]:
            tokens = Tokens(**tokens | {"collided": tuple(tokens["collided"])})
        if origin := data["origin"]:
            changes = tuple(Change(*each) for each in origin["changes"])
            origin = Origin(**origin | {"changes": changes})
        plain, key = {name: data[name] for name in _OF_STORED}, int(data["key"], 16)
        return cls(table, key=key, layouts=layouts, tokens=tokens, origin=origin, **plain)


@dataclass
class Manifest:
    seed: int
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))
    tables: dict[str, StoredTable] = field(default_factory=dict)
    next_number: int = 1
    meta: dict[str, Any] = field(default_factory=dict)
    published: Publication | None = None

    def __getitem__(self, name: str) -> StoredTable:
        if not isinstance(name, str) or name not in self.tables:
            known = ", ".join(f'"{known}"' for known in self.tables) or "no tables"
            shown = f'"{name}"' if isinstance(name, str) else repr(name)
            raise NotFoundError(f"there is no table {shown}; the store has {known}")
        return self.tables[name]

    def take_numbers(self, count: int = 1) -> int:
        self.next_number += count
        return self.next_number - count

    def stored(self, table: Table, seed: int | None = None) -> StoredTable:
        """A new table, which is not yet one of `tables`."""
        if table.dtype in QUANTIZED and not self.published:
            raise InvalidValueError(
                f'table "{table.name}" cannot be {table.dtype}; make it of floats, and publish it'
            )
        whole = table.shard.of if table.shard else table.name
        key = init.stream_key(self.seed if seed is None else seed, whole)
        return StoredTable(table, self.take_numbers(), key)

    def add(self, table: Table, seed: int | None = None) -> None:
        if table.name in self.tables:
            raise InvalidValueError(f'the store already has a table "{table.name}"')
        self.tables[table.name] = self.stored(table, seed)

    def to_json(self) -> dict[str, Any]:
        tables = [table.to_json() for table in self.tables.values()]
        published = self.published and asdict(self.published)
        return {**vars(self), "tables": tables, "published": published}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        tables = {table["name"]: StoredTable.from_json(table) for table in data["tables"]}
        published = data["published"] and Publication(**data["published"])
        return cls(data["seed"], data["uuid"], tables, data["next_number"], data["meta"], published)
