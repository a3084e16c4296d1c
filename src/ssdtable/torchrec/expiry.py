"""Expires the rows of sharded tables as `Store.expire` would those of the whole tables.

The ranks first agree on the oldest step whose rows stay and, for a budget, on the highest id that
stays among the rows of that step. Each shard is then cut there, so the sharding changes nothing.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from torch import nn

from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable._durations import Duration
from ssdtable.errors import NotFoundError
from ssdtable.runtime.collectives import together
from ssdtable.store import shards
from ssdtable.store.arrays import Ids
from ssdtable.store.inspection import step_of
from ssdtable.store.shards import Cut, Limits
from ssdtable.torchrec.rank import Declared, Rank
from ssdtable.torchrec.records import Placed
from ssdtable.torchrec.sharding import rank_of

# Each rank sends the others at most so many counts of steps, or ids, at a time.
_MOST_BINS = 2**16
_MOST_IDS = 2**16

_T = TypeVar("_T")


def expire(
    model: nn.Module,
    steps: int | None = None,
    *,
    table: str | None = None,
    older_than: Duration | None = None,
    max_rows: int | None = None,
) -> int:
    """Drops old rows from the tables on SSD, as `Store.expire` does, and returns how many.

    Every rank must call it, between steps. `max_rows` limits a whole table, over all its shards.
    Without `table`, the call covers the tables that have been trained and are not frozen.
    """
    rank, limits = rank_of(model), shards.checked_limits(steps, older_than, max_rows)
    if table is not None and table not in rank.tables:
        raise NotFoundError(f'there is no table "{table}" on SSD; there are {list(rank.tables)}')
    if table is not None:
        return _Expiry(rank, rank.tables[table]).run(limits)
    thawed = [_Expiry(rank, each) for each in rank.tables.values() if not each.is_frozen]
    return sum(each.run(limits) for each in thawed if each.is_trained())


def apply_policies(rank: Rank) -> None:
    """Expires each virtual table by the lifetime that its config gives."""
    for table in rank.tables.values():
        if table.lifetime_minutes and not table.is_frozen:
            _Expiry(rank, table).run(Limits(None, 60 * table.lifetime_minutes, None))


class _Expiry:
    def __init__(self, rank: Rank, table: Declared) -> None:
        self._rank, self._table = rank, table

    def _on_shards(self, work: Callable[[str, Placed], _T], *, all_bands: bool = False) -> list[_T]:
        """Gives `work` each shard's name in its store, and returns the results of all ranks.

        Every band of columns has the same ids as the first.
        """
        own = [each for each in self._rank.own(self._table) if all_bands or each.column == 0]
        name = self._table.name
        results = together(self._rank.group, lambda: [work(each.name(name), each) for each in own])
        return [each for of_rank in results for each in of_rank]

    def _offset(self, shard: Placed) -> int:
        return self._table.whole.area(shard).first_id

    def is_trained(self) -> bool:
        return any(self._on_shards(lambda name, _: step_of(self._rank.store, name)))

    def run(self, limits: Limits) -> int:
        store = self._rank.store
        own = self._on_shards(
            lambda name, _: shards.recent_steps(store, name, limits), all_bands=True
        )
        recent = range(min(each.start for each in own), max(each.stop for each in own))
        step, room, _ = shards.cut_to_budget(self._count_rows, recent, limits.rows, _MOST_BINS)
        last_id = self._nth_id_at(step, room) if room < INT64_MAX else None

        def drop(name: str, shard: Placed) -> int:
            cut = Cut(step) if last_id is None else Cut(step, last_id=last_id - self._offset(shard))
            dropped = shards.drop_before(store, name, cut)
            return dropped if shard.column == 0 else 0

        return sum(self._on_shards(drop, all_bands=True))

    def _count_rows(self, starts: range) -> Ids:
        counts = self._on_shards(lambda name, _: shards.count_rows(self._rank.store, name, starts))
        return np.asarray(np.sum(counts, axis=0))

    def _nth_id_at(self, step: int, count: int) -> int:
        """Returns the id at which the rows of a step, in the order of their ids, number `count`."""
        first_id = INT64_MIN

        def lowest(name: str, shard: Placed) -> Ids:
            start = max(INT64_MIN, first_id - (offset := self._offset(shard)))
            return shards.ids_at(self._rank.store, name, step, start, _MOST_IDS) + offset

        while count:
            ids = np.sort(np.concatenate(self._on_shards(lowest)))[: min(count, _MOST_IDS)]
            first_id, count = int(ids[-1]) + 1, count - len(ids)
        return first_id - 1
