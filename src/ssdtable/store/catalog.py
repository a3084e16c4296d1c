"""The manifest of an open store. Only the catalog changes it, and it notes every change itself.

Changes are made inside a transaction. Any thread may read, since entries are immutable and each is
in place before `version` moves on.
"""

import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ssdtable.errors import InvalidValueError, NotFoundError
from ssdtable.store import init
from ssdtable.store.fields import Layout
from ssdtable.store.manifest import Manifest, Publication, StoredTable, file_places
from ssdtable.store.table import QUANTIZED, Table, check_fits_files
from ssdtable.store.tensors.from_files import Places


class Catalog:
    def __init__(self, seed: int = 0, published: Publication | None = None) -> None:
        self.version = 0  # moves on when a table's shape, number or layouts may have changed
        self.generation = 0  # moves on when the whole manifest is replaced
        self.changed = False  # since the last commit
        self.steps = 0  # taken since the last commit
        self._entries: dict[str, StoredTable] = {}
        self._rest = Manifest(seed, str(uuid.uuid4()), {}, 1, {}, published)
        self._tables: tuple[int, Mapping[str, Table]] = 0, MappingProxyType({})
        self._told: Places = {}  # where files are, whatever a commit says

    @property
    def seed(self) -> int:
        return self._rest.seed

    @property
    def meta(self) -> Mapping[str, Any]:
        return self._rest.meta

    @property
    def published(self) -> Publication | None:
        return self._rest.published

    @property
    def tables(self) -> Mapping[str, Table]:
        """The tables by name, as they are now. Later changes do not show in the mapping."""
        if self._tables[0] != (version := self.version):
            self._tables = version, MappingProxyType({s.table.name: s.table for s in self})
        return self._tables[1]

    def manifest(self) -> Manifest:
        return self._rest._replace(tables=self._entries.copy())

    def __iter__(self) -> Iterator[StoredTable]:
        return iter(list(self._entries.values()))

    def get(self, name: str) -> StoredTable | None:
        return self._entries.get(name)

    def __getitem__(self, name: str) -> StoredTable:
        if not isinstance(name, str) or name not in self._entries:
            known = ", ".join(f'"{known}"' for known in self.tables) or "no tables"
            shown = f'"{name}"' if isinstance(name, str) else repr(name)
            raise NotFoundError(f"there is no table {shown}; the store has {known}")
        return self._entries[name]

    def take_numbers(self, count: int = 1) -> int:
        """Returns the first of `count` numbers that have never started a key."""
        first = self._rest.next_number
        self._rest = self._rest._replace(next_number=first + count)
        return first

    def draft(self, table: Table, seed: int | None = None) -> StoredTable:
        """Returns the entry for a new table, which counts once it is given to `put`."""
        if table.name in self._entries:
            raise InvalidValueError(f'the store already has a table "{table.name}"')
        if table.dtype in QUANTIZED and not self.published:
            raise InvalidValueError(
                f'table "{table.name}" cannot be {table.dtype}; make it of floats, and publish it'
            )
        if not self.published:  # a table that is published may have grown
            check_fits_files(table)
        whole = table.shard.of if table.shard else table.name
        key = init.stream_key(self.seed if seed is None else seed, whole)
        return StoredTable(table, self.take_numbers(), key)

    def put(self, stored: StoredTable, revision: str | None = None) -> None:
        """Adds or redefines a table. Only an exact copy of a committed table has a `revision`."""
        self._entries[stored.table.name] = stored._replace(revision=revision)
        self.changed = True
        self.version += 1

    def remove(self, name: str) -> None:
        del self._entries[name]
        self.changed = True
        self.version += 1

    def grow(self, name: str, rows: int | None) -> None:
        old, new = self[name].table, replace(self[name].table, rows=rows)
        if new.rows is not None and (old.rows is None or new.rows < old.rows):
            raise InvalidValueError(
                f'table "{name}" has rows={old.rows}, and cannot shrink to {new.rows}'
            )
        self.put(self[name]._replace(table=new))

    def file_places(self) -> Places:
        """Returns where the files that tables start from are."""
        return {**self._told, **file_places(self)}

    def move_files(self, places: Places, *, lasting: bool) -> None:
        """Gives files these paths. No row changes, and only a `lasting` move needs a commit."""
        self._told = {**self._told, **places}
        for stored in self if places else ():
            if (now := stored.with_files_at(places)) is not stored:
                self._entries[stored.table.name] = now
                self.changed |= lasting
                self.version += 1

    def note_change(self, name: str | None = None, **counters: Any) -> None:
        """Notes that a table's rows, or only the store's files, have changed."""
        if name is not None:
            self._entries[name] = self._entries[name]._replace(revision=None, **counters)
        self.changed = True

    def note_update(self, name: str, step: int) -> None:
        """Notes that rows now count as updated at `step`, which may have been committed before."""
        self.note_change(name, step_times=self._entries[name].step_times.reopened(step))

    def train_with(self, name: str, optimizer: str, fields: Layout) -> None:
        stored = self._entries[name]
        if (trained := stored.trained_with(optimizer, fields)) is not stored:
            self.put(trained)

    def count_step(self, tables: Mapping[str, Layout], optimizer: str) -> None:
        """A table takes its optimizer at its first step, so opening a module changes nothing."""
        for name, fields in tables.items():
            self.train_with(name, optimizer, fields)
            self.note_change(name, step=self._entries[name].step + 1)
        self.steps += 1

    def set_meta(self, meta: Mapping[str, Any]) -> None:
        self._rest, self.changed = self._rest._replace(meta=meta), True

    def set_publication(self, publication: Publication) -> None:
        """Records a published store's counts, which wait for a commit that has another cause."""
        self._rest = self._rest._replace(published=publication)

    def seal(self, commit_id: str) -> Manifest:
        """Returns the manifest for a commit, whose id becomes the changed tables' revision."""
        now = time.time()
        for stored in self:
            if stored.revision is None:
                times = stored.step_times.committed(stored.step, now)
                sealed = stored._replace(revision=commit_id, step_times=times)
                self._entries[stored.table.name] = sealed
        return self.manifest()

    def mark_saved(self) -> None:
        self.changed, self.steps = False, 0

    def adopt(self, manifest: Manifest, *, uncommitted: bool) -> None:
        """Replaces everything. An `uncommitted` manifest is a snapshot's, of any store."""
        places = self.file_places() if uncommitted else self._told
        self._entries = {name: s.with_files_at(places) for name, s in manifest.tables.items()}
        self._rest = manifest._replace(
            tables={},
            uuid=self._rest.uuid if uncommitted else manifest.uuid,
            next_number=max(manifest.next_number, self._rest.next_number),
        )
        self.changed, self.steps = uncommitted, 0
        self.generation += 1
        self.version += 1
