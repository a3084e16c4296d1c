"""How `io_memory` is spent, and the RocksDB settings that both engines use."""

from dataclasses import dataclass

from ssdtable._sizes import KIB, MIB
from ssdtable.store.engines import padding

MIN_IO_MEMORY = 8 * MIB
DEFAULT_IO_MEMORY = 256 * MIB
_AMPLE_BYTES_PER_ROW = 4  # of `io_memory`

LAST_LEVEL = 6
# Levels that grow slowly trade space for less rewriting: see docs/performance.md.
LEVEL_MULTIPLIER = 3
LEVEL0_FILES = 6  # for rocksdict; the native engine follows levels.py
BACKGROUND_JOBS = 3
BLOCK_BYTES = 4 * KIB
BLOOM_BITS_PER_KEY = 10
INDEX_RESTART_INTERVAL = 4  # nearly halves the index, which must fit the block cache
BYTES_PER_SYNC = 1 * MIB
MANIFEST_BYTES = 4 * MIB  # each commit copies RocksDB's MANIFEST
SST_FORMAT = 5  # the newest that RocksDB 7.8 reads


@dataclass(frozen=True)
class Tuning:
    io_memory: int
    io_threads: int
    direct_io: bool
    stored_rows: int = 0  # roughly
    value_sizes: frozenset[int] = frozenset()  # in bytes, of all the rows that it may hold
    auto_compaction: bool = True
    open_files: int = 64  # see open_files.py

    def must_reopen_for(self, wanted: "Tuning") -> bool:
        """Returns whether `wanted` changes a setting that is fixed while the engine runs."""
        outgrew_filters = self.last_level_filters and not wanted.last_level_filters
        return outgrew_filters or self.pads_blocks != wanted.pads_blocks

    @property
    def pads_blocks(self) -> bool:
        return padding.is_worthwhile(self.value_sizes)

    @property
    def last_level_filters(self) -> bool:
        """A filter that is not in memory costs the very read that it is meant to save."""
        return self.stored_rows * BLOOM_BITS_PER_KEY // 8 < self.block_cache_bytes // 2

    @property
    def memtable_bytes(self) -> int:
        """The size of one memtable; RocksDB keeps two."""
        return self.io_memory * 3 // 16

    @property
    def first_level_bytes(self) -> int:
        """The most that the first level holds; RocksDB sizes levels back from the last."""
        return 16 * self.memtable_bytes

    @property
    def block_cache_bytes(self) -> int:
        """Indexes and filters live here too."""
        return self.io_memory * 5 // 16

    @property
    def write_queue_bytes(self) -> int:
        return self.io_memory // 16

    @property
    def read_queue_bytes(self) -> int:
        """For prefetched rows on their way to a cache. The eighth left over is for compaction."""
        return self.io_memory // 8

    @property
    def journal_bytes(self) -> int:
        """For the keys of changed rows. Sorting them takes about four times as much."""
        return min(2 * MIB, self.io_memory // 256)

    @property
    def file_queues(self) -> int:
        """How many queues a read from a table's init files may use. Each takes up to 2 MiB."""
        return max(1, self.io_memory // (32 * MIB))

    @property
    def file_bytes(self) -> int:
        """Compaction keeps a file's index and filter in memory until it has written the file."""
        return min(64 * MIB, 2 * self.io_memory)

    @property
    def readahead_bytes(self) -> int:
        return min(2 * MIB, self.io_memory // 128)


def recommended_io_memory(stored_rows: int) -> int:
    """Returns a power of two that keeps all indexes and filters in memory, as a miss needs."""
    return 1 << (max(DEFAULT_IO_MEMORY, _AMPLE_BYTES_PER_ROW * stored_rows) - 1).bit_length()
