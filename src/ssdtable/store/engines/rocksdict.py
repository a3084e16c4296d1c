"""The engine on the rocksdict wheel, for installs that have no RocksDB of their own."""

import _thread
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict

from ssdtable.errors import CorruptionError, Error, InvalidValueError, StateError, StorageError
from ssdtable.store.arrays import Bytes
from ssdtable.store.engines import tuning as t
from ssdtable.store.engines.protocol import MISSING, Counters, File, Lengths, SstWriter

_KEYS_PER_GET = 1024

_locks: weakref.WeakSet[_thread.RLock] = weakref.WeakSet()  # one for each engine
_opening = threading.RLock()
_forking = ExitStack()


def _wait_for_calls() -> None:
    """Holds every engine until the fork is over, since open(2) forbids one during a direct read."""
    _forking.enter_context(_opening)
    for lock in list(_locks):
        _forking.enter_context(lock)


def _resume_calls() -> None:
    _forking.pop_all().close()


os.register_at_fork(
    before=_wait_for_calls, after_in_parent=_resume_calls, after_in_child=_resume_calls
)


class Engine:
    """See `protocol.Engine`. Calls run one at a time, since rocksdict's objects are not shared."""

    def __init__(self, path: Path, tuning: t.Tuning, read_only: bool) -> None:
        if str(path) != os.fsencode(path).decode(errors="replace"):
            raise InvalidValueError(f"the rocksdict engine needs a UTF-8 path, not {str(path)!r}")
        self._lock = threading.RLock()
        self._tuning = tuning
        self._keys_looked_up = self._ingested_bytes = 0
        self._options = options = _options(tuning)
        options.enable_statistics()
        self._write_options = rocksdict.WriteOptions()
        self._write_options.disable_wal = True  # type: ignore[assignment, method-assign]
        access = rocksdict.AccessType
        self._path = self._opened = path
        if read_only:
            # rocksdict writes a file of its own into the folder that it opens, even to read.
            self._opened = Path(tempfile.mkdtemp(prefix="ssdtable-links-"))
            for file in path.iterdir():
                (self._opened / file.name).symlink_to(file)
        self._db: rocksdict.Rdict | None = None
        with ExitStack() as undo, _errors(self._opened, path):
            undo.callback(self.close)
            # Unless the column family is named, rocksdict takes its options from the folder.
            self._db = rocksdict.Rdict(
                str(self._opened),
                options,
                {"default": options},
                access.read_only(False) if read_only else access.read_write(),
            )
            self._db.set_write_options(self._write_options)
            undo.pop_all()
        with _opening:
            _locks.add(self._lock)

    @contextmanager
    def _use(self) -> Iterator[rocksdict.Rdict]:
        with self._lock, _errors(self._opened, self._path):
            if self._db is None:
                raise StateError("the store is closed")
            yield self._db

    def get(self, keys: Bytes, values: Bytes, lengths: Lengths) -> None:
        wanted = np.flatnonzero(lengths == MISSING)
        with self._use() as db:
            self._keys_looked_up += len(wanted)
            for start in range(0, len(wanted), _KEYS_PER_GET):
                part = wanted[start : start + _KEYS_PER_GET]
                found: Any = db[_split(keys[part])]  # type: ignore[index]
                _fill(values, lengths, zip(part.tolist(), found, strict=True))

    def put(self, keys: Bytes, values: Bytes) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in zip(_split(keys), _split(values), strict=True):
            batch.put(key, value)
        with self._use() as db:
            db.write(batch, self._write_options)

    def delete(self, keys: Bytes) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key in _split(keys):
            batch.delete(key)
        with self._use() as db:
            db.write(batch, self._write_options)

    def scan(self, start: bytes, end: bytes, keys: Bytes, values: Bytes, lengths: Lengths) -> int:
        found = bytearray()

        def entries(cursor: rocksdict.RdictIter) -> Iterator[tuple[int, bytes]]:
            cursor.seek(start)
            for row in range(len(keys)):
                if not cursor.valid() or (key := cursor.key()) >= end:
                    break
                found.extend(key)
                yield row, cursor.value()
                cursor.next()
            cursor.status()  # a bad block ends the iteration in silence

        options = _reading_ahead(
            min(self._tuning.readahead_bytes // 8, keys.nbytes + values.nbytes)
        )
        with self._use() as db:
            _fill(values, lengths, entries(db.iter(options)))
        keys.reshape(-1)[: len(found)] = np.frombuffer(found, np.uint8)
        return len(found) // int(keys.shape[1])

    def delete_range(self, start: bytes, end: bytes) -> None:
        with self._use() as db:
            db.delete_range(start, end)

    def sst_writer(self, path: Path, filtered: bool = True, padded: bool = False) -> SstWriter:
        return _SstWriter(_options(self._tuning, filters=filtered), path)

    def ingest(self, paths: list[Path]) -> None:
        options = rocksdict.IngestExternalFileOptions()
        options.set_move_files(True)
        with self._use() as db:
            size = sum(path.stat().st_size for path in paths)
            db.ingest_external_file([str(path) for path in paths], options)
            self._ingested_bytes += size

    def set_auto_compaction(self, enabled: bool) -> None:
        with self._use() as db:
            db.set_options({"disable_auto_compactions": "false" if enabled else "true"})

    def set_levels(self, runs: int, first_level_bytes: int) -> None:
        options = {
            "level0_file_num_compaction_trigger": str(runs),
            "max_bytes_for_level_base": str(first_level_bytes),
        }
        with self._use() as db:
            db.set_options(options)

    def flush(self) -> None:
        with self._use() as db:
            db.flush()

    def compact(self, first: bytes, last: bytes) -> None:
        options = rocksdict.CompactOptions()
        bottommost = rocksdict.BottommostLevelCompaction.force_optimized()
        options.set_bottommost_level_compaction(bottommost)
        with self._use() as db:
            db.compact_range(first, last, options)
            db.flush()  # compact_range reports no failure, but a failure stops later writes

    def checkpoint(self, path: Path) -> None:
        with self._use() as db:
            db.flush()
            rocksdict.Checkpoint(db).create_checkpoint(str(path))
        (path / "rocksdict-config.json").unlink(missing_ok=True)

    def files(self) -> list[File]:
        with self._use() as db:
            return [
                File(f["level"], f["size"], f["start_key"], f["end_key"]) for f in db.live_files()
            ]

    def property(self, name: str) -> str | None:
        with self._use() as db:
            return db.property_value(name)

    def counters(self) -> Counters:
        """RocksDB's statistics do not tell a lookup's reads from a scan's."""
        with self._use():
            statistics = self._options.get_statistics() or ""
        counts = re.findall(
            r"^rocksdb\.(?:flush|compact)\.write\.bytes COUNT : (\d+)", statistics, re.M
        )
        written = sum(map(int, counts)) + self._ingested_bytes if counts else None
        return Counters(self._keys_looked_up, self._keys_looked_up, None, written)

    def close(self) -> None:
        with self._lock:
            db, self._db = self._db, None
            if db is not None:
                with suppress(Exception):  # it flushes rows that no commit holds
                    db.close()
            if self._opened != self._path:
                shutil.rmtree(self._opened, ignore_errors=True)


def _reading_ahead(size_bytes: int) -> rocksdict.ReadOptions:
    """Left to itself, RocksDB reads ahead only where blocks touch, and padded ones do not."""
    options = rocksdict.ReadOptions()
    options.set_readahead_size(size_bytes)
    return options


def verify(ssts: list[Path], tuning: t.Tuning) -> Iterator[tuple[Path, str | None]]:
    """rocksdict cannot read one file, so this reads all rows. Damaged filters go unseen."""
    try:
        with closing(Engine(ssts[0].parent, tuning, read_only=True)) as engine, engine._use() as db:  # noqa: SLF001
            cursor = db.iter(_reading_ahead(tuning.readahead_bytes))
            cursor.seek_to_first()
            while cursor.valid():
                cursor.next()
            cursor.status()
    except CorruptionError as error:
        damaged = [file for file in ssts if file.name in str(error)]
        if not damaged:
            raise
        yield damaged[0], str(error)
    else:
        yield from ((file, None) for file in ssts)


class _SstWriter:
    def __init__(self, options: rocksdict.Options, path: Path) -> None:
        self._writer = rocksdict.SstFileWriter(options)
        with _errors():
            self._writer.open(str(path))

    def add(self, keys: Bytes, values: Bytes, lengths: Lengths | None = None) -> None:
        whole = _split(values)
        if lengths is not None:
            whole = [value[:n] for value, n in zip(whole, lengths.tolist(), strict=True)]
        with _errors():
            for key, value in zip(_split(keys), whole, strict=True):
                self._writer[key] = value

    def finish(self) -> None:
        with _errors():
            self._writer.finish()


@contextmanager
def _errors(alias: Path | str = "", folder: Path | str = "") -> Iterator[None]:
    """rocksdict raises plain `Exception`, with RocksDB's message."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        kind = CorruptionError if str(error).startswith("Corruption") else StorageError
        raise kind(str(error).replace(str(alias), str(folder))) from None


def _split(matrix: Bytes) -> list[bytes]:
    rows: list[bytes] = matrix.view(f"V{matrix.shape[1]}").ravel().tolist()
    return rows


def _fill(values: Bytes, lengths: Lengths, found: Iterator[tuple[int, bytes | None]]) -> None:
    width = values.shape[1]
    flat = values.reshape(-1).data
    for row, value in found:
        if value is not None:
            lengths[row] = len(value)
            flat[row * width : row * width + min(width, len(value))] = value[:width]


def _options(tuning: t.Tuning, filters: bool = True) -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_format_version(t.SST_FORMAT)
    table.set_block_size(t.BLOCK_BYTES)
    if filters:
        table.set_bloom_filter(t.BLOOM_BITS_PER_KEY, False)
    table.set_index_block_restart_interval(t.INDEX_RESTART_INTERVAL)
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_cache_index_and_filter_blocks(True)
    table.set_pin_top_level_index_and_filter(True)
    table.set_block_cache(rocksdict.Cache(tuning.block_cache_bytes))

    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_use_direct_reads(tuning.direct_io)
    options.set_optimize_filters_for_hits(not tuning.last_level_filters)
    options.set_bytes_per_sync(t.BYTES_PER_SYNC)
    options.set_disable_auto_compactions(not tuning.auto_compaction)
    options.set_compaction_readahead_size(tuning.readahead_bytes)
    options.set_write_buffer_size(tuning.memtable_bytes)
    options.set_max_write_buffer_number(2)
    options.set_level_compaction_dynamic_level_bytes(True)
    options.set_level_zero_file_num_compaction_trigger(t.LEVEL0_FILES)
    options.set_max_bytes_for_level_base(tuning.first_level_bytes)
    options.set_max_bytes_for_level_multiplier(t.LEVEL_MULTIPLIER)
    options.set_target_file_size_base(tuning.file_bytes)
    options.set_max_background_jobs(t.BACKGROUND_JOBS)
    options.set_max_open_files(tuning.open_files)
    options.set_table_cache_num_shard_bits(2)
    options.set_max_manifest_file_size(t.MANIFEST_BYTES)
    options.set_max_log_file_size(t.MANIFEST_BYTES)
    options.set_keep_log_file_num(1)
    options.set_stats_dump_period_sec(0)
    return options
