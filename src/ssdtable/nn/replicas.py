"""Modules in a job of several ranks, where each rank has its own copy of the model."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from ssdtable._eager import eager
from ssdtable.errors import (
    InvalidValueError,
    NotFoundError,
    StateError,
    StoreExistsError,
    StoreLockedError,
    UnsupportedError,
)
from ssdtable.nn import copies
from ssdtable.runtime.anchors import Anchor
from ssdtable.runtime.collectives import in_a_group, several_ranks
from ssdtable.runtime.replication import TEAM
from ssdtable.runtime.trainer import Trainer
from ssdtable.store import mirroring
from ssdtable.store.store import Store

LOCAL, REPLICATED = "local", "replicated"

_hooked: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_stores: weakref.WeakSet[Store] = weakref.WeakSet()  # that have replicated tables


def check_alone() -> None:
    """Also outside DistributedDataParallel, which may wrap only the layers after the table."""
    if several_ranks() or DistributedDataParallel._active_ddp_module is not None:
        raise UnsupportedError(
            "DistributedDataParallel cannot average a table's gradient, so each rank's table "
            'would drift apart; pass distributed="replicated" to average it, shard it with the '
            "TorchRec plugin (ssdtable.torchrec.shard), freeze it with optimizer=None, or pass "
            'distributed="local" to let ranks differ'
        )


def check_not_replicated(distributed: str | None, argument: str, when: str) -> None:
    """Refuses an argument that would change rows during `when`, and so on one rank alone."""
    if distributed == REPLICATED:
        raise UnsupportedError(
            f"{argument} changes rows during {when}, on its own rank alone, so it cannot be used "
            'with distributed="replicated"; drop it, or shard the table with the TorchRec plugin'
        )


def check_may_share(distributed: str | None, store: Store) -> None:
    if distributed == LOCAL and store in _stores:
        raise UnsupportedError(
            f"the store at {store.path} has replicated tables, so rank 0's would replace a table "
            'with distributed="local" in it; give that table a path of its own on each rank'
        )


@contextmanager
def explaining_a_clash() -> Iterator[None]:
    """Guards the opening of a store, at a path that other ranks may have been given too."""
    try:
        yield
    except (StoreExistsError, StoreLockedError) as error:
        if not several_ranks():
            raise
        raise type(error)(
            f'{error}. If all ranks were given this path, pass distributed="replicated" to give '
            "each a copy there"
        ) from None


def own_rank(distributed: str | None) -> int | None:
    """Returns the rank that a module's state belongs to, if it differs from the other ranks'."""
    return dist.get_rank() if distributed == LOCAL and several_ranks() else None


def check_own(distributed: str | None, saved_by: int | None) -> None:
    if None not in (rank := own_rank(distributed), saved_by) and rank != saved_by:
        raise InvalidValueError(
            f"the state_dict has the table of rank {saved_by}, and this is rank {rank} with "
            'distributed="local"; accelerate, Lightning and torch.distributed.checkpoint keep only '
            "one rank's, so save each rank's state_dict to a file, or under a key, of its own"
        )


def lacks_parameters(wrapper: DistributedDataParallel) -> bool:
    """Returns whether the wrapped model trains nothing but tables."""
    parameters = wrapper.module.parameters()
    return not any(each.requires_grad and not isinstance(each, Anchor) for each in parameters)


class Replica:
    """The part of a writable module with `distributed="replicated"` that deals with other ranks.

    Its tables become those of rank 0 when it is made, or at its first lookup if there was no
    process group until then, and again whenever DistributedDataParallel wraps it. If nothing has
    wrapped it by its first step, they do so then, since a constructor may have written rows.
    """

    def __init__(self, store: Store, names: Sequence[str], trainer: Trainer | None) -> None:
        self._store, self._names, self._trains = store, names, trainer is not None
        _stores.add(store)
        self._aligned = False
        self._unloaded: str | None = None  # why this rank could not load a checkpoint
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        if trainer:
            trainer.join(TEAM)
            trainer.first_step = self._align_unless_wrapped
        if several_ranks():
            self._align()

    def _align(self) -> None:
        copies.align(self._store, self._names)
        self._aligned, self._unloaded = True, None

    def _align_unless_wrapped(self) -> None:
        if self._wrapper is None:
            self._align()

    def _wrapped_by(self) -> DistributedDataParallel | None:
        return self._wrapper() if self._wrapper else None

    def wrap(self, wrapper: DistributedDataParallel) -> None:
        """Is called while DistributedDataParallel is being made around the module."""
        if not several_ranks() or self._wrapped_by() is wrapper:
            return
        if self._trains and (ranks := wrapper.process_group.size()) != dist.get_world_size():
            raise UnsupportedError(
                f'distributed="replicated" averages over all {dist.get_world_size()} ranks, and '
                f"DistributedDataParallel was given a process_group of {ranks}; give it all ranks"
            )
        self._align()
        self._wrapper = weakref.ref(wrapper)
        if self._trains and wrapper not in _hooked:
            _hooked.add(wrapper)
            wrapper.register_forward_hook(_exchange_after_backward)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Lets a rank that cannot reach a checkpoint's snapshot wait for that of rank 0."""
        try:
            yield
            self._unloaded = None
        except NotFoundError as error:
            if not several_ranks() or dist.get_rank() == 0 or self._wrapped_by():
                raise
            self._unloaded = str(error)

    def before_lookup(self) -> None:
        if not self._aligned and several_ranks():
            self._align()
        elif not self._aligned and not in_a_group() and mirroring.is_a_copy(self._store):
            raise StateError(
                f"the store at {self._store.path} is a copy that rank 0 has yet to fill; call "
                "torch.distributed.init_process_group() before the first lookup"
            )
        if self._unloaded:
            raise StateError(
                f"this rank has not loaded its table, because {self._unloaded}. Wrap the model in "
                "DistributedDataParallel after loading, and rank 0 will send its own"
            )

    def after_lookup(self, out: Tensor) -> None:
        if not (self._trains and out.grad_fn and several_ranks()):
            return
        if wrapper := self._wrapped_by():
            _check_not_joining(wrapper)
            # Activation checkpointing may repeat a lookup in a pass of its own, within another.
            if not wrapper.require_backward_grad_sync or torch._C._current_graph_task_id() >= 0:
                return
        out.grad_fn.register_prehook(TEAM.exchange_after_this_pass)


def _check_not_joining(wrapper: DistributedDataParallel) -> None:
    config = wrapper._join_config  # noqa: SLF001
    if config.enable and not config.throw_on_early_termination:
        raise UnsupportedError(
            "under DistributedDataParallel's join(), a rank that has run out of batches takes no "
            "steps, so its copy of a table would fall behind; give it empty batches, or pass "
            "throw_on_early_termination=True"
        )


@eager
def _exchange_after_backward(wrapper: DistributedDataParallel, _: Any, output: Any) -> None:
    """Makes a rank take part in the exchange even if its forward call looked nothing up."""
    if wrapper.require_backward_grad_sync:
        for each in tree_leaves(output):
            if isinstance(each, Tensor) and each.grad_fn:
                each.grad_fn.register_prehook(TEAM.exchange_after_this_pass)
