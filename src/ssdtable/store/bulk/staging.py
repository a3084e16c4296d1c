"""The frame of every bulk call: files are made aside, and count only once all are finished."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ssdtable._sizes import MIB
from ssdtable.errors import StateError
from ssdtable.store import compaction, files
from ssdtable.store.arrays import Bytes
from ssdtable.store.database import Database
from ssdtable.store.engines.protocol import KEY_BYTES, Engine, SstWriter
from ssdtable.store.manifest import StoredTable

# Called with the bytes of rows done so far, and with their total if it is known.
Progress = Callable[[int, int | None], object]

_FILE_BYTES = 128 * MIB
_FILE_ROWS = 2**21  # a file's filters and indexes stay in memory until it is finished
_SST_BYTES_PER_ROW = 16  # RocksDB's own: what is left of the key, lengths, index and filter


def rows_per_file(value_bytes: int) -> int:
    return min(_FILE_ROWS, _FILE_BYTES // value_bytes)


def disk_bytes(rows: int, value_bytes: int) -> int:
    return rows * (value_bytes + _SST_BYTES_PER_ROW)


def entry_bytes(value_bytes: int) -> int:
    """The memory of one key and value, with room for rocksdict's copies of them."""
    return 2 * (KEY_BYTES + value_bytes) + 96


@dataclass
class Staging:
    database: Database
    folder: Path
    # Each batch is ingested whole, and wins over those before it.
    batches: list[list[Path]] = field(default_factory=list)
    _originals: list[StoredTable] = field(default_factory=list)

    def target(self, name: str, *, overwrite: bool) -> StoredTable:
        """What the table will be. A replacement has a new number, so the old rows are no part."""
        old = self.database.manifest[name]
        self._originals.append(old)
        if not overwrite:
            return old
        return StoredTable(old.table, self.database.manifest.take_number(), old.key)

    def finish(self, targets: Sequence[StoredTable]) -> None:
        database, engine = self.database, self.database.engine
        database.check()
        database.flush()
        old = self._originals
        if any(database.manifest.tables.get(was.table.name) is not was for was in old):
            raise StateError("the table was replaced, dropped or restored during the bulk call")
        replaced = [was for was, now in zip(old, targets, strict=True) if was is not now]
        with database.changing():
            for batch in filter(None, self.batches):
                engine.ingest(batch)
            for target in targets:
                database.forget(target.table.name)
                database.manifest.tables[target.table.name] = target
                database.touch(target, redefined=True)
            for table in replaced:
                engine.delete_range(*table.key_range)
        for table in replaced:
            compaction.compact(engine, *table.key_range)
        compaction.merge_small_files(engine)


@contextmanager
def staged(database: Database) -> Iterator[Staging]:
    with files.storage_errors():
        folder = database.folder.new_scratch()
    try:
        with compaction.paused(database.engine):
            yield Staging(database, folder)
    finally:
        with files.storage_errors():
            files.remove(folder)


class SstSequence:
    """Writes ascending entries into as many full-sized files as they need."""

    def __init__(self, staging: Staging) -> None:
        self._engine: Engine = staging.database.engine
        self._prefix = staging.folder / str(len(staging.batches))
        self._paths: list[Path] = []
        self._writer: SstWriter | None = None
        self._room = 0
        staging.batches.append(self._paths)

    def add(self, keys: Bytes, values: Bytes) -> None:
        while len(keys):
            if self._writer is None:
                self._paths.append(Path(f"{self._prefix}-{len(self._paths)}.sst"))
                self._writer = self._engine.sst_writer(self._paths[-1])
                self._room = rows_per_file(values.shape[1])
            count = min(len(keys), self._room, max(1, MIB // values.shape[1]))
            self._writer.add(keys[:count], values[:count])
            keys, values = keys[count:], values[count:]
            self._room -= count
            if self._room == 0:
                self.finish()

    def finish(self) -> None:
        if self._writer:
            self._writer.finish()
            self._writer = None
