"""Locks between processes. The system releases them when their process dies."""

import fcntl
import os
from pathlib import Path

_held: set["Lock"] = set()


class Lock:
    """A `flock` on a file or folder. Raises `BlockingIOError` if it cannot be had at once."""

    def __init__(self, path: Path, *, exclusive: bool) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        _held.add(self)
        try:
            mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            # A child that is between fork and exec still shares the descriptor.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


def _leave_to_parent() -> None:
    """Or a DataLoader worker would keep the store locked after its parent was killed."""
    while _held:
        os.close(_held.pop()._descriptor)


os.register_at_fork(after_in_child=_leave_to_parent)
