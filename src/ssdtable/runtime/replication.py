"""Keeps the ranks' copies of a table alike, by giving each the mean of all their gradients.

Invariants
- A rank sends its whole gradient, and each sums what it gathers in the order of the ranks. So all
  get the same bits, and an accumulated gradient that is averaged twice keeps its value.
- One exchange serves every replicated module of the process, so a rank that looked up only some of
  them still takes part. Modules are numbered in the order in which they were made.
- An exchange ends a backward pass, so clipping and unscaling see the mean. A step begins with a
  meeting too. It exchanges what is left over, and no row changes unless all ranks agree.
- No transaction is open during a collective.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ssdtable._eager import eager
from ssdtable.cache.tracing import traced
from ssdtable.errors import StateError
from ssdtable.runtime.collectives import several_ranks, together, world
from ssdtable.runtime.gradients import Gradients, Portion

_T = TypeVar("_T")
_Key = tuple[int, int]  # a module's number, and the index of one of its groups

_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]
_host_groups = weakref.WeakKeyDictionary()


def host_group() -> dist.ProcessGroup:
    """Returns a gloo group of all ranks. NCCL cannot carry what is in the host's memory, and on
    a group of their own, these messages are never taken for those of DistributedDataParallel.
    """
    if (everyone := world()) not in _host_groups:
        _host_groups[everyone] = dist.new_group(backend="gloo")
    return _host_groups[everyone]


def meet(purpose: str, work: Callable[[], _T]) -> list[_T]:
    """Returns every rank's result of `work`. It raises on all ranks if it fails on any."""
    outcomes = together(host_group(), lambda: (purpose, work()))
    for rank, (theirs, _) in enumerate(outcomes):
        if theirs != purpose:
            raise StateError(
                f"this rank is {purpose} while rank {rank} is {theirs}; with "
                'distributed="replicated", all ranks must make, wrap and train the same modules'
            )
    return [result for _, result in outcomes]


class Member(Protocol):
    """A module's trainer."""

    gradients: Sequence[Gradients]  # by group; there are none once the module is closed
    first_step: Callable[[], None] | None  # is called on all ranks at once, before that step

    def next_step(self) -> dict[str, dict[str, Any]]:
        """Returns, for each table that has a gradient, all else that decides its next step."""


class _Status(NamedTuple):
    unsent: list[_Key]
    step: list[dict[str, dict[str, Any]]] | None  # None during a backward pass


class Team:
    """The replicated modules of this process. It implements `optim.base.Team`."""

    def __init__(self) -> None:
        self._members: dict[int, weakref.ref[Member]] = {}
        self._numbers = count()
        self._last_pass = -1

    def add(self, member: Member) -> None:
        self._members = {n: each for n, each in self._members.items() if each()}
        self._members[next(self._numbers)] = weakref.ref(member)

    @eager
    def exchange_after_this_pass(self, *_: object) -> None:
        """It is a hook for any part of a backward pass, and may be called many times in one."""
        if (number := torch._C._current_graph_task_id()) not in (-1, self._last_pass):
            self._last_pass = number
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        self._meet(None)

    @eager
    def agree(self, stepping: Sequence[Any]) -> None:
        """Raises on every rank unless these members are about to take the same step on all."""
        if not several_ranks():
            return
        statuses = self._meet(stepping)
        # Other ranks may still be in backward passes in which this one had no part.
        while any(each.unsent or each.step is None for each in statuses):
            statuses = self._meet(stepping)
        for rank, status in enumerate(statuses):
            if (theirs := repr(status.step)) != (first := repr(statuses[0].step)):  # NaN != NaN
                raise StateError(
                    f"the copies of a replicated table would differ after this step: rank 0 has "
                    f"{first}, and rank {rank} has {theirs}; all ranks must load the same "
                    "checkpoint, follow the same schedule, and clip and scale alike"
                )
        for each in stepping:
            if prepare := each.first_step:
                each.first_step = None
                prepare()

    @eager
    def _meet(self, stepping: Sequence[Member] | None) -> list[_Status]:
        groups = {
            (number, index): gradients
            for number, reference in self._members.items()
            if (member := reference())
            for index, gradients in enumerate(member.gradients)
        }

        def status() -> _Status:
            step = None if stepping is None else [each.next_step() for each in stepping]
            return _Status([key for key, each in groups.items() if each.is_unsent()], step)

        with traced("exchange"):
            statuses = meet("exchanging gradients", status)
            if keys := sorted({key for each in statuses for key in each.unsent}):
                _average(groups, keys)
        return statuses


TEAM = Team()


def _average(groups: dict[_Key, Gradients], keys: Sequence[_Key]) -> None:
    own: list[Portion] = []

    def without_values() -> list[Portion]:
        if not groups.keys() >= set(keys):
            raise StateError("another rank trains a replicated module that this one has not open")
        own.extend(groups[key].portion() for key in keys)
        return [each._replace(values=torch.empty(0, device="cpu")) for each in own]

    by_rank = meet("exchanging ids", without_values)
    for key, ours, portions in zip(keys, own, zip(*by_rank, strict=True), strict=True):
        values = _gather(ours.values, max(len(each.ids) for each in portions))
        both = zip(portions, values, strict=True)
        groups[key].replace([each._replace(values=theirs) for each, theirs in both])


def _gather(values: Tensor, longest: int) -> list[Tensor]:
    """Returns each rank's values, divided by the number of ranks and padded to `longest` rows."""
    ranks = dist.get_world_size()
    padded = torch.nn.functional.pad(values, (0, 0, 0, longest - len(values))) / ranks
    gathered = [torch.empty_like(padded) for _ in range(ranks)]
    if longest:
        dist.all_gather(gathered, padded, host_group() if values.is_cpu else world())
    return gathered
