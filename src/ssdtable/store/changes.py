"""The rows of a table that have changed since a snapshot, for the layers above the store."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable.errors import InvalidValueError
from ssdtable.store import arrays, opening
from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.bulk.differences import Version, difference, keeps_tokens, side_by_side
from ssdtable.store.catalog import Catalog
from ssdtable.store.journal.searching import Search
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import ids_in_files
from ssdtable.store.workers import Workers
from ssdtable.store.workspace import Workspace


class Chunk(NamedTuple):
    ids: Ids  # ascending
    deleted: NDArray[np.bool_]
    rows: Floats  # one for each id that is not deleted


class Changes:
    """It compares the rows that `Store.contains` finds, so the rows in a table's files count."""

    def __init__(self, new: Workspace, old: Workspace, name: str, search: Search) -> None:
        self._new, self._old, self._search, self._name = new, old, search, name

    def chunks(self) -> Iterator[Chunk]:
        """Yields the changes in id order."""
        with self._new.transaction():
            self._new.flush([self._name])
            now, was = self._new.catalog[self._name], self._old.catalog.get(self._name)
        listed = self._search.changed_ids(self._name, was.revision, now.revision) if was else None
        if was:
            self._check_comparable(tokens_too=listed is None)
        new = Version(self._new.storage, now, ids_in_files(now.table))
        old = Version(self._old.storage, was, ids_in_files(was.table)) if was else None
        for pair in side_by_side(new, old, listed):
            written, _, gone = difference(*pair)
            if len(ids := np.union1d(written.ids, gone)):
                yield Chunk(ids, np.isin(ids, gone), arrays.widen(now.table, written.values))

    def _check_comparable(self, tokens_too: bool) -> None:
        now, was = self._new.catalog[self._name], self._old.catalog[self._name]
        if (now.table.dim, now.table.dtype) != (was.table.dim, was.table.dtype):
            problem = f"had dim {was.table.dim} and dtype {was.table.dtype}"
        elif tokens_too and not keeps_tokens(
            self._new.storage, now.tokens, self._old.storage, was.tokens
        ):
            problem = "gave its ids other tokens"
        else:
            return
        raise InvalidValueError(
            f'table "{self._name}" {problem} in snapshot "{self._old.settings.snapshot}", so its '
            "changes cannot be listed; export the whole table"
        )


@contextmanager
def since(store: Store, name: str, snapshot: str, folder: Path) -> Iterator[Changes]:
    """The caller keeps other threads from the store. Ids may be sorted in files under `folder`."""
    new = workspace_of(store)
    settings = replace(new.settings, read_only=True, snapshot=snapshot, temporary=False)
    old = Workspace(store.path, settings, Catalog())
    old.catalog.move_files(new.catalog.file_places(), lasting=False)
    opening.open_existing(old)
    with ExitStack() as held:
        held.callback(old.close)
        scratch = held.enter_context(tempfile.TemporaryDirectory(prefix=".ssdtable-", dir=folder))
        writer = held.enter_context(closing(Workers("ssdtable-stage", 1)))
        yield Changes(new, old, name, Search(new.folder.journal, Path(scratch), writer))
