"""The frame of every bulk call: files are made aside, and count only once all are finished.

A file is written in the scratch folder, and renamed when it is whole. A job that can be resumed
renames its files of rows into the staging folder, which outlives the process until the next commit.
A file's name and the job decide its contents, so one that is there already is not written again.
"""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError, StateError
from ssdtable.store import files
from ssdtable.store.arrays import Bytes
from ssdtable.store.engines import compaction, padding
from ssdtable.store.engines.protocol import KEY_BYTES, Lengths, SstWriter
from ssdtable.store.journal.file import Recorder
from ssdtable.store.manifest import StoredTable
from ssdtable.store.table import Table
from ssdtable.store.workers import Workers
from ssdtable.store.workspace import Workspace

_FILE_BYTES = 128 * MIB
_FILE_ROWS = 2**21  # a file's filters and indexes stay in memory until it is finished
_SST_BYTES_PER_ROW = 16  # RocksDB's own: what is left of the key, lengths, index and filter
_MOST_QUEUED_BYTES = 8 * MIB
_JOB = "job.json"


def rows_per_file(value_bytes: int) -> int:
    return min(_FILE_ROWS, _FILE_BYTES // value_bytes)


def disk_bytes(rows: int, value_bytes: int) -> int:
    return int(rows * (value_bytes + _SST_BYTES_PER_ROW) * padding.growth(value_bytes))


def entry_bytes(value_bytes: int) -> int:
    """Returns the memory of one key and value, with room for rocksdict's copies of them."""
    return 2 * (KEY_BYTES + value_bytes) + 96


class Job(NamedTuple):
    """A bulk call that can be resumed."""

    facts: dict[str, object]  # all that its files depend on, as JSON, by their names in a message
    resume: bool  # otherwise, what an earlier job left is discarded


class Staging:
    """One bulk call's files. Its caller is in a job, and it takes transactions as it needs them."""

    def __init__(self, space: Workspace, folder: Path, kept: Path) -> None:
        self.space = space
        self.folder = folder
        self.kept = kept  # for finished files of rows
        self.writer = Workers("ssdtable-stage", 1)
        self.batches: list[list[Path]] = []  # each is ingested whole, and wins over those before it
        self._generation = space.catalog.generation
        self._originals: dict[str, StoredTable | None] = {}
        self._queued: deque[tuple[Future[None], int]] = deque()
        self._queued_bytes = 0

    def target(self, name: str, *, overwrite: bool) -> StoredTable:
        """Returns the entry to fill. A replacement has a new number, and so no old rows."""
        self._originals[name] = old = self.space.catalog[name]
        return StoredTable(old.table, self.take_numbers(), old.key) if overwrite else old

    def target_to_load(self, name: str, *, overwrite: bool) -> StoredTable:
        """As `target`, but a replacement has none of the rows in the table's files either."""
        former = self.space.catalog[name].former_files
        target = self.target(name, overwrite=overwrite)
        return target._replace(former_files=former).without_files() if overwrite else target

    def new_target(self, table: Table) -> StoredTable:
        self._originals[table.name] = None
        with self.space.transaction():
            return self.space.catalog.draft(table)

    def take_numbers(self, count: int = 1) -> int:
        with self.space.transaction():
            return self.space.catalog.take_numbers(count)

    def check_free_space(self, needed_bytes: int, advice: str) -> None:
        files.check_free_space(self.folder, needed_bytes - files.size(self.kept), advice)

    def queue(self, write: Callable[[], None], size: int) -> None:
        """Runs it in the background, in order, so that making rows overlaps writing them."""
        self._queued.append((self.writer.submit(write), size + 1024))
        self._queued_bytes += size + 1024
        self._drain(_MOST_QUEUED_BYTES)

    def _drain(self, keep_bytes: int) -> None:
        while self._queued_bytes > keep_bytes:
            future, size = self._queued.popleft()
            self._queued_bytes -= size
            future.result()

    def recorder_for(self, target: StoredTable) -> Recorder | None:
        """Returns a recorder for the keys in the files, if the journal has a use for them."""
        was, journal = self._originals[target.table.name], self.space.journal
        if not (journal and was and was.number == target.number):
            return None
        return journal.new_recorder(self.folder / "keys")

    def finish(self, targets: Sequence[StoredTable], recorder: Recorder | None = None) -> None:
        """Makes the files the tables' rows, and the targets their entries, in one change.

        `recorder` must have been given the key of every row in the files.
        """
        self._drain(0)
        space, names = self.space, [target.table.name for target in targets]
        with space.transaction(write=True):
            space.flush(names, pausing=False)
            pairs = [(space.catalog.get(t.table.name), self._merged(t)) for t in targets]
            replaced = [was for was, now in pairs if was and was.number != now.number]
            unused = [
                was.numbers - now.numbers for was, now in pairs if was and was.number == now.number
            ]
            batches = [list(map(self._expendable, batch)) for batch in self.batches if batch]
            storage = space.storage
            with space.changing():
                for batch in batches:
                    storage.engine.ingest(batch)
                space.caches.forget(names)
                for _, now in pairs:
                    space.catalog.put(now, now.revision)
                    if space.journal:
                        space.journal.note_ingest(now, recorder)
                storage.discard(chain(*unused))
                ranges = storage.discard(chain(*(was.numbers for was in replaced)))
            if ranges:
                compaction.compact(storage.engine, ranges, space.pause)
            if storage.tuning.auto_compaction:
                compaction.merge_small_files(storage.engine)

    def _merged(self, target: StoredTable) -> StoredTable:
        """A table that keeps its rows also keeps the steps and growth that it has had meanwhile."""
        catalog, name = self.space.catalog, target.table.name
        was, now = self._originals[name], catalog.get(name)
        if catalog.generation != self._generation or (was and was.number) != (now and now.number):
            raise StateError("the table was replaced, dropped or restored during the bulk call")
        if not (was and now and target.number == was.number):
            return target
        fields = zip(target._fields, was, target, strict=True)
        changes: dict[str, Any] = {field: new for field, old, new in fields if new != old}
        merged = now._replace(**changes)
        times = merged.step_times.reopened(merged.step)
        return merged._replace(written_step=merged.step, step_times=times, revision=None)

    def _expendable(self, path: Path) -> Path:
        """Ingesting takes a file away, and a kept one must stay until the commit."""
        if path.parent != self.folder:
            with files.storage_errors():
                files.link(path, self.folder / path.name)
        return self.folder / path.name

    def abandon_writes(self) -> None:
        for future, _ in self._queued:
            future.cancel()
        self.writer.close()


@contextmanager
def staged(space: Workspace, job: Job | None = None) -> Iterator[Staging]:
    """The caller is in a job of the store's."""
    undo = ExitStack()
    try:
        with space.transaction(write=True), files.storage_errors():
            kept = _kept_folder(space, job) if job else None
            folder = space.folder.new_scratch()
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            undo.enter_context(space.folder.using_staging())
            undo.enter_context(compaction.paused(space.storage.engine, space.storage.tuning))
            staging = Staging(space, folder, kept or folder)
            undo.callback(staging.abandon_writes)
        try:
            yield staging
        except Exception:  # the input or the disk is at fault; after Ctrl-C, the job can go on
            if kept:
                staging.abandon_writes()
                space.folder.clear_staging()
            raise
    finally:
        with space.transaction(checked=False):
            undo.close()


def _kept_folder(space: Workspace, job: Job) -> Path:
    kept = space.folder.staging / space.head.path.name
    facts = json.loads(json.dumps({**job.facts, "store": space.catalog.manifest().to_json()}))
    if job.resume and any(kept.glob("*.sst")):
        before = json.loads((kept / _JOB).read_bytes())
        if changed := [name for name in facts if facts[name] != before.get(name)]:
            raise InvalidValueError(
                f"cannot resume, because the {changed[0]} has changed since the interrupted run; "
                "run it without resuming, to start again"
            )
        return kept
    space.folder.check_ours()
    space.folder.clear_staging()
    files.make_folder(kept)
    files.write(kept / _JOB, json.dumps(facts).encode())
    files.sync(kept)
    return kept


class SstFile:
    """Writes one file. Only one thread may use it at a time."""

    def __init__(self, staging: Staging, path: Path, filtered: bool) -> None:
        self.path = path
        self.finished = path.exists()
        self._draft = staging.folder / f"{path.name}.part"
        self._open = partial(
            staging.space.storage.engine.sst_writer, self._draft, filtered=filtered
        )
        self._writer: SstWriter | None = None

    def add(self, keys: Bytes, values: Bytes, lengths: Lengths | None = None) -> None:
        if not self.finished:
            if not self._writer:
                sizes = [values.shape[1]] if lengths is None else set(lengths.tolist())
                self._writer = self._open(padded=padding.is_worthwhile(sizes))
            self._writer.add(keys, values, lengths)

    def finish(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.finish()
            with files.storage_errors():
                self._draft.rename(self.path)


class SstSequence:
    """Writes ascending entries into as many full-sized files as they need. It keeps the arrays.

    One with a `name` can be resumed.
    """

    def __init__(self, staging: Staging, name: str | None = None, filtered: bool = True) -> None:
        self.staging = staging
        self._filtered = filtered
        self._prefix = staging.kept / name if name else staging.folder / str(len(staging.batches))
        self._paths: list[Path] = []
        self._file: SstFile | None = None
        self._room = 0
        staging.batches.append(self._paths)

    def add(self, keys: Bytes, values: Bytes, lengths: Lengths | None = None) -> None:
        done, width = 0, values.shape[1]
        while done < len(keys):
            if self._file is None:
                self._paths.append(Path(f"{self._prefix}-{len(self._paths)}.sst"))
                self._file = SstFile(self.staging, self._paths[-1], self._filtered)
                self._room = _FILE_ROWS
            self._room = min(self._room, rows_per_file(width))
            count = min(len(keys) - done, self._room, max(1, MIB // width))
            part = slice(done, done + count)
            entries = keys[part], values[part], None if lengths is None else lengths[part]
            self.staging.queue(partial(self._file.add, *entries), count * (KEY_BYTES + width))
            done, self._room = done + count, self._room - count
            if self._room == 0:
                self.finish()

    def finish(self) -> None:
        if self._file:
            self.staging.queue(self._file.finish, 0)
            self._file = None
