"""Writes on their way to the engine.

Invariants
- Writes reach the engine in the order in which they were queued.
- A write stays in the queue until the engine has it, and reads look in the queue first. So a read
  sees every write that was queued before it began.
- The queue holds at most `most_bytes`, or one write.
- After a write fails, no later one reaches the engine, and `put` and `drain` raise.

One thread at a time may put or drain; any may get.
"""

import threading
from collections import deque

import numpy as np

from ssdtable import _core
from ssdtable._interrupts import uninterrupted
from ssdtable.errors import StorageError
from ssdtable.store.arrays import Bytes
from ssdtable.store.engines.protocol import MISSING, Engine, Lengths
from ssdtable.store.workers import Workers

_MOST_WRITES = 64  # every read passes over all of them


class WriteQueue:
    def __init__(self, engine: Engine, most_bytes: int) -> None:
        self._engine = engine
        self.most_bytes = most_bytes
        self.bytes = 0
        self.failure: BaseException | None = None
        self._writes: deque[tuple[Bytes, Bytes]] = deque()
        self._changed = threading.Condition()
        self._writer = Workers("ssdtable-write", 1)

    def get(self, keys: Bytes, width: int) -> tuple[Bytes, Lengths]:
        """The values of `keys`, as `Engine.get` gives them."""
        values = np.empty((len(keys), width), np.uint8)
        lengths = np.full(len(keys), MISSING, np.int32)
        with self._changed:
            writes = list(self._writes)
        if writes:
            _core.find_in_writes(keys, writes, values, lengths)
        del writes
        self._engine.get(keys, values, lengths)
        return values, lengths

    def put(self, keys: Bytes, values: Bytes) -> None:
        """Waits for room, then takes the arrays over."""
        size = keys.nbytes + values.nbytes
        with self._changed:
            while self._writes and (
                self.bytes + size > self.most_bytes or len(self._writes) >= _MOST_WRITES
            ):
                self._wait()
        self._check()
        with uninterrupted(), self._changed:
            self._writes.append((keys, values))
            self.bytes += size
            self._writer.submit(self._write_oldest)

    def drain(self, keep_bytes: int = 0) -> None:
        with self._changed:
            while self.bytes > keep_bytes:
                self._wait()

    def close(self) -> None:
        """Drops the writes that have not begun."""
        self.failure = self.failure or StorageError("the store was closed")
        self._writer.close()
        self._writes.clear()

    def _wait(self) -> None:
        self._check()
        self._changed.wait()

    def _check(self) -> None:
        if self.failure:
            raise StorageError(f"a background write failed: {self.failure}") from self.failure

    def _write_oldest(self) -> None:
        if self.failure:
            return
        keys, values = self._writes[0]
        try:
            self._engine.put(keys, values)
        except BaseException as error:
            self.failure = error
        with self._changed:
            if not self.failure:
                self._writes.popleft()
                self.bytes -= keys.nbytes + values.nbytes
            self._changed.notify_all()
