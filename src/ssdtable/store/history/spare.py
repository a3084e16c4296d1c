"""Puts off deleting the snapshot that a new reference pushes out of `keep_snapshots`.

torch's distributed checkpoint loads into a fresh `state_dict()`, and the snapshot that this pushes
out may be the very one to be loaded. So that one stays until the state_dict is dropped. If a load
comes first, or the store closes, it stays until the next snapshot.
"""

import weakref
from contextlib import suppress

from ssdtable.errors import Error
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.transactions import Transactions


class Lease:
    """The spare snapshot stays for as long as this object lives."""


class Spare:
    """Its methods are called in a transaction or a job."""

    def __init__(self, snapshots: Snapshots, transactions: Transactions) -> None:
        self._snapshots, self._transactions = snapshots, transactions
        self._lease: weakref.ref[Lease] | None = None

    def keep_newest(self, count: int) -> Lease:
        """Keeps one snapshot more than `count` until the result is dropped."""
        self._snapshots.keep_newest(count + 1)

        def end(ended: weakref.ref[Lease]) -> None:
            self._transactions.finalize(lambda: self._end(ended, count))

        self._lease = weakref.ref(lease := Lease(), end)
        return lease

    def lease(self) -> Lease | None:
        """Returns the lease, if there is one, for another reference to share."""
        return self._lease() if self._lease else None

    def keep(self) -> None:
        """Keeps the spare snapshot whatever becomes of its lease."""
        self._lease = None

    def _end(self, ended: weakref.ref[Lease], count: int) -> None:
        with suppress(Error, OSError), self._transactions.transaction():
            if self._lease is ended:
                self._snapshots.keep_newest(count)
