"""Work that succeeds on every rank or raises on every rank, so that none is left waiting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ssdtable.errors import StateError

_T = TypeVar("_T")


def in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def several_ranks() -> bool:
    return in_a_group() and dist.get_world_size() > 1


def world() -> dist.ProcessGroup:
    if not dist.is_initialized() or dist.group.WORLD is None:
        raise StateError("call torch.distributed.init_process_group() first, even for one rank")
    return dist.group.WORLD


def together(group: dist.ProcessGroup, work: Callable[[], _T]) -> list[_T]:
    """Every rank's result."""
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * group.size()
    try:
        dist.all_gather_object(outcomes, (result, failure and repr(failure)), group)
    except RuntimeError as error:
        raise StateError(f"another rank has died or stalled: {error}") from failure or error
    if failure:
        raise failure
    for rank, (_, problem) in enumerate(outcomes):
        if problem:
            raise StateError(f"rank {rank} failed: {problem}")
    return [each for each, _ in outcomes]


def on_first_rank(group: dist.ProcessGroup, work: Callable[[], _T]) -> _T:
    return together(group, lambda: work() if group.rank() == 0 else None)[0]  # type: ignore[return-value]
