"""Writes on their way to the engine.

Invariants
- Writes reach the engine in the order in which they were queued.
- A write stays in the queue until the engine has it, and reads look in the queue first. So a read
  sees every write that was queued before it began.
- The queue holds at most `most_bytes`, or one write for each thread that puts.
- Each key that is put or deleted is given to `note` before the engine has it.
- After a failure, no later write reaches the engine, and `put` and `drain` raise.

Any thread may call it, but writes of one key must come from one thread at a time.
"""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from ssdtable import _core
from ssdtable.store.arrays import Bytes
from ssdtable.store.engines.compaction import keep_up
from ssdtable.store.engines.protocol import MISSING, Engine, Lengths
from ssdtable.store.workers import Failure, Workers

_MOST_WRITES = 64  # every read passes over all of them


class WriteQueue:
    def __init__(
        self,
        engine: Engine,
        most_bytes: int,
        failure: Failure,
        note: Callable[[Bytes], None] | None,
    ) -> None:
        self._engine = engine
        self._note = note or (lambda _: None)
        self.most_bytes = most_bytes
        self.bytes = 0
        self._unchecked_bytes = 0  # written since compaction was last seen to keep up
        self._failure = failure
        self._closed = False
        self._writes: deque[tuple[Bytes, Bytes]] = deque()
        self._changed = threading.Condition()
        self._writer = Workers("ssdtable-write", 1)

    def get(self, keys: Bytes, width: int) -> tuple[Bytes, Lengths]:
        """Returns the values of `keys`, as `Engine.get` gives them."""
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
            self._failure.check()
            if self._closed:  # rows from a GPU may arrive after the store was given up
                return
            self._writes.append((keys, values))
            self.bytes += size
            self._writer.submit(self._write_oldest)

    def delete(self, keys: Bytes) -> None:
        """Deletes at once. The queue must have been drained of writes of these keys."""
        self._note(keys)
        self._engine.delete(keys)

    def drain(self, keep_bytes: int = 0) -> None:
        with self._changed:
            while self.bytes > keep_bytes:
                self._wait()
        self._failure.check()

    def close(self) -> None:
        """Drops the writes that have not begun."""
        self._closed = True
        self._writer.close()
        with self._changed:
            self._writes.clear()
            self.bytes = 0
            self._changed.notify_all()

    def _wait(self) -> None:
        self._failure.check()
        self._changed.wait()

    def _is_stopped(self) -> bool:
        return self._closed or self._failure.error is not None

    def _write_oldest(self) -> None:
        try:
            if not self._is_stopped():
                self._write(*self._writes[0])
        except BaseException as error:
            self._failure.record(error)
        with self._changed:
            if not self._is_stopped():
                self.bytes -= sum(part.nbytes for part in self._writes.popleft())
            self._changed.notify_all()

    def _write(self, keys: Bytes, values: Bytes) -> None:
        self._note(keys)
        self._engine.put(keys, values)
        self._unchecked_bytes += values.nbytes
        if self._unchecked_bytes > self.most_bytes:
            self._unchecked_bytes = 0
            keep_up(self._engine, self._is_stopped)
