"""Finds in a store's journal the ids that may differ between two revisions of a table.

Each entry leads from a revision to the one before it, so a table's revisions form a tree, which
branches where the store was restored. The ids are those on the path between the two.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from ssdtable._sizes import MIB
from ssdtable.store.arrays import Ids
from ssdtable.store.bulk.sorter import Sorter
from ssdtable.store.journal.file import read_ids, read_index
from ssdtable.store.workers import Workers

_SORT_BYTES = 32 * MIB
_MOST_INDEXES = 256  # in memory, so that a store's tables can share them

_Lists = tuple[Path, int]  # a file, and where a table's last list is in it


class Search:
    """It takes no lock, since the writer only adds whole files and removes them."""

    def __init__(self, journal: Path, scratch: Path, writer: Workers) -> None:
        self._scratch, self._writer, self._sorts = scratch, writer, 0
        self._index = lru_cache(_MOST_INDEXES)(read_index)
        self._files: dict[str, Path] = {}
        with suppress(OSError):
            self._files = {path.name.partition("-")[2]: path for path in journal.iterdir()}

    def changed_ids(self, name: str, old: str | None, new: str | None) -> Iterator[Ids] | None:
        """Returns ascending chunks of distinct ids, or None if the journal cannot tell."""
        if not (old and new) or (path := self._path(name, old, new)) is None:
            return None
        self._sorts += 1
        sorter = Sorter(self._scratch / f"changed-{self._sorts}", 0, _SORT_BYTES, self._writer)
        try:
            for lists in path:
                for ids in read_ids(*lists):
                    sorter.add(ids, np.empty((len(ids), 0), np.uint8))
        except OSError:
            return None
        return (ids for ids, _ in sorter.sorted())

    def _path(self, name: str, old: str, new: str) -> list[_Lists] | None:
        back = self._ancestors(name, new, {old})
        forth = self._ancestors(name, old, set(back))
        if (meeting := list(forth)[-1]) not in back:
            return None
        steps = [*list(back.values())[: list(back).index(meeting) + 1], *forth.values()]
        return list(filter(None, steps))

    def _ancestors(self, name: str, revision: str, ends: set[str]) -> dict[str, _Lists | None]:
        """Goes back until one of `ends`. Gives each revision with the lists that led back to it."""
        found: dict[str, _Lists | None] = {revision: None}
        with suppress(KeyError, OSError):
            while revision not in ends:
                file = self._files[revision]
                revision, last_list = self._index(file, revision)[name]
                found[revision] = file, last_list
        return found
