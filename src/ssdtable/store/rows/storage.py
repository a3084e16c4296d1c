"""The rows below the caches: a running engine, and the queue of writes in front of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssdtable import _core
from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable._sizes import MIB
from ssdtable.store import engines
from ssdtable.store.arrays import Addresses, Bytes, Floats, Ids, Records, pieces
from ssdtable.store.engines import open_files
from ssdtable.store.engines.compaction import KeyRange
from ssdtable.store.engines.protocol import KEY_BYTES, MISSING, Lengths
from ssdtable.store.engines.tuning import Tuning
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import Codec, ids_of, key_range, keys_of
from ssdtable.store.rows.init_files import InitFiles
from ssdtable.store.rows.write_queue import WriteQueue
from ssdtable.store.workers import Failure, Workers

# Long calls work in pieces, which bounds their buffers and lets signals through.
PIECE_BYTES = 16 * MIB
_MOST_READS = 2**15


class Entries(NamedTuple):
    """Keys and values as the engine has them."""

    ids: Ids
    values: Bytes
    lengths: Lengths


class Storage:
    """Any thread may call `fetch`. Scans see the engine alone, so flush the store before them."""

    def __init__(
        self,
        engine: str,
        path: Path,
        tuning: Tuning,
        read_only: bool,
        failure: Failure,
        init_files: InitFiles,
        note: Callable[[Bytes], None] | None = None,
    ) -> None:
        self._init_files = init_files
        files = len(list(path.iterdir())) if read_only else None
        try:
            self.tuning = replace(tuning, open_files=open_files.take(self, tuning.io_memory, files))
            self.engine = engines.open_engine(engine, path, self.tuning, read_only)
        except BaseException:
            open_files.give_back(self)
            raise
        self.queue = WriteQueue(self.engine, tuning.write_queue_bytes, failure, note)
        # There are two, so that the disk has work while the slowest reads of one batch finish.
        self.prefetchers = Workers("ssdtable-read", 2)

    def close(self) -> None:
        self.queue.close()
        self.engine.close()
        self.prefetchers.close()
        open_files.give_back(self)

    def fetch(
        self, codec: Codec, addresses: Addresses, pause: Callable[[], None] | None = None
    ) -> tuple[Records, int]:
        """Returns the rows, and how many of them were on no disk and so were computed."""
        return self._fetch(codec, addresses, pause, self._init_files)

    def fetch_state(
        self, codec: Codec, addresses: Addresses, pause: Callable[[], None] | None = None
    ) -> Floats:
        """Returns the rows' optimizer state, for which no init file is read."""
        return self._fetch(codec, addresses, pause, None)[0].state

    def _fetch(
        self,
        codec: Codec,
        addresses: Addresses,
        pause: Callable[[], None] | None,
        files: InitFiles | None,
    ) -> tuple[Records, int]:
        records, computed = codec.empty(len(addresses.ids)), 0
        for piece in read_pieces(len(addresses.ids), codec.widest_value):
            part = addresses.take(piece)
            values, lengths = self.queue.get(codec.keys(part), codec.widest_value)
            computed += codec.decode(part, values, lengths, records.take(piece), files)
            if pause:
                pause()
        return records, computed

    def scan(
        self, stored: StoredTable, codec: Codec, first_id: int, most: int, stop: int | None = None
    ) -> tuple[Ids, Records]:
        """Returns up to `most` stored rows, from `first_id` up to before `stop`."""
        end = key_range(stored.number)[1] if stop is None else _core.key(stored.number, stop)
        values = np.empty((most, codec.widest_value), np.uint8)
        ids, values, lengths = self._entries(_core.key(stored.number, first_id), end, values)
        records = codec.empty(len(ids))
        codec.decode(Addresses.in_table(0, ids), values, lengths, records, None)
        return ids, records

    def find(self, stored: StoredTable, codec: Codec, ids: Ids) -> tuple[Ids, Records]:
        """Returns those of the ids that have a stored row, and the rows."""
        values, lengths = self.queue.get(keys_of(stored.number, ids), codec.widest_value)
        if not (found := lengths != MISSING).all():
            ids, values, lengths = ids[found], values[found], lengths[found]
        records = codec.empty(len(ids))
        codec.decode(Addresses.in_table(0, ids), values, lengths, records, None)
        return ids, records

    def read_range(self, stored: StoredTable, codec: Codec, ids: range) -> Records:
        """Returns consecutive rows, stored or initial, in one pass over the disk."""
        found, records = self.scan(stored, codec, ids.start, len(ids), ids.stop)
        if len(found) == len(ids):
            return records
        absent = np.delete(np.arange(len(ids)), found - ids.start)
        initial = codec.initial_records(Addresses.in_table(0, absent + ids.start), self._init_files)
        if len(found) == 0:
            return initial
        whole = codec.empty(len(ids))
        whole.put(absent, initial)
        whole.put(found - ids.start, records)
        return whole

    def scan_all(
        self,
        stored: StoredTable,
        codec: Codec,
        chunk_bytes: int = PIECE_BYTES // 2,
        first_id: int = INT64_MIN,
    ) -> Iterator[tuple[Ids, Records]]:
        most = max(1, chunk_bytes // (codec.widest_value + 32))
        while first_id <= INT64_MAX:
            ids, records = self.scan(stored, codec, first_id, most)
            if len(ids) == 0:
                return
            first_id = int(ids[-1]) + 1
            yield ids, records

    def entries(self, number: int, width: int) -> Iterator[Entries]:
        """Yields the values under a number, in chunks, padded with zeros to `width` bytes."""
        (start, end), most = key_range(number), max(1, MIB // (width + 16))
        while len((found := self._entries(start, end, np.zeros((most, width), np.uint8))).ids):
            yield found
            start = _core.key(number, int(found.ids[-1])) + b"\0"

    def _entries(self, start: bytes, end: bytes, values: Bytes) -> Entries:
        keys = np.empty((len(values), KEY_BYTES), np.uint8)
        lengths = np.empty(len(values), np.int32)
        count = self.engine.scan(start, end, keys, values, lengths)
        return Entries(ids_of(keys[:count]), values[:count], lengths[:count])

    def discard(self, numbers: Iterable[int]) -> list[KeyRange]:
        """Deletes every key under these numbers, and returns the ranges to compact."""
        runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
        ranges = [key_range(run[0][1], len(run)) for run in (list(run) for _, run in runs)]
        for keys in ranges:
            self.engine.delete_range(*keys)
        return ranges


def read_pieces(count: int, row_bytes: int) -> list[slice]:
    return pieces(count, max(row_bytes, PIECE_BYTES // _MOST_READS), PIECE_BYTES)
