"""One file of the journal: its writer and its reader (docs/format.md).

A file is never synced, and nothing depends on it. Whatever is wrong with one, its reader raises
`OSError`, and the caller compares the tables instead.
"""

import json
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ssdtable.store.arrays import Bytes, Ids
from ssdtable.store.engines.protocol import KEY_BYTES
from ssdtable.store.rows.codec import ids_of

_VERSION = 1
_FRAME = struct.Struct("<II")  # a record's bytes, and their CRC-32
_LIST = struct.Struct("<qqB")  # the table's previous list, the first id, and the bytes of a gap
_END = struct.Struct("<Q")  # where the index is
_NO_LIST = -1


class Entry(NamedTuple):
    """What one commit did to one table."""

    since: str  # the table's revision before it
    last_list: int  # an offset in the file


class Recorder:
    """Gathers keys in `buffer_bytes` of memory, and appends them to a file when that is full.

    Any thread may add. It gives up, for good, at an error or when the file passes `most_bytes`.
    """

    def __init__(self, path: Path, buffer_bytes: int, most_bytes: int) -> None:
        self.path = path
        self.is_whole = True
        self._buffer_keys, self._most_bytes = buffer_bytes // KEY_BYTES, most_bytes
        self._keys = bytearray()
        self._last_lists: dict[int, int] = {}  # by the number that starts the keys
        self._size = 0
        self._lock = threading.Lock()

    def add(self, keys: Bytes) -> None:
        with self._lock:
            while len(keys) and self.is_whole:
                room = self._buffer_keys - len(self._keys) // KEY_BYTES
                self._keys += keys[:room].tobytes()
                if len(keys) >= room:
                    self._append(self._lists())
                keys = keys[room:]

    def ids(self, number: int) -> Iterator[Ids]:
        """Yields the ids that were added under a number."""
        with self._lock:
            self._append(self._lists())
        if not self.is_whole:
            raise OSError(f"{self.path} lacks some ids")
        yield from read_ids(self.path, self._last_lists.get(number, _NO_LIST))

    def finish(self, commit_id: str, tables: Mapping[str, tuple[str, int]]) -> None:
        """Writes the index of `tables`, which gives each one's last revision and its number."""
        with self._lock:
            self._append(self._lists())
            entries = {
                name: Entry(since, self._last_lists.get(number, _NO_LIST))
                for name, (since, number) in tables.items()
            }
            index = json.dumps({"version": _VERSION, "id": commit_id, "tables": entries})
            self._append(_framed(index.encode()) + _END.pack(self._size))

    def _lists(self) -> bytes:
        """Empties the buffer into a record for each number."""
        keys, self._keys = np.frombuffer(self._keys, np.uint8).reshape(-1, KEY_BYTES), bytearray()
        if len(keys) == 0:
            return b""
        numbers, records = keys.view(">u4")[:, 0].astype(np.uint32), bytearray()
        nearby = numbers - numbers.min()  # in 16 bits or fewer, a stable sort is a radix sort
        order = nearby.astype(np.min_scalar_type(nearby.max())).argsort(kind="stable")
        numbers, starts = numbers[order], np.flatnonzero(np.diff(nearby[order])) + 1
        for start, ids in zip([0, *starts], np.split(ids_of(keys)[order], starts), strict=True):
            ids.sort()
            number, gaps = int(numbers[start]), np.diff(ids.view(np.uint64))
            gaps = gaps[gaps > 0].astype(np.min_scalar_type(gaps.max(initial=0)))
            head = _LIST.pack(self._last_lists.get(number, _NO_LIST), ids[0], gaps.itemsize)
            self._last_lists[number] = self._size + len(records)
            records += _framed(head + gaps.tobytes())
        return bytes(records)

    def _append(self, data: bytes) -> None:
        self.is_whole &= self._size + len(data) <= self._most_bytes
        if self.is_whole and data:
            try:
                with self.path.open("ab" if self._size else "wb") as file:
                    file.write(data)
            except OSError:
                self.is_whole = False
            self._size += len(data)


def read_index(path: Path, commit_id: str) -> dict[str, Entry]:
    """Returns the tables whose changes in that commit the file lists."""
    with path.open("rb") as file:
        file.seek(-_END.size, os.SEEK_END)
        record = _record(file, *_END.unpack(file.read()))
    try:
        index = json.loads(record)
    except ValueError:  # the offset has no checksum, and may be that of a list
        raise OSError(f"{path} has no index") from None
    if (index["version"], index["id"]) != (_VERSION, commit_id):
        raise OSError(f"{path} is of another version or commit")
    return {name: Entry(*entry) for name, entry in index["tables"].items()}


def read_ids(path: Path, offset: int) -> Iterator[Ids]:
    """Yields a table's lists, from the one at `offset` back. Several may have the same id."""
    while offset != _NO_LIST:
        with path.open("rb") as file:
            record = _record(file, offset)
        offset, first, width = _LIST.unpack_from(record)
        gaps = np.frombuffer(record, f"<u{width}", offset=_LIST.size)
        yield np.concatenate([np.array([first]), gaps.astype(np.int64)]).cumsum()


def _framed(record: bytes) -> bytes:
    return _FRAME.pack(len(record), zlib.crc32(record)) + record


def _record(file: IO[bytes], offset: int) -> bytes:
    room = file.seek(0, os.SEEK_END) - offset - _FRAME.size
    if room > 0:
        file.seek(offset)
        size, checksum = _FRAME.unpack(file.read(_FRAME.size))
        record = file.read(size) if size <= room else b""
        if record and zlib.crc32(record) == checksum:
            return record
    raise OSError(f"{file.name} is damaged at byte {offset}")
