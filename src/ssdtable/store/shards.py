"""What the TorchRec plugin needs of each shard in order to treat a table's shards as one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ssdtable.store.arrays import Ids
from ssdtable.store.bulk import expiry
from ssdtable.store.bulk.expiry import Cut, Limits, checked_limits, cut_to_budget
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table

__all__ = ["Cut", "Limits", "checked_limits", "cut_to_budget"]


def optimizers_of(store: Store, names: Sequence[str]) -> set[str]:
    """Returns the names of the optimizers that have trained these tables."""
    catalog = workspace_of(store).catalog
    return {optimizer for name in names if (optimizer := catalog[name].optimizer)}


def set_admission(store: Store, wanted: Table) -> None:
    """Gives a table that was restored the `admit_after` that it is wanted with, if any."""
    with (space := workspace_of(store)).transaction(write=True):
        stored = space.catalog[wanted.name]
        if wanted.admit_after not in (None, stored.table.admit_after):
            size = (stored.table if stored.counts else wanted).sketch_bytes
            table = replace(stored.table, admit_after=wanted.admit_after, sketch_bytes=size)
            space.catalog.put(stored._replace(table=table))


def renew(store: Store, name: str) -> None:
    """Makes all of a table's rows date from the next commit."""
    with (space := workspace_of(store)).transaction(write=True):
        space.catalog.note_update(name, 0)


def recent_steps(store: Store, name: str, limits: Limits) -> range:
    """See `expiry.recent_steps`."""
    return expiry.recent_steps(workspace_of(store).catalog[name], limits)


def count_rows(store: Store, name: str, starts: range) -> Ids:
    """See `expiry.count_rows`."""
    with (space := workspace_of(store)).transaction():
        return expiry.count_rows(space, space.catalog[name], starts)


def ids_at(store: Store, name: str, step: int, first_id: int, most: int) -> Ids:
    """Returns the `most` lowest ids, from `first_id` up, of the rows that `step` last updated."""
    found = np.empty(0, np.int64)
    with (space := workspace_of(store)).transaction():
        for ids, steps in expiry.last_steps(space, space.catalog[name], first_id):
            if len(found := np.append(found, ids[steps == step])) >= most:
                break
    return found[:most]


def drop_before(store: Store, name: str, cut: Cut) -> int:
    """See `expiry.drop_before`."""
    with (space := workspace_of(store)).transaction(write=True):
        return expiry.drop_before(space, {name: cut})
