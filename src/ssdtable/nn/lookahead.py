"""Iterates over batches while announcing those that come next."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from ssdtable.errors import IdOutOfRangeError, InvalidValueError

_T = TypeVar("_T")


class Lookahead(Generic[_T]):
    """Like its loader, it can be iterated once an epoch, and may have a length."""

    def __init__(
        self,
        loader: Iterable[_T],
        depth: int,
        announce: Callable[[_T], None],
        withdraw: Callable[[], None],
    ) -> None:
        self._loader = loader
        self._depth = depth
        self._announce = announce
        self._withdraw = withdraw

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[_T]:
        waiting: deque[_T] = deque()
        failure = None
        try:
            batches = iter(self._loader)
            while True:
                try:
                    waiting.append(next(batches))
                except StopIteration:
                    break
                except Exception as error:  # the batches before it are good, and come first
                    failure = error
                    break
                # A bad batch fails in its own forward pass, as it would without lookahead.
                with suppress(IdOutOfRangeError, InvalidValueError):
                    self._announce(waiting[-1])
                if len(waiting) > self._depth:
                    yield waiting.popleft()
            while waiting:
                yield waiting.popleft()
            if failure:
                raise failure
        finally:
            self._withdraw()
