"""Drops the rows and counts that training has left behind. The caller is in a transaction.

Every limit comes down to a place in one order: by the step that last updated a row, and among the
rows of one step by falling id. All rows before that place go.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ssdtable._arguments import INT64_MAX, integer
from ssdtable._durations import Duration, parse_duration
from ssdtable.errors import InvalidTypeError
from ssdtable.store.arrays import Ids
from ssdtable.store.engines import compaction
from ssdtable.store.fields import LAST_STEP
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access
from ssdtable.store.rows.admission import recount
from ssdtable.store.rows.codec import Codec, key_range
from ssdtable.store.workspace import Workspace

_MOST_BINS = 2**20  # of steps; a table that has taken more steps is read once more


class Limits(NamedTuple):
    """A row goes if any one of them says so."""

    steps: int | None
    seconds: float | None
    rows: int | None


def checked_limits(steps: int | None, older_than: Duration | None, max_rows: int | None) -> Limits:
    if steps is None and older_than is None and max_rows is None:
        raise InvalidTypeError('expire needs a limit: steps, older_than="30d" or max_rows=')
    return Limits(
        None if steps is None else integer("steps", steps, 1),
        None if older_than is None else parse_duration("older_than", older_than),
        None if max_rows is None else integer("max_rows", max_rows, 1),
    )


class _Cut(NamedTuple):
    """The rows of later steps stay, and so do the `room` lowest ids of `step` itself."""

    step: int
    room: int = INT64_MAX


def expire(space: Workspace, names: Sequence[str], limits: Limits) -> int:
    """Returns how many rows it dropped."""
    tables, now = [space.catalog[name] for name in names], time.time()
    dropped = {stored.number: _expire(space, stored, limits, now) for stored in tables}
    if ranges := [key_range(number) for number in sorted(dropped) if dropped[number]]:
        compaction.compact(space.storage.engine, ranges, space.pause)
    return sum(dropped.values())


def _expire(space: Workspace, stored: StoredTable, limits: Limits, now: float) -> int:
    first = 0  # the oldest step whose rows are not too old
    if limits.steps:
        first = max(first, stored.step - limits.steps + 1)
    if limits.seconds:
        first = max(first, stored.step_times.last_step_by(now - limits.seconds) + 1)
    cut = _Cut(first)
    if limits.rows:
        cut = _cut_to_budget(space, stored, first, limits.rows) or cut
    if cut == _Cut(0):
        return 0
    dropped, room = 0, cut.room
    for ids, steps in _last_steps(space, stored):
        stale, tied = steps < cut.step, np.flatnonzero(steps == cut.step)
        stale[tied[room:]] = True
        room = max(0, room - len(tied))
        access.delete(space, stored, ids[stale])
        dropped += int(stale.sum())
    # Ids seen once would fill the sketch in time. Any sooner, and some could never be admitted.
    if stored.counts and stored.counted_step < min(cut.step, stored.step):
        recount(space, stored.table.name)
    return dropped


def _cut_to_budget(space: Workspace, stored: StoredTable, first: int, room: int) -> _Cut | None:
    """Returns the cut that leaves `room` rows, if there are more than that from step `first` on."""
    low, high = first, stored.step + 1  # the cut is at one of these steps
    while low < high:
        width = -(-(high - low) // _MOST_BINS)
        counts = np.zeros(-(-(high - low) // width), np.int64)
        for _, steps in _last_steps(space, stored):
            np.add.at(counts, (steps[(low <= steps) & (steps < high)] - low) // width, 1)
        newer = counts[::-1].cumsum()[::-1] - counts
        if newer[0] + counts[0] <= room:
            break
        at = int(np.argmax(newer < room))
        low, high = low + at * width, min(high, low + (at + 1) * width)
        room -= int(newer[at])
        if width == 1 or counts[at] == room:
            return _Cut(low, room if width == 1 else INT64_MAX)
    return None


def _last_steps(space: Workspace, stored: StoredTable) -> Iterator[tuple[Ids, Ids]]:
    """Yields chunks of the stored ids, in order, with the step that last updated each."""
    space.flush([stored.table.name])
    for ids, records in space.storage.scan_all(stored, Codec([stored], (LAST_STEP,))):
        last = records.state.view(np.uint32)[:, 0].astype(np.int64)
        yield ids, np.where(last == 0, stored.written_step, last).clip(max=stored.step)
        space.pause()
