"""When a table's steps were committed, which dates its rows without a time in each.

A mark says that no row whose last step is at most `step` has changed since `time`. Steps above the
last mark count as happening now. So a mark may be dropped at any time, and rows only seem newer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

_PRECISION = 32  # thinning takes at most one part in this many off a row's age


class Mark(NamedTuple):
    step: int
    time: float  # in seconds since 1970


@dataclass(frozen=True)
class StepTimes:
    marks: tuple[Mark, ...] = ()  # their steps ascend, and their times never fall

    def last_step_by(self, time: float) -> int:
        """Returns the last step whose rows are no newer than `time`, or -1."""
        return max((mark.step for mark in self.marks if mark.time <= time), default=-1)

    def committed(self, step: int, now: float) -> StepTimes:
        """Marks a commit, and thins the older marks so that their number grows as a logarithm."""
        if not self.marks:
            return StepTimes((Mark(step, now),))
        if self.marks[-1].step >= step:
            return self
        marks = [*self.marks, Mark(step, max(now, self.marks[-1].time))]  # a clock can go back
        kept = marks[:2]
        for mark in marks[2:]:
            if (mark.time - kept[-2].time) * _PRECISION <= now - mark.time:
                kept.pop()
            kept.append(mark)
        return StepTimes(tuple(kept))

    def reopened(self, step: int) -> StepTimes:
        """Unmarks `step` and those after it, for rows that are given that step again."""
        kept = [mark for mark in self.marks if mark.step < step]
        if len(kept) < len(self.marks) and step - 1 > (kept[-1].step if kept else -1):
            kept.append(Mark(step - 1, self.marks[len(kept)].time))
        return StepTimes(tuple(kept))

    def to_json(self) -> dict[str, float]:
        return {str(step): time for step, time in self.marks}

    @classmethod
    def from_json(cls, data: dict[str, float]) -> StepTimes:
        return cls(tuple(sorted(Mark(int(step), time) for step, time in data.items())))
