"""One budget of cache for several modules, which are made one after another.

A module that joins sends the others back to their fewest slots, and each takes its new share at its
next batch. So their caches together never exceed the budget, and building a model allocates little.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ssdtable._sizes import Size, parse_size
from ssdtable.cache import budget
from ssdtable.cache.directory import DEVICE, HOST


class Budgets(NamedTuple):
    cache_bytes: int  # or zero, for the fewest slots
    host_cache_bytes: int  # or zero, for no such tier


NO_SHARE = Budgets(0, 0)


class Member(Protocol):
    closed: bool

    def give_up_share(self) -> None:
        """Frees its cache, and asks for a share again at its next batch."""


class Want(NamedTuple):
    """What one module would cache."""

    needs: Sequence[budget.Need]
    directory: str


class SharedCache:
    """Keeps several modules within one memory budget. Give each the same object as `cache=`.

    Every table can cache the same number of rows for each of its features. A table that fits whole
    leaves the rest of its share to the others. Adding or moving a module empties the caches of all
    of them.

    Args:
        size: All the modules' caches together take at most this many bytes.
        host_cache: Their second caches, which are in RAM between a GPU's caches and the disk,
            together take at most this many bytes. By default there are none.
    """

    def __init__(self, size: Size, host_cache: Size | None = None) -> None:
        self._whole = Budgets(
            parse_size("size", size, 1), parse_size("host_cache", host_cache or 0, 0)
        )
        self._lock = threading.Lock()
        self._wants = weakref.WeakKeyDictionary[Member, Want]()
        self._shares = weakref.WeakKeyDictionary[Member, Budgets]()

    def __repr__(self) -> str:
        return "SharedCache({}, host_cache={})".format(*self._whole)


def whole_budgets(cache: SharedCache) -> Budgets:
    return cache._whole


def check_room(cache: SharedCache, want: Want, member: Member | None = None) -> None:
    """Raises unless the budget can take a new member, or what `member` now wants."""
    with cache._lock:
        others = [each for m, each in cache._wants.items() if m is not member and not m.closed]
    _divide(cache._whole, [*others, want])


def join(cache: SharedCache, member: Member, want: Want) -> None:
    """Adds a member, or notes what it now wants. The caller is in no transaction."""
    with cache._lock:
        cache._wants[member] = want
        holders = list(cache._shares)
        cache._shares.clear()
    for holder in holders:
        holder.give_up_share()


def share_of(cache: SharedCache, member: Member) -> Budgets:
    with cache._lock:
        if not cache._shares:
            wants = {each: want for each, want in cache._wants.items() if not each.closed}
            shares = _divide(cache._whole, list(wants.values()))
            cache._shares.update(zip(wants, shares, strict=True))
        return cache._shares.get(member, NO_SHARE)


def _divide(whole: Budgets, wants: Sequence[Want]) -> list[Budgets]:
    needs = [want.needs for want in wants]
    directory = DEVICE if any(want.directory == DEVICE for want in wants) else HOST
    own = budget.shares("cache", whole.cache_bytes, needs, directory)
    return list(map(Budgets, own, budget.shares("host_cache", whole.host_cache_bytes, needs)))
