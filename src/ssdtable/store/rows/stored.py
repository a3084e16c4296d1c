"""The stored rows of some tables of one dim and dtype, as a cache reads and writes them."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ssdtable.store.arrays import Addresses, Fetched, Records
from ssdtable.store.fields import Layout
from ssdtable.store.init import Constant
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import Codec
from ssdtable.store.tensors.from_files import FromFiles
from ssdtable.store.workers import in_background
from ssdtable.store.workspace import Workspace


def _with_zeros(stored: StoredTable) -> StoredTable:
    """A table that starts from files has zeros beyond them already."""
    if isinstance(stored.table.init, FromFiles):
        return stored
    return stored._replace(table=replace(stored.table, init=Constant()))


class StoredRows:
    """Any thread may read or write. A read sees every write that returned before it began."""

    def __init__(self, space: Workspace, names: Sequence[str], fields: Layout) -> None:
        self._space, self._names, self._fields = space, names, fields
        self._codecs: dict[bool, tuple[int, Codec]] = {}  # by `zeros`, with the catalog's version
        self.zeros = False  # whether a row that would be computed is read as zeros instead
        self.rows_written = 0
        self.write_wait_seconds = 0.0  # that threads other than the store's own spent waiting

    def _codec(self) -> tuple[int, Codec]:
        catalog, known = self._space.catalog, self._codecs.get(zeros := self.zeros)
        if not known or known[0] != catalog.version:
            version, tables = catalog.version, [catalog[name] for name in self._names]
            codec = Codec(list(map(_with_zeros, tables)) if zeros else tables, self._fields)
            known = self._codecs[zeros] = version, codec
        return known

    def read(self, addresses: Addresses) -> Fetched:
        version, codec = self._codec()
        try:
            return Fetched(*self._space.storage.fetch(codec, addresses))
        except Exception:
            if version == self._space.catalog.version:
                raise
        # It may have met a row that was written meanwhile, in a layout that its codec lacks.
        return self.read(addresses)

    def write(self, addresses: Addresses, records: Records) -> None:
        codec = self._codec()[1]
        keys, values = codec.keys(addresses), codec.encode(addresses, records)
        start = time.perf_counter()
        self._space.storage.queue.put(keys, values)
        if not in_background():
            self.write_wait_seconds += time.perf_counter() - start
        self.rows_written += len(keys)
