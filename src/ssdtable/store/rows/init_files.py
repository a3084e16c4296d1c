"""The open files of the tables that start from files. Any thread may read.

A table's files are checked before their first use, and not when the store opens, so a store can be
opened to say where they have moved, or to use its other tables.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ssdtable import _core
from ssdtable.store import files
from ssdtable.store.arrays import Bytes, Ids
from ssdtable.store.engines import open_files
from ssdtable.store.engines.tuning import Tuning
from ssdtable.store.manifest import StoredTable, with_files
from ssdtable.store.table import Shard
from ssdtable.store.tensors.finding import check_files
from ssdtable.store.tensors.from_files import FromFiles, placed_digest, record_of

_EXPECTED_FILES = 16  # sets the share of descriptors; reads come sorted by file, so few are enough


class InitFiles:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._readers: dict[int, _core.FileReader] = {}  # by alignment
        self._open: dict[str, _core.FileRows] = {}  # by `placed_digest`
        self._lock = threading.Lock()

    @property
    def reads(self) -> int:
        """The number of reads that it has asked of the disk."""
        return sum(reader.reads for reader in list(self._readers.values()))

    def check(self, table: str, init: FromFiles) -> None:
        """Raises unless the files are the recorded ones now."""
        with self._lock:
            self._open[placed_digest(init)] = self._opened(table, init)

    def read(self, stored: StoredTable, ids: Ids, places: NDArray[np.intp], out: Bytes) -> int:
        """Fills in `out[places]` where the files have rows for `ids[places]`, and counts those."""
        table, init = stored.table, stored.table.init
        assert isinstance(init, FromFiles)
        shard = table.shard or Shard(table.name)
        wanted = ids[places]
        if not ((wanted >= 0) & (wanted < init.shape[0] - shard.row_offset)).any():
            return 0
        with self._lock:
            if not (known := self._open.get(key := placed_digest(init))):
                known = self._open[key] = self._opened(table.name, init)
        dtypes = _core.Dtype[table.dtype], _core.Dtype[stored.trained_dtype]
        offsets = shard.row_offset, shard.column_offset
        window = _core.RowWindow(table.name, *offsets, table.dim, *dtypes)
        return known.read(window, ids, places, out)

    def _opened(self, table: str, init: FromFiles) -> _core.FileRows:
        record, statuses = record_of(init), check_files(table, init)
        with files.storage_errors():
            on_each_disk = {s.st_dev: path for s, path in zip(statuses, init.paths, strict=True)}
            direct = all(map(files.has_direct_io, on_each_disk.values()))
        reader = self._reader(max(map(_core.direct_alignment, on_each_disk.values())) * direct)
        stamps = [
            _core.RowFile(path, status.st_ino, status.st_size, status.st_mtime_ns)
            for path, status in zip(init.paths, statuses, strict=True)
        ]
        spans = [_core.RowSpan(part.file, part.offset, part.rows) for part in record.tensors]
        dtype = _core.Dtype[record.dtype]
        return _core.FileRows(reader, stamps, spans, dtype, record.dim)

    def _reader(self, alignment: int) -> _core.FileReader:
        if alignment not in self._readers:
            tuning = self._tuning
            descriptors = open_files.take((id(self), alignment), tuning.io_memory, _EXPECTED_FILES)
            self._readers[alignment] = _core.FileReader(
                alignment, descriptors, tuning.io_threads, tuning.file_queues
            )
        return self._readers[alignment]

    def keep(self, tables: Iterable[StoredTable]) -> None:
        """Closes the files of all other tables, so that removing one frees its space."""
        if self._open:
            wanted = {placed_digest(init) for _, init in with_files(tables)}
            with self._lock:
                self._open = {key: rows for key, rows in self._open.items() if key in wanted}

    def close(self) -> None:
        with self._lock:
            for alignment in self._readers:
                open_files.give_back((id(self), alignment))
            self._open, self._readers = {}, {}
