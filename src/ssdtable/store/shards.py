"""What the TorchRec plugin needs of each shard in order to treat a table's shards as one."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable._sizes import MIB
from ssdtable.store.arrays import Ids
from ssdtable.store.bulk.expiry import Limits, checked_limits
from ssdtable.store.fields import LAST_STEP
from ssdtable.store.rows.codec import Codec
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table

__all__ = ["Limits", "checked_limits"]

_CHUNK_BYTES = 8 * MIB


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


def first_step_within(store: Store, name: str, seconds: float) -> int:
    """Returns the oldest step whose rows may have been updated in the last so many seconds."""
    return workspace_of(store).catalog[name].step_times.last_step_by(time.time() - seconds) + 1


def last_steps(store: Store, name: str, first_id: int = INT64_MIN) -> Iterator[tuple[Ids, Ids]]:
    """Yields chunks of the stored ids, in order, with the step that expiry dates each by."""
    space = workspace_of(store)
    while first_id <= INT64_MAX:
        with space.transaction():
            space.flush([name])
            codec = Codec([stored := space.catalog[name]], (LAST_STEP,))
            most = max(1, _CHUNK_BYTES // (codec.widest_value + 32))
            ids, records = space.storage.scan(stored, codec, first_id, most)
        if len(ids) == 0:
            return
        first_id, last = int(ids[-1]) + 1, records.state.view(np.uint32)[:, 0].astype(np.int64)
        yield ids, np.where(last == 0, stored.written_step, last).clip(max=stored.step)
