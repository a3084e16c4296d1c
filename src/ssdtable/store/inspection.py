"""Answers questions about a store for the layers above it, in plain data."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ssdtable._arguments import INT64_MIN
from ssdtable.errors import CorruptionError, NotFoundError
from ssdtable.store import files
from ssdtable.store.engines import async_reads_problem, properties, summary
from ssdtable.store.engines.tuning import recommended_io_memory
from ssdtable.store.history.commit import FORMAT, Commit, check_format, damaged
from ssdtable.store.history.folder import Folder
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.history.verification import verify
from ssdtable.store.init import stream_key
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access, non_finite
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table

__all__ = [
    "FORMAT",
    "async_reads_problem",
    "check_format",
    "damaged",
    "recommended_io_memory",
    "summary",
    "verify",
]


def holds_store(path: files.PathLike) -> bool:
    with files.storage_errors():
        return Folder(files.checked_path(path)).holds_store()


def find_table(store: Store, name: str) -> Table | None:
    """Unlike `store.tables`, it takes no longer in a store with many tables that keep changing."""
    stored = workspace_of(store).catalog.get(name)
    return stored.table if stored else None


def table_of(store: Store, name: str) -> Table:
    return workspace_of(store).catalog[name].table


def first_stored(store: Store, name: str, start: int = INT64_MIN) -> int | None:
    """Returns the lowest id from `start` up that has a stored row."""
    with (space := workspace_of(store)).transaction():
        return access.first_stored(space, space.catalog[name], start)


def has_stored(store: Store, name: str) -> bool:
    return first_stored(store, name) is not None


def is_published(store: Store) -> bool:
    return workspace_of(store).catalog.published is not None


def has_tokens(store: Store, name: str) -> bool:
    return workspace_of(store).catalog[name].tokens is not None


def has_seed(store: Store, name: str, seed: int) -> bool:
    return key_of(store, name) == stream_key(seed, name)


def key_of(store: Store, name: str) -> int:
    """Returns the key that seeds a table's initial rows."""
    return workspace_of(store).catalog[name].key


def step_of(store: Store, name: str) -> int:
    return workspace_of(store).catalog[name].step


def revisions(store: Store) -> list[str | None]:
    """Returns, for each table, the last commit that changed it, or None if it has changed since."""
    return [stored.revision for stored in workspace_of(store).catalog]


def disk_bytes(store: Store) -> int:
    """Returns the size of the files of rows that are in use, committed or not."""
    with (space := workspace_of(store)).transaction():
        return properties.disk_bytes(space.storage.engine)


def non_finite_rows(store: Store, name: str) -> tuple[int, int | None]:
    """Counts the rows with NaN or infinity in their values or state, and gives the lowest id."""
    count, lowest = 0, None
    with (space := workspace_of(store)).transaction():
        for in_row, in_state, _ in non_finite.find(space, space.catalog[name]):
            count += len(in_row) + len(in_state)
            if lowest is None:
                lowest = min([*in_row[:1].tolist(), *in_state[:1].tolist()], default=None)
    return count, lowest


def describe(store: Store, *, count_rows: bool) -> dict[str, Any]:
    """Describes a reader. Without `count_rows`, `stored_rows` is None for a table with any."""
    space = workspace_of(store)
    return {
        "path": str(store.path),
        "engine": store.engine,
        "published": bool(space.catalog.published),
        **{key: space.head.record[key] for key in ("format", "uuid", "seed")},
        **_commit(space.head),
        "tables": [_table(store, stored, count_rows) for stored in space.catalog],
        "staged_bytes": files.size(space.folder.staging),
        "snapshots": describe_snapshots(store.path),
    }


def _commit(commit: Commit) -> dict[str, Any]:
    return {
        **{key: commit.record[key] for key in ("commit", "time", "meta")},
        "disk_bytes": sum(file["bytes"] for file in commit.record["files"].values()),
    }


def _table(store: Store, stored: StoredTable, count_rows: bool) -> dict[str, Any]:
    table, record = stored.table, stored.to_json()
    count: int | None = 0
    if has_stored(store, table.name):
        count = sum(len(ids) for ids, _ in store.scan(table.name)) if count_rows else None
    return {
        **{
            key: record[key]
            for key in ("name", "rows", "dim", "init", "optimizer", "step", "admit_after")
        },
        "dtype": table.dtype,
        "full_bytes": table.rows and table.rows * table.row_bytes,
        "stored_rows": count,
        "tokens": stored.tokens.count if stored.tokens else 0,
    }


def describe_snapshots(path: Path) -> list[dict[str, Any]]:
    """Describes the snapshots of a store, even one whose last commit is damaged."""
    (folder := Folder(path)).check_exists()
    snapshots, described = Snapshots(folder), []
    for name in snapshots.names():
        with suppress(NotFoundError):  # a writer has just deleted it
            described.append({"name": name, **_snapshot(snapshots, name)})
    return described


def _snapshot(snapshots: Snapshots, name: str) -> dict[str, Any]:
    try:
        commit, pin = snapshots.pin(name)
        with pin:
            sizes = [path.stat() for path in commit.check().file_paths]
    except CorruptionError:
        return {"damaged": True}
    unshared = sum(size.st_size for size in sizes if size.st_nlink == 1)
    return {"damaged": False, **_commit(commit), "unshared_bytes": unshared}
