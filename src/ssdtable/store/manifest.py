"""Everything about a store except its rows, as immutable values and as JSON (docs/format.md)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from ssdtable import _core
from ssdtable.errors import InvalidValueError, NewerFormatError
from ssdtable.store import init
from ssdtable.store.fields import Field, Layout
from ssdtable.store.step_times import StepTimes
from ssdtable.store.table import DTYPES, QUANTIZED, Shard, Table
from ssdtable.store.tensors.from_files import FromFiles, Places, digest_of, moved, places_of

_MOST_LAYOUTS = 256  # a tag is one byte
# The attributes of a Table, and of a StoredTable, that are JSON as they are.
_OF_TABLE = ("zero_id", "admit_after", "sketch_bytes")
_OF_STORED = ("number", "optimizer", "step", "revision", "counts", "counted_step", "written_step")


@dataclass(frozen=True)
class Tokens:
    """The names of a table's first `count` rows: see tokens.py."""

    number: int  # starts their keys, and the next number starts those of their index
    count: int = 0
    longest: int = 0
    collided: tuple[int, ...] = ()  # the ids of those that the index has no key for


class Change(NamedTuple):
    """One update of a published table."""

    since: str  # the table's revision before the update
    number: int  # starts the keys of the ids that the update changed


class Origin(NamedTuple):
    """Where a published table came from."""

    dtype: str  # the one that it was trained in
    revision: str  # its revision in the store that it came from
    changes: tuple[Change, ...]  # the last few, oldest first


class Publication(NamedTuple):
    """What a published store remembers between updates."""

    dtype: str | None = None  # for tables that come later
    updates: int = 0  # since it was last compacted
    outdated_bytes: int = 0  # of the rows that those replaced or deleted


class StoredTable(NamedTuple):
    """A table, with all that the store knows of it."""

    table: Table
    number: int  # starts the keys of its rows
    key: int  # seeds its initial rows
    layouts: tuple[Layout, ...] = ((),)  # by the tag that starts each stored value
    optimizer: str | None = None
    step: int = 0
    revision: str | None = None  # the id of the last commit that changed it; None if changed since
    tokens: Tokens | None = None
    counts: int | None = None  # the number that starts the keys of its sketch
    counted_step: int = 0  # at which its sketch last started again
    written_step: int = 0  # of its last load, whose rows have no `LAST_STEP`
    origin: Origin | None = None
    former_files: str | None = None  # the digest of the files that it no longer starts from
    step_times: StepTimes = StepTimes()

    @property
    def stream(self) -> _core.Stream:
        shard = self.table.shard
        return _core.Stream(
            self.key, *((shard.row_offset, shard.column_offset) if shard else (0, 0))
        )

    @property
    def trained_dtype(self) -> str:
        return self.origin.dtype if self.origin else self.table.dtype

    @property
    def fields(self) -> Layout:
        """The optimizer state that its rows have now."""
        return self.layouts[-1] if self.optimizer else ()

    @property
    def numbers(self) -> set[int]:
        """The numbers that start the keys of its rows, counts, tokens and lists of changes."""
        numbers = [self.number, self.counts]
        numbers += [self.tokens.number, self.tokens.number + 1] if self.tokens else []
        numbers += [change.number for change in self.origin.changes] if self.origin else []
        return set(filter(None, numbers))

    def with_files_at(self, places: Places) -> StoredTable:
        """Returns the table with these paths for its files, or itself if none differs."""
        was = self.table.init
        if isinstance(was, FromFiles) and (now := moved(was, places)) is not was:
            return self._replace(table=replace(self.table, init=now))
        return self

    def without_files(self) -> StoredTable:
        """Returns the table with zeros in place of the rows that it has in files."""
        was = self.table.init
        if not isinstance(was, FromFiles):
            return self
        table = replace(self.table, init=init.computed_part(was))
        return self._replace(table=table, former_files=digest_of(was))

    def check_optimizer(self, optimizer: str) -> None:
        if self.optimizer not in (None, optimizer):
            raise InvalidValueError(
                f'table "{self.table.name}" was trained with {self.optimizer}, not {optimizer}; '
                "pass reset_state=True to keep its rows and start the new optimizer afresh"
            )

    def trained_with(self, optimizer: str, fields: Layout) -> StoredTable:
        """Returns the table with `fields` as its last layout, which updated rows are written in."""
        if self.optimizer == optimizer and self.layouts[-1] == fields:
            return self
        self.check_optimizer(optimizer)
        layouts = self.layouts if self.layouts[-1] == fields else (*self.layouts, fields)
        if len(layouts) > _MOST_LAYOUTS:
            first = "bulk_init it, and then " if isinstance(self.table.init, FromFiles) else ""
            raise InvalidValueError(
                f'table "{self.table.name}" has changed its optimizer {_MOST_LAYOUTS - 1} '
                f"times, which is the limit; {first}bulk_load its scan() with overwrite=True"
            )
        return self._replace(layouts=layouts, optimizer=optimizer)

    def without_state(self) -> StoredTable:
        """Returns the table with every row's optimizer state reset. No row needs rewriting."""
        layouts = tuple(tuple(replace(f, name=None) for f in layout) for layout in self.layouts)
        return self._replace(
            layouts=layouts,
            optimizer=None,
            step=0,
            counted_step=0,
            written_step=0,
            step_times=StepTimes(),
        )

    def to_json(self) -> dict[str, Any]:
        table = self.table
        return {
            "name": table.name,
            "rows": table.rows,
            "dim": table.dim,
            "codec": table.dtype,
            "init": init.to_json(table.init),
            "init_version": init.VERSION,
            "key": f"{self.key:016x}",
            "shard": asdict(table.shard) if table.shard else None,
            "layouts": [[asdict(f) for f in layout] for layout in self.layouts],
            **{key: getattr(table, key) for key in _OF_TABLE},
            **{key: getattr(self, key) for key in _OF_STORED},
            "step_times": self.step_times.to_json(),
            "origin": self.origin and self.origin._asdict(),
            "tokens": self.tokens and asdict(self.tokens),
            **({"former_files": self.former_files} if self.former_files else {}),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], committed: float) -> StoredTable:
        """A table that has no times of its own is as old as its commit, at `committed`."""
        layouts = tuple(tuple(Field(**f) for f in layout) for layout in data["layouts"])
        if (
            data["init_version"] != init.VERSION
            or data["codec"] not in DTYPES | QUANTIZED
            or any(f.dtype not in ("float32", "uint32") for layout in layouts for f in layout)
        ):
            raise NewerFormatError(
                f'table "{data["name"]}" (codec {data["codec"]}, init version '
                f"{data['init_version']}) needs a later ssdtable; upgrade it"
            )
        table = Table(
            data["name"],
            data["rows"],
            data["dim"],
            data["codec"],
            init.from_json(data["init"]),
            shard=Shard(**data["shard"]) if data["shard"] else None,
            **{key: data[key] for key in _OF_TABLE},
        )
        if tokens := data["tokens"]:
            tokens = Tokens(**tokens | {"collided": tuple(tokens["collided"])})
        if origin := data["origin"]:
            changes = tuple(Change(*each) for each in origin["changes"])
            origin = Origin(**origin | {"changes": changes})
        plain, key = {name: data[name] for name in _OF_STORED}, int(data["key"], 16)
        plain["former_files"] = data.get("former_files")
        plain["step_times"] = StepTimes.from_json(data.get("step_times", {data["step"]: committed}))
        return cls(table, key=key, layouts=layouts, tokens=tokens, origin=origin, **plain)


def with_files(tables: Iterable[StoredTable]) -> list[tuple[str, FromFiles]]:
    """Returns the names and inits of those that start from files."""
    return [(s.table.name, s.table.init) for s in tables if isinstance(s.table.init, FromFiles)]


def file_places(tables: Iterable[StoredTable]) -> Places:
    return {key: path for _, each in with_files(tables) for key, path in places_of(each).items()}


class Manifest(NamedTuple):
    seed: int
    uuid: str
    tables: Mapping[str, StoredTable]
    next_number: int
    meta: Mapping[str, Any]
    published: Publication | None

    @property
    def needs_files(self) -> bool:
        return bool(with_files(self.tables.values()))

    def to_json(self) -> dict[str, Any]:
        tables = [table.to_json() for table in self.tables.values()]
        published = self.published and self.published._asdict()
        return {**self._asdict(), "tables": tables, "published": published}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        """Takes a commit's whole record."""
        committed = datetime.fromisoformat(data["time"]).timestamp() + 1  # it was rounded down
        tables = {each["name"]: StoredTable.from_json(each, committed) for each in data["tables"]}
        published = data["published"] and Publication(**data["published"])
        return cls(data["seed"], data["uuid"], tables, data["next_number"], data["meta"], published)
