"""Turns a module's backward passes and its optimizer's steps into updates of rows."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from ssdtable._eager import eager
from ssdtable.cache.device.devices import CPU
from ssdtable.cache.tracing import traced
from ssdtable.errors import SsdtableWarning
from ssdtable.kernels.plans import Transposed
from ssdtable.kernels.protocol import Terms
from ssdtable.optim.base import Binding, Optimizer
from ssdtable.runtime import fusing, scaling
from ssdtable.runtime.anchors import as_anchor, unwatched
from ssdtable.runtime.gradients import Gradients
from ssdtable.runtime.groups import Groups, Plan
from ssdtable.runtime.replication import Team
from ssdtable.runtime.updates import ModuleShare, Update

# Before the first step, this many of either suggest that step() was forgotten.
_DISCARDS_BEFORE_WARNING = 4
_PASSES_BEFORE_WARNING = 33


class Trainer:
    def __init__(
        self, groups: Groups, optimizer: Optimizer, fused: bool, if_scaled: Callable[[], None]
    ) -> None:
        """`if_scaled` is called if a GradScaler has scaled the first fused backward pass."""
        self._groups = groups
        self._fused = fused
        self._names = groups.names
        device = groups.place.device
        self.anchors = [
            as_anchor(Parameter(torch.zeros(1, dtype=torch.float32, device=device)))
            for _ in self._names
        ]
        self._binding = Binding(optimizer, self, dict(zip(self._names, self.anchors, strict=True)))
        self.gradients: Sequence[Gradients] = [
            Gradients([self.anchors[i] for i in group.members], group.dim, groups.place)
            for group in groups.all
        ]
        self.team: Team | None = None
        self.first_step: Callable[[], None] | None = None  # see `replication.Member`
        self._watching = not fused
        self._checkpointed = False
        self._may_be_scaled, self._if_scaled = fused, if_scaled
        self._passes = self._discards = 0
        self._warned: set[int] = set()  # the tables whose non-finite updates have had a warning

    def move(self, anchors: list[Parameter]) -> None:
        """Follows the groups to their device. torch may have replaced the anchors to move them."""
        self.anchors = list(map(as_anchor, anchors))
        self._binding.replace_anchors(anchors)
        for group, gradients in zip(self._groups.all, self.gradients, strict=True):
            gradients.move([anchors[i] for i in group.members], self._groups.place)

    def join(self, team: Team) -> None:
        """Has its gradients averaged with those of the other ranks from now on."""
        if self.team is None:
            self.team = team
            team.add(self)

    def next_step(self) -> dict[str, dict[str, Any]]:
        """See `replication.Member`."""
        groups, binding, steps = self._groups, self._binding, {}
        with groups.handle.transaction():
            for group, gradients in zip(groups.all, self.gradients, strict=True):
                for index, factor in zip(group.members, gradients.factors(), strict=True):
                    if factor is not None:
                        name = self._names[index]
                        _, step = groups.handle.next_step(name, binding.rule.name, group.fields)
                        steps[name] = {"step": step, "scale": factor, **binding.settings(index)}
        return steps

    def trainable(self) -> list[bool]:
        """Returns, for each table, whether its anchor requires a gradient."""
        with unwatched():
            return [anchor.requires_grad for anchor in self.anchors]

    def note_lookup(self) -> None:
        """Notes a forward call, with or without gradients."""
        if self._fused and not self._checkpointed:
            self._checkpointed = fusing.may_be_repeated()

    def expect(self, node: Node) -> None:
        """Notes the autograd node that will call `backward`."""
        if self._fused:
            fusing.expect(node)

    @eager
    def backward(self, node: Node, plan: Plan, gradient: Tensor, trainable: Sequence[bool]) -> None:
        groups = self._groups
        groups.check(write=True)
        if self._fused:
            if self._may_be_scaled and scaling.is_scaled():
                self._if_scaled()
            self._may_be_scaled = False

            def share_of(kept: Tensor) -> ModuleShare:
                return self._share(partial(self._terms, plan, kept, trainable))

            with groups.place.allocating():
                fusing.step(node, gradient, share_of, self._checkpointed)
            return
        with groups.handle.transaction(write=True), groups.place.allocating():
            if self._watching:
                self._watch_for_missing_step()
            self._terms(plan, gradient.contiguous(), trainable)
        if groups.place.device != CPU and torch._C._current_graph_task_id() >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(self._hand_over)

    @eager
    def _hand_over(self) -> None:
        """Lets the caller of `backward()` use the anchors' gradients. It runs on that one's stream.

        Backward runs on its forward call's stream, and torch makes the caller wait for that only
        when a node returns a gradient.
        """
        with self._groups.handle.transaction(checked=False):
            for gradients in self.gradients:
                gradients.follow_stream()

    def _terms(self, plan: Plan, gradient: Tensor, trainable: Sequence[bool]) -> list[Update]:
        """Adds a batch's gradient to the rows' or, if fused, returns it as updates."""
        groups, updates = self._groups, []
        with traced("backward"):
            gradient = groups.place.bring(gradient)
            for group, lookup, sums in zip(groups.all, plan.lookups, self.gradients, strict=True):
                active = [trainable[i] for i in group.members]
                if not any(active):
                    continue
                transposed = lookup.transpose(active, torch.get_num_threads())
                terms = Terms(transposed, gradient, self._scales(plan, transposed))
                if self._fused:
                    updates.append(Update(group, terms, None, active))
                else:
                    sums.add(terms, active)
        return updates

    def _scales(self, plan: Plan, transposed: Transposed) -> Tensor | None:
        weights = self._groups.weights_at(plan, transposed.positions)
        if len(transposed.shares) == 0:
            return weights
        (shares,) = self._groups.place.upload(transposed.shares)
        return shares if weights is None else weights * shares

    def close(self) -> None:
        """Drops gradients, so that an optimizer that other modules share can go on."""
        self.gradients, self.team = [], None
        for anchor in self.anchors:
            anchor.grad = None

    @eager
    def share(self) -> ModuleShare | None:
        if not any(gradients.is_pending() for gradients in self.gradients):
            return None
        self._watching = False
        return self._share(self._pending)

    def _pending(self) -> list[Update]:
        both = zip(self._groups.all, self.gradients, strict=True)
        return [Update(group, *each) for group, sums in both if (each := sums.pending())]

    def _share(self, updates: Callable[[], Sequence[Update]]) -> ModuleShare:
        return ModuleShare(self._groups, self._binding, updates, self.warn_of_non_finite)

    @eager
    def warn_of_non_finite(self, *, wait: bool = False) -> None:
        """Warns once for each table. A warning may be an error, so no change may be under way."""
        counts = self._groups.non_finite
        for index, found in (counts.exact() if wait else counts.seen()).items():
            if index not in self._warned:
                self._warned.add(index)
                warnings.warn(
                    f"a step left NaN or infinity in row {found.lowest_id} of table "
                    f'"{self._names[index]}", or in its optimizer state; check the loss and the '
                    "learning rate, then call store.reset_non_finite() to reset all such rows",
                    SsdtableWarning,
                    stacklevel=1,
                )

    def _watch_for_missing_step(self) -> None:
        self._passes += 1
        self._discards += any(gradients.was_discarded() for gradients in self.gradients)
        if self._passes >= _PASSES_BEFORE_WARNING or self._discards >= _DISCARDS_BEFORE_WARNING:
            self._watching = False
            warnings.warn(
                f'table "{self._names[0]}" has had {self._passes} backward passes and no step, so '
                "it has learned nothing yet; call module.optimizer.step(), or pass fused=True",
                SsdtableWarning,
                stacklevel=1,
            )
