"""The folder of a job's checkpoints (docs/format.md).

A checkpoint is a snapshot in each rank's store, and a folder here. It counts from the moment when
its record appears there, which is after every rank has finished.
"""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ssdtable._sizes import MIB
from ssdtable.errors import NotFoundError, StoreNotFoundError
from ssdtable.store import Store, files
from ssdtable.store.files import PathLike, checked_path
from ssdtable.store.inspection import check_format, damaged
from ssdtable.store.transfers import Area, Block

READER_MEMORY = 16 * MIB

_FORMAT = 1
_VIRTUAL_FORMAT = 2  # only for a checkpoint with a table of raw ids
_RECORD = "ssdtable-checkpoint.json"
_ID = re.compile(r"checkpoint-(\d{6,})-[0-9a-f]{8}")


@dataclass(frozen=True)
class Placed:
    """One shard of a table. In a table of raw ids, `row` and `rows` are a range of their hashes."""

    rank: int
    row: int
    column: int
    rows: int
    columns: int

    def name(self, table: str) -> str:
        """In its rank's store."""
        return f"{table}@{self.row},{self.column}"


@dataclass(frozen=True)
class Whole:
    """A table, and how it is cut."""

    rows: int | None  # None for raw ids
    dim: int
    dtype: str
    shards: tuple[Placed, ...]

    def area(self, shard: Placed | None = None) -> Area:
        """Returns the part of the table that a shard has, or all of it."""
        if not shard:
            return Area.whole(self.rows, self.dim)
        rows = range(shard.row, shard.row + shard.rows)
        return Area(rows, range(shard.column, shard.column + shard.columns), self.rows is None)


@dataclass(frozen=True)
class Record:
    id: str  # of its folder, and of its snapshots
    name: str | None
    tables: dict[str, Whole]

    @property
    def format(self) -> int:
        is_virtual = any(table.rows is None for table in self.tables.values())
        return _VIRTUAL_FORMAT if is_virtual else _FORMAT

    def blocks(self, path: Path, table: str) -> list[Block]:
        whole = self.tables[table]
        return [
            Block(partial(self._open, rank_path(path, s.rank)), s.name(table), whole.area(s))
            for s in whole.shards
        ]

    def _open(self, path: Path) -> Store:
        try:
            return Store.open(path, True, snapshot=self.id, io_memory=READER_MEMORY)
        except (StoreNotFoundError, NotFoundError) as error:
            raise StoreNotFoundError(
                f"{error}; each rank must see the stores that held its rows, so share or copy them"
            ) from None


def rank_path(path: Path, rank: int) -> Path:
    return path / f"rank-{rank}"


class Records:
    def __init__(self, path: Path, folder: PathLike | None) -> None:
        self.root = path / "checkpoints" if folder is None else checked_path(folder)

    def ids(self) -> list[str]:
        """Oldest first, unfinished ones too."""
        found = [match for path in self.root.glob("*") if (match := _ID.fullmatch(path.name))]
        return [match[0] for match in sorted(found, key=lambda match: int(match[1]))]

    def all(self) -> list[Record]:
        paths = (self.root / each / _RECORD for each in self.ids())
        return [_parse(path) for path in paths if path.exists()]

    def latest(self, name: str | None = None) -> Record | None:
        return next((r for r in reversed(self.all()) if name in (None, r.name, r.id)), None)

    def required(self, name: str | None) -> Record:
        if not (record := self.latest(name)):
            known = ", ".join(f'"{each.name or each.id}"' for each in self.all()) or "none"
            wanted = "" if name is None else f' "{name}"'
            raise NotFoundError(f"there is no checkpoint{wanted} in {self.root}; it has {known}")
        return record

    def begin(self) -> str:
        number = 1 + max((int(each.split("-")[1]) for each in self.ids()), default=0)
        new = f"checkpoint-{number:06d}-{secrets.token_hex(4)}"
        files.make_folder(self.root / new)
        return new

    def finish(self, record: Record) -> None:
        draft = self.root / record.id / f"{_RECORD}.next"
        data = {**asdict(record), "format": record.format}
        files.write(draft, json.dumps(data, indent=1).encode())
        files.sync(draft.parent)
        files.rename(draft, draft.with_name(_RECORD))

    def revoke(self, keep: int | None) -> list[str]:
        """Stops all but the newest from counting. Returns the ids of all that do not count."""
        for record in self.all()[: -keep if keep else 0]:
            (self.root / record.id / _RECORD).unlink()
            files.sync(self.root / record.id)
        return [each for each in self.ids() if not (self.root / each / _RECORD).exists()]

    def remove(self, ids: Sequence[str]) -> None:
        for each in ids:
            files.remove(self.root / each)


def _parse(path: Path) -> Record:
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
        check_format(data["format"], path, _VIRTUAL_FORMAT)
        tables = {
            name: Whole(**table | {"shards": tuple(Placed(**each) for each in table["shards"])})
            for name, table in data["tables"].items()
        }
        return Record(path.parent.name, data["name"], tables)
    except (ValueError, KeyError, TypeError):
        raise damaged(path, "cannot be understood") from None
