"""One module's share of a step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ssdtable._eager import eager
from ssdtable.cache.tracing import traced
from ssdtable.kernels.protocol import Steps, Sums, Terms
from ssdtable.optim.base import Binding
from ssdtable.runtime.admission import admit
from ssdtable.runtime.groups import Group, Groups
from ssdtable.store.fields import Layout


class Update(NamedTuple):
    """One group's gradient."""

    group: Group
    gradient: Terms | Sums
    factors: Tensor | None
    stepping: Sequence[bool]  # by table


class ModuleShare:
    """Implements `optim.step.Share`. `updates` is called in the step's transaction."""

    def __init__(
        self,
        groups: Groups,
        binding: Binding,
        updates: Callable[[], Sequence[Update]],
        report: Callable[[], None],
    ) -> None:
        self.handle, self.report = groups.handle, report
        self._groups, self._binding, self._updates = groups, binding, updates
        self._on_stream = groups.place.on_this_stream()
        self._stepping: dict[str, Layout] = {}
        self._changes: list[Callable[[], None]] = []

    @eager
    def prepare(self) -> None:
        groups, binding = self._groups, self._binding
        groups.check()
        with self._on_stream():
            groups.give_zeros_now(False)  # a row's first update starts from its initial values
            for group, whole, factors, stepping in self._updates():
                gradient, counts = admit(groups, group, whole)
                tables = []
                for index, steps in zip(group.members, stepping, strict=True):
                    name = groups.names[index]
                    progress = self.handle.next_step(name, binding.rule.name, group.fields)
                    tables.append(binding.table_step(index, name, *progress))
                    if steps:
                        self._stepping[name] = group.fields
                rows, tally = gradient.plan.rows, groups.non_finite.tally(group.members)
                arena = group.cache.stage(rows)
                settings = Steps(binding.rule, tables, factors, tally)
                run = groups.place.kernels.prepare_update(arena, gradient, settings)
                self._changes += [*counts, run, partial(group.cache.updated, rows, arena)]

    @eager
    def apply(self) -> None:
        if self._stepping:
            with self._on_stream(), traced("update"):
                self.handle.count_step(self._stepping, self._binding.rule.name)
                for change in self._changes:
                    change()
