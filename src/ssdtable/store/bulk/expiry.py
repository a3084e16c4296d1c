"""Drops the rows and counts that training has left behind. The caller is in a transaction.

Every limit comes down to a place in one order: by the step that last updated a row, and among the
rows of one step by falling id. All rows before that place go.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ssdtable._arguments import INT64_MAX, INT64_MIN, integer
from ssdtable._durations import Duration, parse_duration
from ssdtable._sizes import MIB
from ssdtable.errors import InvalidTypeError
from ssdtable.store.arrays import Ids
from ssdtable.store.engines import compaction
from ssdtable.store.fields import LAST_STEP
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access
from ssdtable.store.rows.admission import recount
from ssdtable.store.rows.codec import Codec, key_range
from ssdtable.store.workspace import Workspace

_CHUNK_BYTES = 8 * MIB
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


class Cut(NamedTuple):
    """The rows of later steps stay. Of `step` itself, the `room` lowest ids up to `last_id` do."""

    step: int
    room: int = INT64_MAX
    last_id: int = INT64_MAX


def expire(space: Workspace, names: Sequence[str], limits: Limits) -> int:
    """Returns how many rows it dropped."""
    return drop_before(space, {name: _cut(space, space.catalog[name], limits) for name in names})


def _cut(space: Workspace, stored: StoredTable, limits: Limits) -> Cut:
    steps = recent_steps(stored, limits)
    return cut_to_budget(partial(count_rows, space, stored), steps, limits.rows, _MOST_BINS)


def recent_steps(stored: StoredTable, limits: Limits) -> range:
    """Returns the steps whose rows are not too old."""
    first = max(0, stored.step - limits.steps + 1) if limits.steps else 0
    if limits.seconds:
        first = max(first, stored.step_times.last_step_by(time.time() - limits.seconds) + 1)
    return range(first, stored.step + 1)


def cut_to_budget(
    count: Callable[[range], Ids], recent: range, room: int | None, most_bins: int
) -> Cut:
    """Returns the cut that leaves at most `room` of the rows of the `recent` steps.

    `count` does what `count_rows` does, and is asked for at most `most_bins` counts at a time.
    """
    steps = recent
    while steps and room:
        starts = steps[:: -(-len(steps) // most_bins)]
        counts = count(starts)
        if steps is recent and counts.sum() <= room:
            break
        newer = counts[::-1].cumsum()[::-1] - counts
        at = int(np.argmax(newer < room))
        steps, room = steps[at * starts.step :][: starts.step], room - int(newer[at])
        if len(steps) == 1:
            return Cut(steps.start, room)
    return Cut(recent.start)


def count_rows(space: Workspace, stored: StoredTable, starts: range) -> Ids:
    """Returns how many rows were last updated in each of the spans of steps that start so."""
    counts = np.zeros(len(starts), np.int64)
    for _, steps in last_steps(space, stored):
        inside = steps[(starts.start <= steps) & (steps < starts.stop)]
        np.add.at(counts, (inside - starts.start) // starts.step, 1)
    return counts


def drop_before(space: Workspace, cuts: Mapping[str, Cut]) -> int:
    """Drops the rows before each table's cut, and counts them."""
    tables = [space.catalog[name] for name, cut in cuts.items() if cut != Cut(0)]
    dropped = {stored.number: _drop(space, stored, cuts[stored.table.name]) for stored in tables}
    if ranges := [key_range(number) for number in sorted(dropped) if dropped[number]]:
        compaction.compact(space.storage.engine, ranges, space.pause)
    return sum(dropped.values())


def _drop(space: Workspace, stored: StoredTable, cut: Cut) -> int:
    dropped, room = 0, cut.room
    for ids, steps in last_steps(space, stored):
        stale = steps <= cut.step
        spared = np.flatnonzero((steps == cut.step) & (ids <= cut.last_id))[:room]
        stale[spared], room = False, room - len(spared)
        access.delete(space, stored, ids[stale])
        dropped += int(stale.sum())
    # Ids seen once would fill the sketch in time. Any sooner, and some could never be admitted.
    if stored.counts and stored.counted_step < min(cut.step, stored.step):
        recount(space, stored.table.name)
    return dropped


def last_steps(
    space: Workspace, stored: StoredTable, first_id: int = INT64_MIN
) -> Iterator[tuple[Ids, Ids]]:
    """Yields chunks of the stored ids, in order, with the step that last updated each."""
    space.flush([stored.table.name])
    codec = Codec([stored], (LAST_STEP,))
    for ids, records in space.storage.scan_all(stored, codec, _CHUNK_BYTES, first_id):
        last = records.state.view(np.uint32)[:, 0].astype(np.int64)
        yield ids, np.where(last == 0, stored.written_step, last).clip(max=stored.step)
        space.pause()
