"""What a weight needs of its module, and the ways in which it changes the module's table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ssdtable.errors import NoWeightError
from ssdtable.nn.lookups import Lookups
from ssdtable.nn.window import Part
from ssdtable.runtime.groups import Groups
from ssdtable.store import transfers, upkeep
from ssdtable.store.init import Init, stream_key
from ssdtable.store.inspection import step_of, table_of
from ssdtable.store.table import Table


class Replacing(NamedTuple):
    """Decides whether every row may be replaced at once.

    A model's constructor initialises its weights each time that it runs, and must not wipe the
    table that it has just reopened.
    """

    overwrite: bool  # the user allows it
    found_rows: bool  # the table had stored rows before its module was made
    seeded: bool  # the table's seed, and not torch's generator, decides new initial rows


class Owner(NamedTuple):
    part: Part
    groups: Groups
    lookups: Callable[..., Lookups]
    anchor: Tensor | None
    set_requires_grad: Callable[[bool], object]
    replacing: Replacing

    @property
    def table(self) -> Table:
        return table_of(self.part.store, self.part.table)

    @property
    def is_trained(self) -> bool:
        return step_of(self.part.store, self.part.table) > 0

    def check_may_replace(self, operation: str, *, if_trained: bool) -> None:
        self.groups.check(write=True)
        overwrite, found_rows, _ = self.replacing
        if not overwrite and (found_rows or (self.is_trained and not if_trained)):
            which = "was opened with stored rows" if found_rows else "has been trained"
            raise NoWeightError(
                f'{operation} would replace every row of table "{self.part.table}", which {which}; '
                "skip it when going on from a store, as offload(lambda: Model(), reopen=True) "
                "does, or make the module with overwrite=True to discard them"
            )

    def draw(
        self, operation: str, init: Init, generator: torch.Generator | None, zero_id: int | None
    ) -> None:
        """Gives the table new initial rows, and no stored ones."""
        self.check_may_replace(operation, if_trained=False)
        store, name = self.part.store, self.part.table
        key = None
        if generator is not None or not self.replacing.seeded:
            device = "cpu" if generator is None else generator.device
            seed = int(torch.randint(2**63 - 1, (), generator=generator, device=device))
            key = stream_key(seed, name)
        upkeep.start_over(store, replace(self.table, init=init, zero_id=zero_id), key)

    def read(self, ids: Tensor) -> Tensor:
        """Returns float32 rows on the CPU."""
        self.groups.check()
        return torch.from_numpy(self.part.store.read(self.part.table, ids))

    def write(self, ids: Tensor, rows: Tensor) -> None:
        self.groups.check(write=True)
        self.part.store.write(self.part.table, ids, rows)

    @contextmanager
    def editing(self, ids: Tensor) -> Iterator[Tensor]:
        """Gives rows to change in place, and then writes them."""
        with transfers.exclusive(self.part.store, write=True):
            yield (rows := self.read(ids))
            self.write(ids, rows)
