"""Compaction that RocksDB would not start by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from ssdtable._sizes import MIB
from ssdtable.store.engines.protocol import Engine, File
from ssdtable.store.engines.tuning import LAST_LEVEL

_SMALL_FILE_BYTES = 8 * MIB
_MOST_SMALL_NEIGHBOURS = 16


@contextmanager
def paused(engine: Engine) -> Iterator[None]:
    try:
        engine.set_auto_compaction(False)
        yield
    finally:
        engine.set_auto_compaction(True)


def merge_small_files(engine: Engine) -> None:
    """Files that overlap nothing sink to the last level as they are, however small."""
    for small, run in groupby(_last_level(engine), lambda f: f.size_bytes < _SMALL_FILE_BYTES):
        neighbours = list(run)
        if small and len(neighbours) > _MOST_SMALL_NEIGHBOURS:
            engine.compact(neighbours[0].first_key, neighbours[-1].last_key)


def compact(engine: Engine, start: bytes, end: bytes) -> None:
    """Goes about a file at a time, so that Ctrl-C is heard and little disk is needed."""
    cuts = [file.last_key for file in _last_level(engine) if start < file.last_key < end]
    for cut in cuts:
        engine.compact(start, cut)
        start = cut + b"\0"
    engine.compact(start, end)


def _last_level(engine: Engine) -> list[File]:
    return sorted((f for f in engine.files() if f.level == LAST_LEVEL), key=lambda f: f.first_key)
