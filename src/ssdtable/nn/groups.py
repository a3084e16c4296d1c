"""A module's tables, grouped by width. Each group has one cache and one plan for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from ssdtable import _core
from ssdtable._core import Lookup, Purpose
from ssdtable.cache import budget
from ssdtable.cache.row_cache import RowCache
from ssdtable.errors import InvalidValueError, StateError
from ssdtable.kernels.protocol import Kernels
from ssdtable.nn.batch import Batch
from ssdtable.optim.base import Optimizer
from ssdtable.store.database import Database
from ssdtable.store.manifest import Layout
from ssdtable.store.table import Table

_CPU = torch.device("cpu")
_MOST_TABLES = 2**16  # a directory numbers its tables in 16 bits


@dataclass(frozen=True)
class Features:
    """How a batch's features map to tables, and to the output."""

    tables: Sequence[Table]
    table_of_feature: Sequence[int]
    means: Sequence[bool] | None  # by table; None for unpooled rows

    def __post_init__(self) -> None:
        if len(self.tables) > _MOST_TABLES:
            raise InvalidValueError(f"a module has at most {_MOST_TABLES} tables")

    def by_width(self) -> list[list[int]]:
        groups: dict[tuple[int, str], list[int]] = {}
        for index, table in enumerate(self.tables):
            groups.setdefault((table.dim, table.dtype), []).append(index)
        return list(groups.values())

    def needs(self, optimizer: Optimizer | None) -> list[budget.Need]:
        needs = []
        for members in self.by_width():
            shape, rows = self.tables[members[0]], [self.tables[i].rows for i in members]
            state_floats = sum(field.count for field in _fields(optimizer, shape.dim))
            needs.append(
                budget.Need(
                    shape.row_bytes + 4 * state_floats,
                    None if None in rows else sum(filter(None, rows)),
                    sum(map(set(members).__contains__, self.table_of_feature)),
                )
            )
        return needs

    @property
    def columns(self) -> int:
        if self.means is None:
            return self.tables[0].dim
        return sum(self.tables[table].dim for table in self.table_of_feature)

    def layout(self, members: Sequence[int]) -> _core.BatchLayout:
        starts = accumulate((self.tables[t].dim for t in self.table_of_feature), initial=0)
        of_table: dict[int, list[_core.Feature]] = {table: [] for table in members}
        for index, (table, column) in enumerate(zip(self.table_of_feature, starts, strict=False)):
            if table in of_table:
                mean = self.means is not None and self.means[table]
                of_table[table].append(_core.Feature(index, column, mean))
        tables = [
            _core.TableFeatures(self.tables[table].name, self.tables[table].rows, features)
            for table, features in of_table.items()
        ]
        pooled = self.means is not None
        return _core.BatchLayout(tables, len(self.table_of_feature), self.columns, pooled)


def _fields(optimizer: Optimizer | None, dim: int) -> Layout:
    return optimizer._fields(dim) if optimizer else ()


@dataclass(frozen=True)
class Group:
    members: list[int]  # indices into the module's tables
    dim: int
    fields: Layout
    cache: RowCache


class Groups:
    """Runs a batch through every group. Each method takes the store's lock."""

    def __init__(
        self,
        database: Database,
        features: Features,
        cache_bytes: int,
        optimizer: Optimizer | None,
        kernels: Kernels,
    ) -> None:
        self.database = database
        self.features = features
        self.kernels = kernels
        self.all: list[Group] = []
        self.closed = False
        self.cache_bytes = cache_bytes
        self._optimizer = optimizer
        self._columns = features.columns
        self._layouts: list[_core.BatchLayout] = []
        self._version = -1
        for members, count in zip(features.by_width(), self._slots(), strict=True):
            names = [features.tables[i].name for i in members]
            dim = features.tables[members[0]].dim
            fields = _fields(optimizer, dim)
            cache = RowCache(database, names, fields, count, owner=self)
            self.all.append(Group(members, dim, fields, cache))
        for group in self.all:
            database.caches.update({features.tables[i].name: group.cache for i in group.members})

    def _current(self) -> Features:
        """With the store's row counts, since a table may have grown."""
        tables = [self.database.manifest[table.name].table for table in self.features.tables]
        return replace(self.features, tables=tables)

    def _slots(self) -> list[int]:
        return budget.divide(self.cache_bytes, self._current().needs(self._optimizer))[1]

    def _follow_manifest(self) -> None:
        features = self._current()
        self._layouts = [features.layout(group.members) for group in self.all]
        for group, slots in zip(self.all, self._slots(), strict=True):
            group.cache.resize(slots)
        self._version = self.database.version

    def check(self, *, write: bool = False) -> None:
        self.database.check(write=write)
        if self.closed:
            raise StateError("the module is closed")

    def plan(self, batch: Batch) -> list[Lookup]:
        """Checks the whole batch, and changes nothing."""
        database = self.database
        with database.lock:
            self.check()
            if self._version != database.version:
                self._follow_manifest()
        ids, offsets, threads = batch.ids.numpy(), batch.offsets.numpy(), torch.get_num_threads()
        weights = None if batch.weights is None else batch.weights.detach().numpy()
        return [each.plan(ids, offsets, batch.closed, weights, threads) for each in self._layouts]

    def pool(self, lookups: Sequence[Lookup]) -> Tensor:
        out = torch.empty(lookups[0].output_rows, self._columns, dtype=torch.float32, device=_CPU)
        with self.database.lock:
            self.check()
            for group, lookup in zip(self.all, lookups, strict=True):
                self.kernels.pool(group.cache.stage(lookup.rows, Purpose.lookup), lookup, out)
        return out

    def weight_gradients(self, lookups: Sequence[Lookup], gradient: Tensor) -> Tensor:
        out = gradient.new_empty(sum(len(lookup.entries) for lookup in lookups))
        with self.database.lock:
            self.check()
            for group, lookup in zip(self.all, lookups, strict=True):
                arena = group.cache.stage(lookup.rows, Purpose.revisit)
                values = self.kernels.weight_gradients(arena, lookup, gradient)
                out[torch.from_numpy(lookup.positions())] = values
        return out

    def announce(self, batch: Batch) -> list[Lookup]:
        """Returns what to give `prefetch`."""
        lookups = self.plan(batch)
        with self.database.lock:
            self.check()
            for group, lookup in zip(self.all, lookups, strict=True):
                group.cache.announce(lookup.rows)
        return lookups

    def prefetch(self, lookups: Sequence[Lookup]) -> None:
        with self.database.lock:
            self.check()
            for group, lookup in zip(self.all, lookups, strict=True):
                group.cache.prefetch(lookup.rows)

    def withdraw_announcements(self) -> None:
        with self.database.lock:
            for group in self.all:
                group.cache.directory.withdraw_announcements()

    def close(self) -> None:
        """Hands dirty rows to the store if it can take them, and frees the caches."""
        database = self.database
        with database.lock:
            groups, self.all, self.closed = self.all, [], True
            if not (database.closed or database.inherited):
                for group in groups:
                    database.detach(group.cache)
