"""Counts the ids that are repeated in a stream of any length, in a few MiB of memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ssdtable.formats.source import Labels
from ssdtable.store.files import storage_errors

_HELD = 2**18  # ids in memory at a time
_BITS = 6  # of an id's hash that choose its file, at each level
_MIX = np.uint64(0x9E3779B97F4A7C15)  # it is odd, so distinct ids have distinct products


class Repeats:
    """Keeps the ids in a file of `folder` that has no name, and reads it only if they ever fall."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: int | None = None
        self._ascends = True
        with storage_errors():
            self._file = TemporaryFile(dir=folder)  # noqa: SIM115

    def add(self, labels: Labels) -> None:
        """Takes one or more ids. A token counts as its 64-bit hash."""
        ids = np.fromiter(map(hash, labels), np.int64) if isinstance(labels, list) else labels
        if self._ascends:
            follows = self._last is None or self._last < ids[0]
            self._ascends, self._last = bool(follows and (ids[:-1] < ids[1:]).all()), int(ids[-1])
        with storage_errors():
            self._file.write(ids.tobytes())

    def count(self) -> int:
        """Returns how many of the ids are equal to a later one."""
        with storage_errors():
            return 0 if self._ascends else self._file.tell() // 8 - self._distinct(self._file)

    def close(self) -> None:
        self._file.close()

    def _distinct(self, file: IO[bytes]) -> int:
        """Deals the ids out by their hashes, until those of one file fit in memory."""
        if file.tell() <= 8 * _HELD:
            return sum(map(len, _pieces(file)))
        bounds = np.arange(1, 2**_BITS, dtype=np.uint64) << np.uint64(64 - _BITS)
        with ExitStack() as stack:
            hands = [stack.enter_context(TemporaryFile(dir=self._folder)) for _ in range(2**_BITS)]
            for piece in _pieces(file):
                for hand, some in zip(
                    hands, np.split(piece, piece.searchsorted(bounds)), strict=True
                ):
                    hand.write(some.data)
            return sum(map(self._distinct, hands))


def _pieces(file: IO[bytes]) -> Iterator[NDArray[np.uint64]]:
    """Yields the file's ids as hashes, which are sorted and distinct within each piece."""
    file.seek(0)
    while data := file.read(8 * _HELD):
        hashes = np.frombuffer(data, np.uint64) * _MIX
        hashes ^= hashes >> np.uint64(32)  # so that the next level deals by other bits
        hashes.sort()
        yield hashes[np.r_[True, hashes[1:] != hashes[:-1]]]
