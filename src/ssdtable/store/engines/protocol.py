"""What the store asks of a key-value engine. Engines know nothing of tables, rows or commits."""

from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ssdtable.store.arrays import Bytes

KEY_BYTES = 12
MISSING = -1

Lengths = NDArray[np.int32]


class File(NamedTuple):
    level: int
    size_bytes: int
    first_key: bytes
    last_key: bytes


class Counters(NamedTuple):
    """What an engine has done since it was opened. A figure that it cannot tell is None."""

    keys_looked_up: int
    multi_get_keys: int  # those of them that RocksDB answered, and not the native reader
    disk_reads: int | None  # for those keys, of indexes and filters too; scans are not counted
    bytes_written: int | None  # to SSTs: by flushes, by compactions, and for ingest
    # The last two are memory that the native engine uses now, beyond RocksDB's own.
    reader_bytes: int = 0  # for indexes and filters
    pending_bytes: int = 0  # for writes that are in no file yet


class SstWriter(Protocol):
    def add(self, keys: Bytes, values: Bytes, lengths: Lengths | None = None) -> None:
        """Appends entries, each cut to its length if there are `lengths`. Keys must ascend."""

    def finish(self) -> None:
        """Completes and syncs the file, which must have an entry."""


class Engine(Protocol):
    """One RocksDB, with no write-ahead log. Calls are thread-safe.

    Keys are `[n, KEY_BYTES]` and values `[n, width]`. A read stores each value's true length, and
    as many of its bytes as fit. Failures are `StorageError`, or `CorruptionError` for damage.
    """

    def get(self, keys: Bytes, values: Bytes, lengths: Lengths) -> None:
        """Looks up the keys whose length is MISSING. It stays so for those that are not stored."""

    def put(self, keys: Bytes, values: Bytes) -> None:
        """Writes all or none. Of equal keys, the last wins."""

    def delete(self, keys: Bytes) -> None: ...

    def scan(self, start: bytes, end: bytes, keys: Bytes, values: Bytes, lengths: Lengths) -> int:
        """Fills the arrays with entries from `start` to before `end`. Returns how many."""

    def delete_range(self, start: bytes, end: bytes) -> None:
        """Deletes from `start` to before `end`, for keys that will never be used again.

        `get` no longer finds them, but `scan` may until they have been compacted.
        """

    def sst_writer(self, path: Path, filtered: bool = True, padded: bool = False) -> SstWriter:
        """A file needs no filter if it has every key of its range, or is only ever scanned.

        Only the native engine can pad blocks: see padding.py.
        """

    def ingest(self, paths: list[Path]) -> None:
        """Takes over finished files, all or none. They must not overlap each other."""

    def set_auto_compaction(self, enabled: bool) -> None: ...

    def set_levels(self, runs: int, first_level_bytes: int) -> None:
        """Sets how many runs start a compaction, and the most that the level they go to holds."""

    def flush(self) -> None:
        """Puts all that was written into files."""

    def compact(self, first: bytes, last: bytes) -> None:
        """Rewrites the files that hold keys from `first` to `last` into the last level."""

    def checkpoint(self, path: Path) -> None:
        """Flushes, then makes a new folder that is a whole RocksDB, sharing SSTs by hard link."""

    def files(self) -> list[File]: ...

    def property(self, name: str) -> str | None:
        """One of RocksDB's properties, such as "rocksdb.block-cache-usage"."""

    def counters(self) -> Counters: ...

    def close(self) -> None:
        """Waits for calls in progress. What no checkpoint holds may be lost."""
