"""Iterates over batches while announcing and prefetching those that come next."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from ssdtable import _core
from ssdtable._arguments import integer
from ssdtable._eager import eager
from ssdtable.cache.table_cache import WHOLE_BATCHES
from ssdtable.errors import IdOutOfRangeError, InvalidTypeError, InvalidValueError, SsdtableWarning
from ssdtable.runtime.batch import Batch
from ssdtable.runtime.groups import Announced, Groups

_T = TypeVar("_T")

# Enough to keep the disk busy. Rows that are read any earlier only push others out for longer.
PREFETCH_DEPTH = WHOLE_BATCHES - 1

# For one of a loader's batches: each module that will look rows up, with a way to name those rows.
Upcoming = Iterable[tuple[Groups, Callable[[], Batch]]]


@dataclass
class _Waiting(Generic[_T]):
    batch: _T
    unread: list[tuple[Groups, Announced]] = field(default_factory=list)


class Lookahead(Generic[_T]):
    """Like its loader, it can be iterated once an epoch, and may have a length."""

    def __init__(
        self,
        loader: Iterable[_T],
        depth: int,
        upcoming: Callable[[_T], Upcoming],
        modules: Sequence[Groups],
    ) -> None:
        self._depth = integer("depth", depth, 0, _core.MOST_ANNOUNCED // 2)
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise InvalidTypeError(f"loader must be iterable, not {type(loader).__name__}")
        self._loader = loader
        self._upcoming = upcoming
        self._modules = modules
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[_T]:
        waiting: deque[_Waiting[_T]] = deque()
        failure = None
        try:
            batches = iter(self._loader)
            while True:
                try:
                    batch = next(batches)
                except StopIteration:
                    break
                except Exception as error:  # the batches before it are good, and come first
                    failure = error
                    break
                waiting.append(self._announce(batch, waiting))
                if len(waiting) > self._depth:
                    yield self._next(waiting)
            while waiting:
                yield self._next(waiting)
            if failure:
                raise failure
        finally:
            for groups in self._modules:
                groups.withdraw_announcements()

    @contextmanager
    def _passing_over_a_bad_batch(self) -> Iterator[None]:
        """It fails in its own forward pass, as it would without lookahead."""
        try:
            yield
        except (IdOutOfRangeError, InvalidTypeError, InvalidValueError) as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"lookahead could not prefetch a batch, so check its ids=: {error}"
                warnings.warn(message, SsdtableWarning, stacklevel=1)

    @eager
    def _announce(self, batch: _T, waiting: deque[_Waiting[_T]]) -> _Waiting[_T]:
        added = _Waiting(batch)
        for groups, name_rows in self._upcoming(batch):
            with self._passing_over_a_bad_batch():
                rows = name_rows()
                # The plan of ids on a GPU waits there for the model, as would a search behind it.
                if not rows.ids.is_cpu and len(waiting) == self._depth:
                    self._prefetch(waiting)
                added.unread.append((groups, groups.announce(rows)))
        return added

    def _prefetch(self, waiting: deque[_Waiting[_T]]) -> None:
        for near in islice(waiting, 1 + PREFETCH_DEPTH):
            unread, near.unread = near.unread, []
            for groups, announced in unread:
                with self._passing_over_a_bad_batch():
                    groups.prefetch(announced)

    @eager
    def _next(self, waiting: deque[_Waiting[_T]]) -> _T:
        self._prefetch(waiting)
        return waiting.popleft().batch
