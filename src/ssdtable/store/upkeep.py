"""Changes that the command and the adapters make to a store, and that `Store` does not offer."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ssdtable.store import files
from ssdtable.store.engines import compaction
from ssdtable.store.history.folder import Folder
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table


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


def start_over(store: Store, table: Table, key: int | None = None) -> None:
    """Puts `table` in the place of the one of its name, and discards all that was stored for that.

    `key` seeds its initial rows. By default it is the old table's.
    """
    space, name = workspace_of(store), table.name
    with space.transaction(write=True):
        old, catalog = space.catalog[name], space.catalog
        has_keys = access.first_stored(space, old) is not None or len(old.numbers) > 1
        space.flush([name], pausing=False)
        with space.changing():
            for cache in space.caches.holding([name]):
                cache.settle()
            space.caches.forget([name])
            catalog.put(StoredTable(table, catalog.take_numbers(), old.key if key is None else key))
            ranges = space.storage.discard(old.numbers if has_keys else ())
        if ranges:
            compaction.compact(space.storage.engine, ranges, space.pause)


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
