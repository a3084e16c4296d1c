"""Expires the rows of sharded tables as `Store.expire` would those of the whole tables.

The ranks first agree on the oldest step whose rows stay and, for a budget, on the highest id that
stays among the rows of that step. Each shard is then cut there, so the sharding changes nothing.
"""

from collections.abc import Callable, Iterator
from datetime import timedelta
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
from ssdtable.store.shards import Limits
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
    """Does `Store.expire` for the tables on SSD, and counts the rows. Every rank calls it.

    `max_rows` is for a whole table, over all its shards. Without `table`, it takes all the tables
    that are not frozen.
    """
    rank, limits = rank_of(model), shards.checked_limits(steps, older_than, max_rows)
    if table is not None and table not in rank.tables:
        raise NotFoundError(f'there is no table "{table}" on SSD; there are {list(rank.tables)}')
    chosen = [rank.tables[table]] if table else [t for t in rank.tables.values() if not t.is_frozen]
    return sum(_Expiry(rank, each).run(limits) for each in chosen)


def apply_policies(rank: Rank) -> None:
    """Expires each virtual table by the lifetime that its config gives."""
    for table in rank.tables.values():
        if table.lifetime_minutes and not table.is_frozen:
            _Expiry(rank, table).run(Limits(None, 60 * table.lifetime_minutes, None))


class _Expiry:
    def __init__(self, rank: Rank, table: Declared) -> None:
        self._rank, self._table = rank, table

    def _name(self, shard: Placed) -> str:
        return shard.name(self._table.name)

    def _on_shards(self, work: Callable[[Placed], _T], *, all_bands: bool = False) -> list[_T]:
        """Returns the results of all ranks. Every band of columns has the same ids as the first."""
        own = [each for each in self._rank.own(self._table) if all_bands or each.column == 0]
        results = together(self._rank.group, lambda: list(map(work, own)))
        return [each for of_rank in results for each in of_rank]

    def run(self, limits: Limits) -> int:
        store = self._rank.store
        last = max(self._on_shards(lambda shard: step_of(store, self._name(shard))))
        first, last_id = max(0, last - limits.steps + 1) if limits.steps else 0, INT64_MAX
        if seconds := limits.seconds:
            by_clock = self._on_shards(
                lambda shard: shards.first_step_within(store, self._name(shard), seconds),
                all_bands=True,
            )
            first = max(first, min(by_clock))
        if limits.rows and (cut := self._cut_to_budget(first, last, limits.rows)):
            first, last_id = cut

        def drop(shard: Placed) -> int:
            name, dropped = self._name(shard), 0
            for ids in self._ids_at(shard, first, last_id + 1):
                store.delete(name, ids - self._table.whole.area(shard).first_id)
                dropped += len(ids)
            if (kept := step_of(store, name) - first + 1) > 0:
                dropped += store.expire(kept, table=name)
            elif seconds:  # every shard has found all of its steps too old
                dropped += store.expire(table=name, older_than=timedelta(seconds=seconds))
            return dropped if shard.column == 0 else 0

        return sum(self._on_shards(drop, all_bands=True))

    def _cut_to_budget(self, first: int, last: int, room: int) -> tuple[int, int] | None:
        """Returns the step and id of the last row that fits, unless all from `first` on do."""
        steps = range(first, last + 1)
        while steps:
            starts = steps[:: -(-len(steps) // _MOST_BINS)]
            counts = self._counts(starts)
            if counts.sum() <= room and len(steps) == last + 1 - first:
                break
            newer = counts[::-1].cumsum()[::-1] - counts
            at = int(np.argmax(newer < room))
            steps, room = steps[at * starts.step :][: starts.step], room - int(newer[at])
            if len(steps) == 1:
                return steps.start, self._nth_id_at(steps.start, room)
        return None

    def _counts(self, starts: range) -> Ids:
        """Returns how many rows were last updated in each of the spans of steps that start so."""

        def count(shard: Placed) -> Ids:
            counts = np.zeros(len(starts), np.int64)
            for _, steps in shards.last_steps(self._rank.store, self._name(shard)):
                inside = steps[(starts.start <= steps) & (steps < starts.stop)]
                np.add.at(counts, (inside - starts.start) // starts.step, 1)
            return counts

        return np.asarray(np.sum(self._on_shards(count), axis=0))

    def _nth_id_at(self, step: int, count: int) -> int:
        """Returns the id at which the rows of a step, in the order of their ids, number `count`."""
        first_id = INT64_MIN

        def lowest(shard: Placed) -> Ids:
            found = np.empty(0, np.int64)
            for ids in self._ids_at(shard, step, first_id):
                if len(found := np.append(found, ids)) >= _MOST_IDS:
                    break
            return found[:_MOST_IDS]

        while count:
            ids = np.sort(np.concatenate(self._on_shards(lowest)))[: min(count, _MOST_IDS)]
            first_id, count = int(ids[-1]) + 1, count - len(ids)
        return first_id - 1

    def _ids_at(self, shard: Placed, step: int, first_id: int) -> Iterator[Ids]:
        """Yields the whole table's ids, from `first_id` up, of a shard's rows of one step."""
        if first_id <= INT64_MAX:
            offset = self._table.whole.area(shard).first_id
            start = max(INT64_MIN, first_id - offset)
            for ids, steps in shards.last_steps(self._rank.store, self._name(shard), start):
                yield ids[steps == step] + offset
