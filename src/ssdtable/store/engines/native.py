"""The C++ engine, on the system's RocksDB."""

import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ssdtable import _rocksdb
from ssdtable._sizes import MIB
from ssdtable.errors import CorruptionError
from ssdtable.store.arrays import Bytes
from ssdtable.store.engines import levels
from ssdtable.store.engines import tuning as t
from ssdtable.store.engines.protocol import Counters, File, SstWriter

_NEVER = 2**30


class Engine:
    """See `protocol.Engine`."""

    def __init__(self, path: Path, tuning: t.Tuning, read_only: bool) -> None:
        options = _option_string(_options(tuning, read_only))
        self._db = db = _rocksdb.Engine(os.fsencode(path), options, read_only, tuning.io_threads)
        self.get = db.get
        self.multi_get = db.multi_get  # `get` through RocksDB's MultiGet, to compare with
        self.scan = db.scan
        self.delete_range = db.delete_range
        self.compact = db.compact
        self.property = db.property
        self.close = db.close
        self._tuning = tuning
        self._compacts = tuning.auto_compaction and not read_only
        self._reshaping = threading.Lock()
        self._shape: levels.Shape | None = None
        self._shaped_version: str | None = None
        if self._compacts:
            self._reshape()
            self.set_auto_compaction(True)

    def put(self, keys: Bytes, values: Bytes) -> None:
        self._reshape()
        self._db.put(keys, values)

    def delete(self, keys: Bytes) -> None:
        self._reshape()
        self._db.delete(keys)

    def flush(self) -> None:
        self._reshape()
        self._db.flush()

    def sst_writer(self, path: Path, filtered: bool = True, padded: bool = False) -> SstWriter:
        # Without automatic compaction, each file stays a small run of its own.
        is_run = not self._tuning.auto_compaction
        return self._db.sst_writer(os.fsencode(path), filtered, is_run, padded)

    def ingest(self, paths: list[Path]) -> None:
        self._reshape()
        self._db.ingest([os.fsencode(path) for path in paths])

    def set_auto_compaction(self, enabled: bool) -> None:
        self._db.set_options(_option_string({"disable_auto_compactions": not enabled}))

    def set_levels(self, runs: int, first_level_bytes: int) -> None:
        options: dict[str, object] = {
            "level0_file_num_compaction_trigger": runs,
            "max_bytes_for_level_base": first_level_bytes,
        }
        self._db.set_options(_option_string(options))

    def checkpoint(self, path: Path) -> None:
        self._reshape()
        self._db.checkpoint(os.fsencode(path))

    def files(self) -> list[File]:
        return [File(*file) for file in self._db.files()]

    def counters(self) -> Counters:
        return Counters(*self._db.counters())

    def _reshape(self) -> None:
        """Comes before each call that may add a file, since the shape decides where that goes."""
        if not self._compacts:
            return
        with self._reshaping:
            version = self._db.property("rocksdb.current-super-version-number")
            if version == self._shaped_version:
                return
            if (shape := levels.shape_for(self.files(), self._tuning)) != self._shape:
                self.set_levels(*shape)
            self._shape, self._shaped_version = shape, version


def verify(ssts: list[Path], tuning: t.Tuning) -> Iterator[tuple[Path, str | None]]:
    for file in ssts:
        try:
            _rocksdb.verify_sst(os.fsencode(file), _option_string(_options(tuning, True)))
        except CorruptionError as error:
            yield file, str(error)
        else:
            yield file, None


def _options(tuning: t.Tuning, read_only: bool) -> dict[str, object]:
    # The reader takes its memory out of the block cache, and wants about a byte for each row. Where
    # that is more than there is, pending rows give up a third. A read-only engine has none.
    is_short = tuning.stored_rows > tuning.block_cache_bytes
    memtable_bytes = tuning.memtable_bytes * 2 // 3 if is_short else tuning.memtable_bytes
    spared_bytes = tuning.memtable_bytes - (0 if read_only else memtable_bytes)
    cache_bytes = tuning.block_cache_bytes + 2 * spared_bytes
    return {
        "create_if_missing": True,
        "compression": "kNoCompression",
        "use_direct_reads": tuning.direct_io,
        "optimize_filters_for_hits": not tuning.last_level_filters,
        "bytes_per_sync": t.BYTES_PER_SYNC,
        "disable_auto_compactions": True,  # until the levels have their shape
        "compaction_readahead_size": tuning.readahead_bytes,
        "writable_file_max_buffer_size": min(MIB, tuning.readahead_bytes),
        "write_buffer_size": memtable_bytes,
        "max_write_buffer_number": 2,  # pending rows take the place of both
        "level_compaction_dynamic_level_bytes": True,
        # RocksDB could hold back only range deletions; `compaction.keep_up` holds back rows.
        "level0_slowdown_writes_trigger": _NEVER,
        "level0_stop_writes_trigger": _NEVER,
        "soft_pending_compaction_bytes_limit": 0,
        "hard_pending_compaction_bytes_limit": 0,
        "max_bytes_for_level_base": tuning.first_level_bytes,
        "max_bytes_for_level_multiplier": t.LEVEL_MULTIPLIER,
        "target_file_size_base": tuning.file_bytes,
        "max_background_jobs": t.BACKGROUND_JOBS,
        "max_open_files": tuning.open_files,
        "table_cache_numshardbits": 2,
        "max_manifest_file_size": t.MANIFEST_BYTES,
        "allow_fallocate": False,
        "avoid_flush_during_shutdown": True,
        "info_log_level": "WARN_LEVEL",
        "max_log_file_size": t.MANIFEST_BYTES,
        "keep_log_file_num": 1,
        "stats_dump_period_sec": 0,
        "block_based_table_factory": {
            "format_version": t.SST_FORMAT,
            "block_size": t.BLOCK_BYTES,
            "block_align": tuning.pads_blocks,
            "filter_policy": f"bloomfilter:{t.BLOOM_BITS_PER_KEY}:false",
            "index_block_restart_interval": t.INDEX_RESTART_INTERVAL,
            "index_type": "kTwoLevelIndexSearch",
            "partition_filters": True,
            "cache_index_and_filter_blocks": True,
            "pin_top_level_index_and_filter": False,
            "block_cache": {"capacity": cache_bytes, "high_pri_pool_ratio": 0.9},
        },
    }


def _option_string(options: dict[str, object]) -> str:
    def text(value: object) -> str:
        if isinstance(value, dict):
            return f"{{{_option_string(value)}}}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return ";".join(f"{name}={text(value)}" for name, value in options.items())
