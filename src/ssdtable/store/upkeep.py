"""Changes that the command and the adapters make to a store, and that `Store` does not offer."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ssdtable.store import files
from ssdtable.store.engines import compaction
from ssdtable.store.history.folder import Folder
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.init import Init
from ssdtable.store.inspection import has_stored
from ssdtable.store.rows import access
from ssdtable.store.store import Store, workspace_of


def take_back(store: Store) -> None:
    """Makes closing the store remove it, if this very object created it."""
    workspace_of(store).folder.remove_on_release()


def remove_unless_committed(store: Store, owner: object) -> None:
    """Removes a new store once `owner` is gone, unless it has been committed or closed by then."""
    space = workspace_of(store)
    first = space.head

    def remove() -> None:
        if space.head is first and not store.closed:
            take_back(store)
            store.close(commit=False)

    weakref.finalize(owner, space.transactions.finalize, remove)


def drop_all(store: Store) -> None:
    with (space := workspace_of(store)).transaction(write=True):
        access.drop(space, list(store.tables))


def set_step(store: Store, names: Iterable[str], step: int) -> None:
    with (space := workspace_of(store)).transaction(write=True):
        for name in names:
            if step < space.catalog[name].step:
                space.catalog.note_update(name, step)
            space.catalog.note_change(name, step=step)


def reset_state(store: Store, names: list[str]) -> None:
    """Gives every row of these tables its initial optimizer state, cached rows too."""
    with (space := workspace_of(store)).transaction(write=True):
        space.flush(names, pausing=False)
        with space.changing():
            space.caches.forget(names)
            for name in names:
                space.catalog.put(space.catalog[name].without_state())


class InitialRows(NamedTuple):
    """All that decides the rows of a table that were never written."""

    init: Init
    key: int
    zero_id: int | None


def initial_rows(store: Store, name: str) -> InitialRows:
    stored = workspace_of(store).catalog[name]
    return InitialRows(stored.table.init, stored.key, stored.table.zero_id)


def start_over(store: Store, name: str, rows: InitialRows) -> None:
    """Discards a table's stored rows and optimizer state, and gives it other initial rows."""
    space = workspace_of(store)
    with space.transactions.job(write=True):
        table = replace(space.catalog[name].table, init=rows.init, zero_id=rows.zero_id)
        if has_stored(store, name):
            store.bulk_load(name, [], overwrite=True)
        with space.transaction(write=True), space.changing():
            for cache in space.caches.holding([name]):
                cache.settle()
            space.caches.forget([name])
            stored = space.catalog[name].without_state()
            space.catalog.put(stored._replace(table=table, key=rows.key, former_files=None))


def settle(store: Store) -> None:
    """Waits for write-back and compaction, so that a benchmark pays for all that it caused."""
    with (space := workspace_of(store)).transaction():
        space.storage.queue.drain()
        compaction.wait_until_idle(space.storage.engine, space.pause)


def delete_snapshot(path: Path, name: str) -> None:
    """Deletes a snapshot without opening the store, so it works on a full disk and after damage."""
    with _claimed(path) as snapshots:
        snapshots.delete(name)


def remove_if_no_snapshots(path: Path) -> None:
    with _claimed(path) as snapshots:
        if not snapshots.names():
            files.remove(path)


@contextmanager
def _claimed(path: Path) -> Iterator[Snapshots]:
    folder = Folder(path)
    try:
        folder.claim()
        yield Snapshots(folder)
    finally:
        folder.release()
