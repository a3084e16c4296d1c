"""All that a module, its cache and its optimizer see of a store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ssdtable import _core
from ssdtable.store.arrays import Ids
from ssdtable.store.engines.properties import memory_bytes
from ssdtable.store.fields import Layout
from ssdtable.store.history.references import Reference, Request, refer_to, return_to
from ssdtable.store.rows import admission
from ssdtable.store.rows.budget import IoBudget
from ssdtable.store.rows.caches import Cache
from ssdtable.store.rows.reads import Read
from ssdtable.store.rows.stored import StoredRows
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table

__all__ = ["Handle", "IoBudget", "Read", "Reference", "Request"]

_T = TypeVar("_T")


class Handle:
    """It does not keep the store open. Methods are called in a transaction, unless they say not.

    Attributes:
        transaction, job, check: As in `Transactions`.
        failure: Guards a change that must not stop halfway, and records rows that were lost.
    """

    def __init__(self, store: Store) -> None:
        self._space = space = workspace_of(store)
        self.transaction, self.job = space.transaction, space.transactions.job
        self.check, self.failure = space.transactions.check, space.transactions.failure
        self.budget = space.budget
        self.lock_order = id(space)  # a step takes several stores' transactions in this order

    @property
    def is_open(self) -> bool:
        return not (self._space.transactions.closed or self._space.transactions.inherited)

    @property
    def version(self) -> int:
        """Moves on whenever a table may have changed its shape. It needs no transaction."""
        return self._space.catalog.version

    def table(self, name: str) -> Table:
        return self._space.catalog[name].table

    def in_use(self, name: str) -> bool:
        return self._space.in_use(name)

    def attach(self, cache: Cache, names: Sequence[str]) -> None:
        self._space.caches.add(cache, names)

    def detach(self, cache: Cache) -> None:
        """Takes the cache's dirty rows, unless the store has failed."""
        self._space.detach(cache)

    def rows(self, names: Sequence[str], fields: Layout) -> StoredRows:
        return StoredRows(self._space, names, fields)

    def new_read(self, function: Callable[[], _T]) -> Read[_T]:
        return Read(self._space.transactions, function)

    def read_ahead(self, read: Read[Any]) -> None:
        """Starts a read on one of the store's threads."""
        self._space.storage.prefetchers.submit(read.run)

    def flush(self, names: Iterable[str]) -> None:
        self._space.flush(names, pausing=False)

    def admit(self, name: str, ids: Ids) -> tuple[NDArray[np.bool_], Callable[[], None]]:
        """Returns which ids of a table with `admit_after` may change, and what counts the step."""
        return admission.admit(self._space, name, ids)

    def next_step(self, name: str, optimizer: str, fields: Layout) -> tuple[_core.Stream, int]:
        """Returns the table's random stream and its next step's number, if it can take the step."""
        stored = self._space.catalog[name].trained_with(optimizer, fields)
        return stored.stream, stored.step + 1

    def count_step(self, tables: Mapping[str, Layout], optimizer: str) -> None:
        self._space.catalog.count_step(tables, optimizer)

    def io_stats(self) -> dict[str, Any]:
        """Returns the members of `Stats` that describe the whole store."""
        settings, storage = self._space.settings, self._space.storage
        used = memory_bytes(storage.engine) + storage.queue.bytes + self.budget.reserved_bytes()
        return {"io_bytes": used, "io_budget_bytes": settings.io_memory, "engine": settings.engine}

    def disk_counts(self) -> dict[str, int]:
        return self._space.disk_counts()

    def save(self, names: Sequence[str]) -> tuple[Reference, object]:
        """See `references.refer_to`. It takes its own transaction."""
        return refer_to(self._space, names)

    def load(self, request: Request, others: Callable[[], Iterable[Request]]) -> None:
        """See `references.return_to`. It takes its own transactions."""
        return_to(self._space, request, others)
