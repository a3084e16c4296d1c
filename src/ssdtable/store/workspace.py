"""The parts of an open store, and the moves that involve them all: start, commit, switch, close.

A row's current value is in its table's cache if it is there, else in the write queue, else in the
engine, else it is computed or read from the table's init files. Methods are called inside a
transaction.
"""

import ctypes
import os
import shutil
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from pathlib import Path

from ssdtable.errors import InitFileError, InvalidValueError, StateError
from ssdtable.store import files
from ssdtable.store.catalog import Catalog
from ssdtable.store.engines import compaction
from ssdtable.store.engines.tuning import Tuning
from ssdtable.store.history.commit import ROWS, Commit, describe_file
from ssdtable.store.history.folder import LOCK, Folder
from ssdtable.store.history.locks import Lock
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.history.spare import Spare
from ssdtable.store.journal.writing import Journal
from ssdtable.store.manifest import Manifest, StoredTable, with_files
from ssdtable.store.rows.budget import IoBudget
from ssdtable.store.rows.caches import Cache, Caches
from ssdtable.store.rows.codec import value_sizes
from ssdtable.store.rows.init_files import InitFiles
from ssdtable.store.rows.sketch import Sketches
from ssdtable.store.rows.storage import Storage
from ssdtable.store.table import check_same_shape
from ssdtable.store.tensors.from_files import moved, placed_digest, places_of
from ssdtable.store.transactions import Transactions
from ssdtable.store.workers import Failure


@dataclass(frozen=True)
class Settings:
    engine: str
    io_memory: int
    io_threads: int
    read_only: bool = False
    keep_snapshots: int | None = None
    snapshot: str | None = None  # the one to open; a reader stays on it
    temporary: bool = False


class Workspace:
    storage: Storage
    journal: Journal | None  # readers and published stores keep none
    head: Commit  # the last commit, or the snapshot that was opened

    def __init__(self, root: Path, settings: Settings, catalog: Catalog) -> None:
        self.settings = settings
        self.catalog = catalog
        self.folder = Folder(root)
        self.snapshots = Snapshots(self.folder)
        self.transactions = Transactions(self.folder, partial(_why_read_only, settings, catalog))
        self.transaction = self.transactions.transaction
        self.spare = Spare(self.snapshots, self.transactions)
        self._dense: Path | None = None  # the file of dense weights for the next commit
        self.caches = Caches()
        self.sketches = Sketches()
        shares = Tuning(settings.io_memory, settings.io_threads, False)
        self.budget, self.init_files = IoBudget(shares), InitFiles(shares)
        self._held = ExitStack()  # the storage, with its clone or the lock on its commit
        self._counted = Counter[str]()  # by the engines that it has had before
        _open.add(self)

    def changing(self) -> Failure:
        """Guards a change that would leave a mix of old and new if it stopped halfway."""
        return self.transactions.failure

    def pause(self) -> None:
        """Lets signal handlers run in the middle of a long call."""
        version = self.catalog.version
        self.transactions.pause()
        if self.catalog.version != version:
            raise StateError("a signal handler changed the store's tables during this call")

    def start(self, commit: Commit | None, pin: Lock | None = None) -> None:
        """Opens the engine on `commit`, or on nothing. A reader hands over its `pin` on it."""
        if commit:
            self.head = commit
            self.catalog.adopt(commit.manifest, uncommitted=False)
        self._run(commit, self._clone(commit), pin)

    def _clone(self, commit: Commit | None) -> Path | None:
        if self.settings.read_only:
            return None
        clone = self.folder.new_scratch()
        try:
            if commit:
                commit.clone_rows(clone)
        except BaseException:
            files.remove(clone)
            raise
        return clone

    def _run(self, commit: Commit | None, clone: Path | None, pin: Lock | None) -> None:
        settings = self.settings
        if clone:
            self._held.callback(shutil.rmtree, clone, ignore_errors=True)
            path, probe = clone, self.folder.root / LOCK
        else:
            assert commit
            assert pin
            self._held.callback(pin.release)
            path, probe = commit.path / ROWS, commit.file_paths[0]
        tuning = Tuning(
            settings.io_memory,
            settings.io_threads,
            files.has_direct_io(probe),
            auto_compaction=not self.catalog.published,  # publishing has its own rule
        )
        tuning = self._fitted(tuning, commit)
        self.journal = note = None
        if clone and not self.catalog.published:
            self.journal = Journal(self.folder, clone / "journal.part", tuning.journal_bytes)
            if commit:
                self.journal.start_from(commit, self.catalog)
            note = self.journal.note
        self.storage = Storage(
            settings.engine,
            path,
            tuning,
            not clone,
            self.transactions.failure,
            self.init_files,
            note,
        )
        self._held.callback(self.storage.close)

    def _fitted(self, tuning: Tuning, commit: Commit | None) -> Tuning:
        """Returns the tuning for the tables that the store has now."""
        sizes = frozenset(size for stored in self.catalog for size in value_sizes(stored))
        rows = commit.record["entries"] if commit else 0
        return replace(tuning, stored_rows=rows, value_sizes=sizes)

    def close(self) -> None:
        """Lets go of everything without a commit. It takes its own transaction."""
        with self.transaction(checked=False), ExitStack() as closing:
            if self.settings.temporary and not (self.transactions.closed or self.folder.is_lost()):
                closing.callback(shutil.rmtree, self.folder.root, ignore_errors=True)
            closing.callback(self.folder.release)
            closing.callback(self.init_files.close)
            for cache in self.caches.holding():  # once the queue is closed, and drops their rows
                closing.callback(cache.settle)
            self.transactions.mark_closed()
            self.caches, self.sketches = Caches(), Sketches()
            self._held.close()

    def disk_counts(self) -> dict[str, int]:
        """Returns what has been read and written since opening, as far as the engine can tell."""
        counts = self._engines_counts()
        if "disk_reads" in counts:
            counts["disk_reads"] += self.init_files.reads
        return counts

    def _engines_counts(self) -> dict[str, int]:
        now = self.storage.engine.counters()._asdict()
        known = [
            key for key in ("keys_looked_up", "disk_reads", "bytes_written") if now[key] is not None
        ]
        return {key: self._counted[key] + now[key] for key in known}

    def in_use(self, name: str) -> bool:
        """Returns whether a module has the table. The cache of one that is gone is let go."""
        if (cache := self.caches.of(name)) and cache.abandoned():
            self.detach(cache)
        return self.caches.of(name) is not None

    def detach(self, cache: Cache) -> None:
        try:
            if not self.transactions.failure.error:
                self._write_back(cache, pausing=False)
        finally:
            cache.settle()
        self.caches.remove(cache)

    def flush(self, names: Iterable[str] | None = None, *, pausing: bool = True) -> None:
        """Gives the engine the current value of every row of these tables, or of all."""
        for cache in self.caches.holding(names):
            self._write_back(cache, pausing)
        self.storage.queue.drain()

    def _write_back(self, cache: Cache, pausing: bool) -> None:
        while cache.write_back_some():
            self.storage.queue.drain(keep_bytes=self.budget.write_bytes)
            if pausing:
                self.pause()

    def commit(self, after: int = 0) -> Commit:
        """The commit's number is above `after`, and above that of every commit in the folder."""
        self.folder.check_ours()
        storage = self.storage
        self._save_rows(pausing=True)
        if storage.tuning.auto_compaction:
            compaction.bound_space(storage.engine, self.transactions.pause)
            compaction.merge_small_files(storage.engine)
        self._save_rows(pausing=False)  # a signal handler may have changed some
        with self.changing(), files.storage_errors():
            commit = self.folder.new_commit(after, self.catalog.seal, storage.engine, self._dense)
            if self.journal:  # first, so that whoever finds the commit finds its changes too
                self.journal.save(commit, self.catalog)
            self.folder.make_current(commit)
            self.head = commit
            self.catalog.mark_saved()
        self.init_files.keep(self.catalog)
        wanted = self._fitted(storage.tuning, self.head)
        if storage.tuning.must_reopen_for(wanted) and not self.transactions.nested:
            self.switch(self.head)
        return self.head

    def _save_rows(self, pausing: bool) -> None:
        self.sketches.keep({stored.counts for stored in self.catalog})
        self.sketches.save(self.storage.queue)
        self.flush(pausing=pausing)

    def set_dense(self, file: Path | None) -> None:
        """Gives a published store's next commit a copy of this file of dense weights."""
        known = self.head.record.get("dense") if self.folder.holds_store() else None
        if known and not file:
            raise InvalidValueError(
                f"{self.folder.root} has dense weights, which would no longer match its tables; "
                "publish the model with ssdtable.publish, or use a new folder"
            )
        self._dense = file
        if file and describe_file(file) != known:
            self.catalog.note_change()

    def snapshot(self, name: str) -> None:
        with files.storage_errors():
            self.snapshots.add(name, self.commit())
            if self.settings.keep_snapshots:
                self.snapshots.keep_newest(self.settings.keep_snapshots)

    def check_can_switch(self, manifest: Manifest, where: str) -> None:
        """Raises unless `manifest` has the tables that modules are using, and its init files."""
        self.find_new_files(manifest.tables.values())
        for name in filter(self.in_use, self.caches.names()):
            if name not in manifest.tables:
                raise InvalidValueError(f'{where} has no table "{name}", which a module is using')
            found, used = manifest.tables[name].table, self.catalog[name].table
            check_same_shape(found, replace(used, rows=found.rows), where)

    def find_new_files(self, tables: Iterable[StoredTable]) -> None:
        """Raises if taking these tables would make the store need files that it cannot find.

        Files that have moved are found if one of the store's own tables has the same ones.
        """
        if not (wanted := with_files(tables)):
            return
        own, places = [init for _, init in with_files(self.catalog)], self.catalog.file_places()
        known = set(map(placed_digest, own))
        for name, recorded in wanted:
            if placed_digest(init := moved(recorded, places)) in known:
                continue
            try:
                self.init_files.check(name, init)
            except InitFileError:
                if init not in own:
                    raise
                self.catalog.move_files(places_of(init, own[own.index(init)].paths), lasting=False)
            known.add(placed_digest(init))

    def switch(self, commit: Commit, pin: Lock | None = None) -> None:
        """Discards the working state, and goes on from `commit`. A reader hands over its `pin`."""
        with files.storage_errors():
            clone = self._clone(commit)  # it is slow from another disk, and harmless if it fails
        revisions = {name: self.catalog[name].revision for name in self.caches.names()}
        with self.changing(), files.storage_errors():
            for cache in self.caches.holding():
                cache.settle()
            self._counted = Counter(self._engines_counts())
            self._held.close()
            self.sketches = Sketches()
            self.head = commit if pin else self.head
            self.catalog.adopt(commit.manifest, uncommitted=commit is not self.head)
            self._run(commit, clone, pin)
            self.init_files.keep(self.catalog)
            self.caches.forget([n for n, was in revisions.items() if not self._catch_up(n, was)])

    def _catch_up(self, name: str, revision: str | None) -> bool:
        """Evicts the rows that changed since `revision`. Returns False if they are not known."""
        now, cache = self.catalog[name], self.caches.of(name)
        assert cache
        changes = now.origin.changes if now.origin else ()
        missed = list(dropwhile(lambda change: change.since != revision, changes))
        for change in missed:
            for found in self.storage.entries(change.number, 1):
                cache.evict(name, found.ids)
        return now.revision == revision or bool(missed)


def _why_read_only(settings: Settings, catalog: Catalog) -> str | None:
    if not settings.read_only:
        return None
    return "is published, and so" if catalog.published else "was opened"


_open: weakref.WeakSet[Workspace] = weakref.WeakSet()


def _disown_in_child() -> None:
    for space in _open:
        space.transactions.disown()
        # Closing an inherited RocksDB waits for ever on threads that are not there.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(space))


os.register_at_fork(after_in_child=_disown_in_child)
