"""Turns a module's backward passes and its optimizer's steps into updates of rows."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ssdtable import _core
from ssdtable.errors import SsdtableWarning
from ssdtable.nn.gradients import Gradients
from ssdtable.nn.groups import Group, Groups
from ssdtable.optim.base import Optimizer

# Before the first step, this many of either suggest that step() was forgotten.
_DISCARDS_BEFORE_WARNING = 4
_PASSES_BEFORE_WARNING = 33


class _Update(NamedTuple):
    group: Group
    plan: _core.Transposed
    gradient: Tensor
    factors: Sequence[float | None]  # by table; None for those that take no step


class Trainer:
    def __init__(self, groups: Groups, optimizer: Optimizer, fused: bool) -> None:
        self._groups = groups
        self._optimizer = optimizer
        self._fused = fused
        self._names = [table.name for table in groups.features.tables]
        self.anchors = [
            Parameter(torch.zeros(1, dtype=torch.float32, device="cpu")) for _ in self._names
        ]
        self._first_param_group = optimizer._bind(
            self, dict(zip(self._names, self.anchors, strict=True))
        )
        self._gradients = [
            Gradients([self.anchors[i] for i in group.members], group.dim, groups.kernels)
            for group in groups.all
        ]
        self._watching = not fused
        self._passes = self._discards = 0

    def backward(
        self, lookups: Sequence[_core.Lookup], gradient: Tensor, trainable: Sequence[bool]
    ) -> None:
        with self._groups.database.lock:
            self._groups.check(write=True)
            if self._watching:
                self._watch_for_missing_step()
            updates = []
            for group, lookup, sums in zip(self._groups.all, lookups, self._gradients, strict=True):
                active = [trainable[i] for i in group.members]
                if not any(active):
                    continue
                plan = lookup.transpose(active, torch.get_num_threads())
                if self._fused:
                    updates.append(_Update(group, plan, gradient, [a or None for a in active]))
                else:
                    sums.add(plan, gradient, active)
            self._apply(updates)

    def close(self) -> None:
        """Drops gradients, so that an optimizer that other modules share can go on."""
        self._gradients = []
        for anchor in self.anchors:
            anchor.grad = None

    def step(self) -> None:
        self._watching = False
        with self._groups.database.lock:
            pending = [gradients.pending() for gradients in self._gradients]
            if any(pending):
                self._groups.check(write=True)
                both = zip(self._groups.all, pending, strict=True)
                self._apply([_Update(group, *each[0], each[1]) for group, each in both if each])

    def _apply(self, updates: Sequence[_Update]) -> None:
        """All that can fail comes first, so that a step is taken whole or not at all."""
        if not updates:
            return
        database, kernels, rule = self._groups.database, self._groups.kernels, self._optimizer._rule
        steps = [self._table_steps(update) for update in updates]
        arenas = [u.group.cache.stage(u.plan.rows, _core.Purpose.revisit) for u in updates]
        with database.changing():
            for (group, plan, gradient, factors), arena, step in zip(
                updates, arenas, steps, strict=True
            ):
                for index, factor in zip(group.members, factors, strict=True):
                    if factor is not None:
                        self._count_step(self._names[index], group)
                kernels.update(arena, plan, gradient, self._fused, rule, step)
                group.cache.updated(plan.rows, arena)
            database.steps += 1

    def _table_steps(self, update: _Update) -> list[_core.TableStep]:
        steps = []
        for index, factor in zip(update.group.members, update.factors, strict=True):
            table = self._groups.database.manifest[self._names[index]]
            table.check_optimizer(self._optimizer._rule.name)
            param_group = self._first_param_group + index
            steps.append(self._optimizer._table_step(param_group, table, float(factor or 0)))
        return steps

    def _count_step(self, name: str, group: Group) -> None:
        database = self._groups.database
        table = database.manifest[name]
        # A table takes its optimizer at its first step, so opening a module changes nothing.
        adopts = table.optimizer is None or table.fields != group.fields
        if adopts:
            table.train_with(self._optimizer._rule.name, group.fields)
        table.step += 1
        database.touch(table, redefined=adopts)

    def _watch_for_missing_step(self) -> None:
        self._passes += 1
        self._discards += any(gradients.was_discarded() for gradients in self._gradients)
        if self._passes >= _PASSES_BEFORE_WARNING or self._discards >= _DISCARDS_BEFORE_WARNING:
            self._watching = False
            warnings.warn(
                f'table "{self._names[0]}" has had {self._passes} backward passes and no step, so '
                "it has learned nothing yet; call module.optimizer.step(), or pass fused=True",
                SsdtableWarning,
                stacklevel=1,
            )
