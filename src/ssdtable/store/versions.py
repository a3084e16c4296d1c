"""Moves a reader on to a later commit, at a moment when no caller has pinned the present one.

A refresh first waits for the pins that are older than itself, and holds nobody back. It then holds
new pins back for a short while, so that the others can end, and starts again if they do not. So a
long pin delays only the refresh, and a stream of short ones cannot starve it.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ssdtable import _signals
from ssdtable.errors import StateError
from ssdtable.store.files import storage_errors
from ssdtable.store.workspace import Workspace

_FIRST_PATIENCE_SECONDS = 0.1

# Takes a follower and a commit's file of dense weights, and returns what gives it those weights.
Prepare = Callable[[Any, Path | None], Callable[[], object]]


class _Following(NamedTuple):
    prepare: Prepare
    commit: str | None  # the id of the one whose weights it has


class Versions:
    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._changed = threading.Condition()
        self._pins: dict[object, int] = {}  # the thread of each
        self._held_back_until = 0.0
        self._followers = weakref.WeakKeyDictionary[object, _Following]()

    def _is_pinned_here(self) -> bool:
        return threading.get_ident() in list(self._pins.values())

    @contextmanager
    def pinned(self) -> Iterator[None]:
        self._space.transactions.check()
        pin = object()
        try:
            with self._changed:
                while (left := self._held_back_until - time.monotonic()) > 0:
                    if self._is_pinned_here():
                        break
                    self._changed.wait(left)
                self._pins[pin] = threading.get_ident()
            yield
        finally:
            self._pins.pop(pin, None)
            with self._changed:
                self._changed.notify_all()

    @contextmanager
    def _unpinned(self) -> Iterator[None]:
        if self._is_pinned_here():
            raise StateError("refresh() would wait for ever inside pinned(); call it outside")
        patience = _FIRST_PATIENCE_SECONDS
        with self._changed:
            try:
                while self._pins:
                    older = set(self._pins)
                    self._changed.wait_for(lambda: older.isdisjoint(list(self._pins)))  # noqa: B023
                    self._held_back_until = time.monotonic() + patience
                    self._changed.wait_for(lambda: not self._pins, patience)
                    patience *= 2
                with _signals.held():
                    yield
            finally:
                self._held_back_until = 0.0
                self._changed.notify_all()

    def follow(self, follower: object, prepare: Prepare) -> bool:
        """Refreshes, and from now on gives `follower` the dense weights of each new commit."""
        is_new = follower not in self._followers
        self._followers.setdefault(follower, _Following(prepare, None))
        try:
            return self.refresh()
        except BaseException:
            if is_new:
                del self._followers[follower]
            raise

    def refresh(self) -> bool:
        while (moved := self._try_to_refresh()) is None:
            pass
        return moved

    def _try_to_refresh(self) -> bool | None:
        """Returns None if another refresh came first."""
        space = self._space
        with space.transaction(), storage_errors():
            if not space.settings.read_only or space.settings.snapshot is not None:
                return False
            head, (commit, lock) = space.head, space.folder.pin_head()
        with ExitStack() as locked, storage_errors():
            locked.enter_context(lock)
            behind = {who: how for who, how in self._followers.items() if how.commit != commit.id}
            if commit.id == head.id and not behind:
                return False
            manifest = commit.check().manifest
            changes = [how.prepare(who, commit.dense) for who, how in behind.items()]
            with self._unpinned():
                with space.transaction():
                    if space.head is not head:
                        return None
                    if commit.id != head.id:
                        space.check_can_switch(manifest, "the last commit")
                        space.switch(commit, lock)
                        locked.pop_all()
                for change in changes:
                    change()
                self._followers.update({k: v._replace(commit=commit.id) for k, v in behind.items()})
        return True
