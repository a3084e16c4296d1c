"""Bulk init: workers write the rows that would otherwise be computed, a file each at a time."""

import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ssdtable._sizes import MIB, Size, parse_size
from ssdtable.errors import InvalidValueError
from ssdtable.store import access, files
from ssdtable.store.bulk.staging import Progress, disk_bytes, entry_bytes, rows_per_file, staged
from ssdtable.store.codec import Codec
from ssdtable.store.database import Database
from ssdtable.store.engines.protocol import KEY_BYTES, Engine
from ssdtable.store.table import Table
from ssdtable.store.workers import Workers

_MOST_WORKERS = 8  # each open SST costs a few MiB beyond its chunk
_FASTEST_CHUNK_BYTES = 2 * MIB  # a larger one leaves the processor's cache before it is written


class _File(NamedTuple):
    path: Path
    codec: Codec
    ids: range


def check_bulk_init(tables: Sequence[Table], chunk_bytes: Size, folder: Path, advice: str) -> int:
    """Raises if the tables cannot be written to `folder`'s disk. Returns the budget in bytes."""
    for table in tables:
        if table.rows is None:
            raise InvalidValueError(
                f'table "{table.name}" is unbounded, so it cannot be written out; '
                "its rows are computed as they are needed"
            )
    widest = max((table.row_bytes for table in tables), default=0)
    budget = parse_size("chunk_bytes", chunk_bytes, entry_bytes(1 + widest))
    needed = sum(disk_bytes(table.rows or 0, 1 + table.row_bytes) for table in tables)
    files.check_free_space(folder, needed, advice)
    return budget


def bulk_init(
    database: Database,
    names: Sequence[str],
    chunk_bytes: Size,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    tables = [database.manifest[name].table for name in names]
    advice = "without bulk init, rows take no space until they are trained"
    budget = check_bulk_init(tables, chunk_bytes, database.folder.root, advice)
    for name in names:
        if not overwrite and access.has_stored(database, database.manifest[name]):
            raise InvalidValueError(
                f'table "{name}" has stored rows; use it as it is, '
                "or pass overwrite=True to replace them with initial ones"
            )
    if not tables:
        return
    widest = entry_bytes(1 + max(table.row_bytes for table in tables))
    # One more than the cores, because a worker waits for the disk at the end of each file.
    workers = min(len(os.sched_getaffinity(0)) + 1, _MOST_WORKERS, budget // widest)
    total = sum((table.rows or 0) * table.row_bytes for table in tables)
    with staged(database) as staging:
        targets = [staging.target(name, overwrite=overwrite) for name in names]
        plan = [
            _File(staging.folder / f"{target.number}-{index}.sst", Codec([target]), ids)
            for target in targets
            for index, ids in enumerate(_file_ranges(target.table, workers))
        ]
        done = 0
        with _Writers(database.engine, workers, budget // workers) as writers:
            for written in writers.write(plan):
                done += written
                if progress:
                    progress(done, total)
        staging.batches.append([file.path for file in plan])
        staging.finish(targets)


def _file_ranges(table: Table, workers: int) -> list[range]:
    """Files of equal size, and at least one for each worker unless that would make them small."""
    count = table.rows or 0
    most = rows_per_file(1 + table.row_bytes)
    parts = max(-(-count // most), min(workers, count // (most // 4)))
    return [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


class _Writers:
    def __init__(self, engine: Engine, count: int, chunk_bytes: int) -> None:
        self._engine = engine
        self._chunk_bytes = min(chunk_bytes, _FASTEST_CHUNK_BYTES)
        self._events: SimpleQueue[int | None] = SimpleQueue()  # bytes written, or a file's end
        self._stop = threading.Event()
        self._failures: list[BaseException] = []
        self._workers = Workers("ssdtable-init", count)

    def __enter__(self) -> "_Writers":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._workers.close()

    def write(self, plan: Sequence[_File]) -> Iterator[int]:
        """Yields the bytes of each chunk as it is written."""
        for file in plan:
            self._workers.submit(lambda file=file: self._run(file))  # type: ignore[misc]
        for _ in plan:
            yield from iter(self._events.get, None)
            if self._failures:
                raise self._failures[0]

    def _run(self, file: _File) -> None:
        try:
            if not self._stop.is_set():
                self._write_file(file)
        except BaseException as error:
            self._failures.append(error)
        self._events.put(None)

    def _write_file(self, file: _File) -> None:
        codec = file.codec
        step = max(1, self._chunk_bytes // entry_bytes(codec.value_bytes))
        keys = np.empty((step, KEY_BYTES), np.uint8)
        values = np.empty((step, codec.value_bytes), np.uint8)
        writer = self._engine.sst_writer(file.path, dense=True)
        for first in file.ids[::step]:
            if self._stop.is_set():
                return
            count = min(step, file.ids.stop - first)
            codec.initial(first, keys[:count], values[:count])
            writer.add(keys[:count], values[:count])
            self._events.put(count * codec.row_bytes)
        writer.finish()
