"""A module's tables, grouped by width. Each group has one cache and one plan for a batch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ssdtable._eager import eager
from ssdtable.cache import budget
from ssdtable.cache.device.capture import check_not_capturing
from ssdtable.cache.device.devices import CPU, synchronize
from ssdtable.cache.table_cache import Room, TableCache
from ssdtable.cache.tracing import traced
from ssdtable.errors import StateError
from ssdtable.kernels.non_finite import NonFiniteUpdates
from ssdtable.kernels.plans import Lookup
from ssdtable.kernels.reference import ReferenceKernels
from ssdtable.optim.base import Optimizer, state_fields
from ssdtable.runtime import shared_cache
from ssdtable.runtime.batch import Batch
from ssdtable.runtime.features import Features
from ssdtable.runtime.placement import Placement
from ssdtable.runtime.planning import planner_for
from ssdtable.runtime.planning.protocol import Draft, Planner
from ssdtable.runtime.shared_cache import NO_SHARE, Budgets, SharedCache, Want
from ssdtable.store.arrays import Indices
from ssdtable.store.fields import Layout
from ssdtable.store.handle import Handle
from ssdtable.store.table import QUANTIZED, Table


class Plan(NamedTuple):
    lookups: Sequence[Lookup]  # by group
    weights: Tensor | None  # the batch's, outside autograd
    side: object  # of the placement that it was made for


class Announced(NamedTuple):
    draft: Draft
    side: object  # as in a `Plan`


@dataclass(frozen=True)
class Group:
    members: list[int]  # indices into the module's tables
    dim: int
    fields: Layout
    cache: TableCache


class Groups:
    """Runs a batch through every group. It is made in a transaction; its methods take their own."""

    def __init__(
        self,
        handle: Handle,
        features: Features,
        budgets: Budgets | SharedCache,
        optimizer: Optimizer | None,
        place: Placement,
    ) -> None:
        self.handle = handle
        self.features = features
        self.names = [table.name for table in features.tables]
        self.budgets = budgets if isinstance(budgets, Budgets) else NO_SHARE
        self._shared = None if isinstance(budgets, Budgets) else budgets
        self.place = place
        with place.allocating():
            self.non_finite = NonFiniteUpdates(features.by_width(), place.device)
        self.all: list[Group] = []
        self.closed = False
        self._optimizer = optimizer
        self._columns = features.columns
        self._planners: dict[str | None, Planner] = {}  # by a batch's `pooling`
        self._version = -1  # of the store, when the caches were last fitted to its tables
        self._withdrawn = False
        self._gives_zeros = False
        for members, slots in zip(features.by_width(), self._slots(place), strict=True):
            names, dim = [self.names[i] for i in members], features.tables[members[0]].dim
            fields, room = state_fields(optimizer, dim), self._room(members, slots, place)
            self.all.append(
                Group(members, dim, fields, TableCache(handle, names, fields, room, self))
            )
        for group in self.all:
            handle.attach(group.cache, [self.names[i] for i in group.members])

    def tables(self) -> list[Table]:
        """Returns the tables as the store has them now, since one may have grown."""
        return list(map(self.handle.table, self.names))

    def _want(self, place: Placement) -> Want:
        features = replace(self.features, tables=self.tables())
        return Want(features.needs(self._optimizer), place.directory)

    @property
    def whole_budgets(self) -> Budgets:
        """The budgets that the user gave, which may be for other modules too."""
        return shared_cache.whole_budgets(self._shared) if self._shared else self.budgets

    def join_shared_cache(self) -> None:
        """Follows the making of the groups, and any move."""
        if self._shared:
            shared_cache.join(self._shared, self, self._want(self.place))

    def give_up_share(self) -> None:
        if self.handle.is_open and not self.closed and self.budgets != NO_SHARE:
            with self.handle.transaction(), self.place.allocating():
                self.budgets, self._version = NO_SHARE, -1
                self._resize()

    def _slots(self, place: Placement) -> list[tuple[int, int]]:
        """Returns the number of slots in each group's top tier, and in its host tier."""
        needs = self._want(place).needs
        cache, host = self.budgets
        if not cache:
            return [(need.slots(0), 0) for need in needs]
        own = budget.divide("cache", cache, needs, place.device == CPU, place.directory)[1]
        below = budget.divide("host_cache", host, needs, True)[1] if host else [0] * len(own)
        return list(zip(own, below, strict=True))

    def _room(self, members: Sequence[int], slots: tuple[int, int], place: Placement) -> Room:
        shape = self.features.tables[members[0]]
        state_floats = sum(field.count for field in state_fields(self._optimizer, shape.dim))
        return place.room(slots, shape, state_floats, len(members))

    def _resize(self) -> None:
        for group, slots in zip(self.all, self._slots(self.place), strict=True):
            if slots != group.cache.slots:
                group.cache.move(self._room(group.members, slots, self.place))

    def follow_the_store(self) -> None:
        """Fits the caches to the tables as they are now, and to the module's share of a budget."""
        if self._version != self.handle.version:
            with self.handle.transaction(), self.place.allocating():
                self._enter()
                if self._shared:
                    self.budgets = shared_cache.share_of(self._shared, self)
                self._resize()
                self._planners, self._version = {}, self.handle.version

    def _planner(self, pooling: str | None) -> Planner:
        self.follow_the_store()
        if not (planner := self._planners.get(pooling)):
            with self.handle.transaction(), self.place.allocating():
                self._enter()
                features = replace(self.features, tables=self.tables()).pooled_by(pooling)
                layouts = [features.layout(group.members) for group in self.all]
                planner = self._planners[pooling] = planner_for(layouts, self.place.side)
        return planner

    def _forget_drafts(self) -> None:
        for planner in list(self._planners.values()):
            planner.forget()

    def move(self, place: Placement) -> None:
        """Moves every group to another device or, if that has no room, none."""
        if self._shared:
            shared_cache.check_room(self._shared, self._want(place), self)
            self.give_up_share()
        with self.handle.transaction():
            self._enter()
            synchronize(self.place.device)  # torch moves the anchors' gradients on this stream
            sizes = zip(self.all, self._slots(place), strict=True)
            rooms = [self._room(group.members, slots, place) for group, slots in sizes]
            with place.allocating():
                non_finite = self.non_finite.copied_to(place.device)
            self.handle.flush(self.names)
            with self.handle.failure:
                for group, room in zip(self.all, rooms, strict=True):
                    group.cache.move(room)
                self.place, self.non_finite, self._version = place, non_finite, -1
        self.join_shared_cache()

    def give_zeros(self, wanted: bool) -> None:
        """Decides whether lookups give zeros for the rows that the store would compute."""
        if wanted != self._gives_zeros:
            with self.handle.transaction(), self.place.allocating():
                self._enter()
                self.give_zeros_now(wanted)

    def give_zeros_now(self, wanted: bool) -> None:
        """Does the same in the caller's transaction."""
        if wanted != self._gives_zeros:
            for group in self.all:
                group.cache.give_zeros(wanted)
            self._gives_zeros = wanted

    def check(self, *, write: bool = False) -> None:
        """Raises unless the module and its store can be used. It needs no transaction."""
        self.handle.check(write=write)
        if self.closed:
            raise StateError("the module is closed")
        check_not_capturing(self.place.device)

    def _enter(self) -> None:
        """Begins each of its transactions."""
        if self.closed:
            self.check()
        check_not_capturing(self.place.device)
        if self._withdrawn:
            self._withdrawn = False
            for group in self.all:
                group.cache.top.directory.withdraw_announcements()

    def _draft(self, batch: Batch, upcoming: bool) -> Draft:
        planner = self._planner(batch.pooling)
        if not self.place.side:
            return planner.draft(batch)
        with self.handle.transaction():
            self._enter()
            draft = planner.draft(batch, upcoming=upcoming)
            for group, rows in zip(self.all, draft.rows, strict=True):
                group.cache.start_search(rows)
        return draft

    def plan(self, batch: Batch) -> Plan:
        """Checks the whole batch, and changes nothing."""
        weights = None if batch.weights is None else batch.weights.detach()
        with traced("plan"), self.place.allocating():
            return Plan(self._draft(batch, False).lookups(), weights, self.place.side)

    def bring(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on the module's device."""
        if tensor.device == self.place.device:
            return tensor
        with self.handle.transaction(), self.place.allocating():
            self._enter()
            return self.place.bring(tensor)

    def weights_at(self, plan: Plan, positions: Indices | Tensor) -> Tensor | None:
        """Returns those of the batch's weights, on the device. The caller is in a transaction."""
        if plan.weights is None:
            return None
        return self.place.bring(plan.weights).index_select(0, *self.place.upload(positions))

    def pool(self, plan: Plan) -> Tensor:
        """Other callers may use the store while this one waits for the disk."""
        try:
            with self.handle.transaction(), self.place.allocating():
                self._enter()
                with traced("stage"):
                    both = zip(self.all, plan.lookups, strict=True)
                    waits = [(g.cache, r) for g, each in both if (r := g.cache.request(each.rows))]
                if not waits:
                    return self._pool(plan, ready=True)
            for cache, reads in waits:
                cache.wait(reads)
            with self.handle.transaction(), self.place.allocating():
                self._enter()
                return self._pool(plan, ready=False)
        finally:
            for group in self.all:
                group.cache.end_request()

    def _pool(self, plan: Plan, ready: bool) -> Tensor:
        shape = plan.lookups[0].output_rows, self._columns
        out = torch.empty(shape, dtype=torch.float32, device=self.place.device)
        for group, lookup in zip(self.all, plan.lookups, strict=True):
            weights = None if plan.weights is None else self.weights_at(plan, lookup.positions)
            with traced("pool"):
                arena = group.cache.stage(lookup.rows, ready=ready)
                self.place.kernels.pool(arena, lookup, weights, out)
        return out

    @eager
    def weight_gradients(self, plan: Plan, gradient: Tensor) -> Tensor:
        with self.handle.transaction(), self.place.allocating():
            self._enter()
            gradient = self.place.bring(gradient)
            out = gradient.new_empty(sum(len(lookup.entries) for lookup in plan.lookups))
            for group, lookup in zip(self.all, plan.lookups, strict=True):
                arena = group.cache.stage(lookup.rows)
                rare = arena.shape.dtype in QUANTIZED  # too rare for kernels of its own
                kernels = ReferenceKernels(self.place.upload) if rare else self.place.kernels
                values = kernels.weight_gradients(arena, lookup, gradient)
                out.index_copy_(0, self.place.upload(lookup.positions)[0].long(), values)
        return out

    def announce(self, batch: Batch) -> Announced:
        """Returns what to give `prefetch`. Either of the two may raise if the batch is bad."""
        with traced("plan"), self.place.allocating():
            draft = self._draft(batch, True)
        with self.handle.transaction(), self.place.allocating():
            self._enter()
            for group, rows in zip(self.all, draft.rows, strict=True):
                group.cache.announce(rows)
        return Announced(draft, self.place.side)

    def prefetch(self, announced: Announced) -> None:
        self.check()
        draft, side = announced
        if side is not self.place.side:
            return
        if worthwhile := draft.is_worth_prefetching():
            draft.check()
        with self.handle.transaction(), self.place.allocating(), traced("prefetch"):
            self._enter()
            for group, rows in zip(self.all, draft.rows, strict=True) if worthwhile else ():
                group.cache.prefetch(rows)
            draft.keep()

    def withdraw_announcements(self) -> None:
        """Leaves the work to the next call, since a finalizer may call this on any thread."""
        self._withdrawn = True
        self._forget_drafts()

    def close(self) -> None:
        """Hands dirty rows to the store if it can take them, and frees the caches."""
        with self.handle.transaction(checked=False), ExitStack() as each_in_turn:
            groups, self.all, self.closed = self.all, [], True
            self._forget_drafts()
            for group in groups if self.handle.is_open else ():
                each_in_turn.callback(self.handle.detach, group.cache)
