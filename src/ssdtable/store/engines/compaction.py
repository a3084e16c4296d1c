"""Compaction that RocksDB would not start, or wait for, by itself."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

from ssdtable._sizes import MIB
from ssdtable.errors import StateError, StorageError
from ssdtable.store.engines.levels import MOST_RUNS
from ssdtable.store.engines.properties import failures, number
from ssdtable.store.engines.protocol import KEY_BYTES, Engine, File
from ssdtable.store.engines.tuning import LAST_LEVEL, LEVEL_MULTIPLIER, Tuning

_SMALL_FILE_BYTES = 8 * MIB
_MOST_SMALL_NEIGHBOURS = 16
_MOST_SMALL_FILES = 1024  # that `merge_runs` leaves, if they also outnumber the others
_LEVEL_IN_RUNS = 4  # the size of the level that `merge_runs` merges into, over the runs' own
_POLL_SECONDS = 0.01
_MOST_IDLE_POLLS = 20  # between two compactions; any more, and compaction is paused or has failed

# The most that the upper levels may hold, as a share of the last. Settled, they hold about half.
_BACKLOG_AT_COMMIT = 0.58
_BACKLOG = 1.2
_NEGLIGIBLE_BYTES = 128 * MIB

KeyRange = tuple[bytes, bytes]
EVERY_KEY = b"", b"\xff" * KEY_BYTES


@contextmanager
def paused(engine: Engine, tuning: Tuning) -> Iterator[None]:
    try:
        engine.set_auto_compaction(False)
        yield
    finally:
        with suppress(StateError):  # a signal handler may have closed the store
            engine.set_auto_compaction(tuning.auto_compaction)


def keep_up(engine: Engine, stop: Callable[[], object], backlog: float = _BACKLOG) -> None:
    """Waits while compaction is behind, or until `stop` returns true.

    RocksDB's own limits are in bytes and files, whatever the store's size, and let a busy machine
    fill its disk with outdated rows. They also do not apply to the native engine's writes.
    """
    idle_polls, failed = 0, failures(engine)
    # A compaction that lacks disk is retried every second for good, and counts as running.
    while idle_polls < _MOST_IDLE_POLLS and failures(engine) == failed and not stop():
        running = number(engine, "num-running-compactions")
        if not running and not number(engine, "compaction-pending"):
            return
        files = engine.files()
        upper, last = _level_bytes(files)
        if upper <= backlog * last and sum(file.level == 0 for file in files) <= 2 * MOST_RUNS:
            return
        idle_polls = 0 if running else idle_polls + 1
        time.sleep(_POLL_SECONDS)


def wait_until_idle(engine: Engine, pause: Callable[[], None]) -> None:
    busy = "compaction-pending", "num-running-compactions", "num-running-flushes"
    while any(number(engine, name) for name in busy):
        if failures(engine):
            raise StorageError("compaction failed; the store's disk may be full")
        pause()
        time.sleep(_POLL_SECONDS / 2)


def bound_space(engine: Engine, pause: Callable[[], None]) -> None:
    """Prepares for a commit. RocksDB leaves its first levels full, which can be most of a store."""
    failed = failures(engine)
    keep_up(engine, pause, _BACKLOG_AT_COMMIT)
    upper, last = _level_bytes(engine.files())
    if failures(engine) == failed and upper > max(_BACKLOG_AT_COMMIT * last, _NEGLIGIBLE_BYTES):
        compact(engine, [EVERY_KEY], pause)


def _level_bytes(files: list[File]) -> tuple[int, int]:
    """Returns the size of the upper levels together, and that of the last level."""
    last = sum(file.size_bytes for file in files if file.level == LAST_LEVEL)
    return sum(file.size_bytes for file in files) - last, last


def merge_runs(engine: Engine, pause: Callable[[], None]) -> bool:
    """Merges the runs of an engine that has no automatic compaction, and spares its last level.

    They go into a level of a few times their size, which passes what it cannot hold to the next.
    It does nothing, and returns False, if rewriting every file would cost little more.
    """
    engine.flush()
    files = engine.files()
    (upper, last), small = _level_bytes(files), sum(map(_is_small, _last_level(engine)))
    if upper * LEVEL_MULTIPLIER >= last or small > max(_MOST_SMALL_FILES, len(files) / 2):
        return False
    runs = sum(file.size_bytes for file in files if file.level == 0)
    # With room for more than half of the last level, RocksDB could merge straight into that.
    engine.set_levels(1, min(max(_LEVEL_IN_RUNS * runs, MIB), last // 2))
    engine.set_auto_compaction(True)
    try:
        wait_until_idle(engine, pause)
    finally:
        with suppress(StateError):  # a signal handler may have closed the store
            engine.set_auto_compaction(False)
    files = engine.files()
    large = [file for file in files if file.level == LAST_LEVEL and not _is_small(file)]
    # A rewrite takes in the upper files that it meets, and then all that those overlap.
    wide = [f for f in files if f.level != LAST_LEVEL and any(_overlap(f, each) for each in large)]
    merge_small_files(engine, wide)
    return True


def merge_small_files(engine: Engine, avoided: Sequence[File] = ()) -> None:
    """Files that overlap nothing sink to the last level as they are, however small."""

    def is_wanted(file: File) -> bool:
        return _is_small(file) and not any(_overlap(file, each) for each in avoided)

    for wanted, run in groupby(_last_level(engine), is_wanted):
        neighbours = list(run)
        if wanted and len(neighbours) > _MOST_SMALL_NEIGHBOURS:
            _rewrite(engine, neighbours[0].first_key, neighbours[-1].last_key)


def _is_small(file: File) -> bool:
    return file.size_bytes < _SMALL_FILE_BYTES


def _overlap(one: File, other: File) -> bool:
    return one.first_key <= other.last_key and other.first_key <= one.last_key


def compact(engine: Engine, ranges: Iterable[KeyRange], pause: Callable[[], None]) -> None:
    """Goes about a file at a time, so that it needs little disk, and calls `pause` in between."""
    engine.flush()
    files = engine.files()
    # A file that has only sunk to the last level was not rewritten.
    old = {file._replace(level=LAST_LEVEL) for file in files}
    ends = [file.last_key for file in _last_level(engine)]
    for start, end in ranges:
        for cut in [*(key for key in ends if start < key < end), end]:
            # An upper file drags in all that it overlaps, so an earlier piece may have done this.
            inside = (file for file in files if file.first_key <= cut and start <= file.last_key)
            if any(file.level != LAST_LEVEL or file in old for file in inside):
                _rewrite(engine, start, cut)
                pause()
                files = engine.files()
            start = cut + b"\0"


def _rewrite(engine: Engine, first: bytes, last: bytes) -> None:
    try:
        engine.compact(first, last)
    except StorageError as error:
        # RocksDB says this in place of trying, once a write has found the disk full.
        if "Compaction too large" not in str(error):
            raise
        raise StorageError("compacting the store would run out of disk; free some") from error


def _last_level(engine: Engine) -> list[File]:
    return sorted((f for f in engine.files() if f.level == LAST_LEVEL), key=lambda f: f.first_key)
