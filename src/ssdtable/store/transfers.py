"""Moves whole tables, or blocks of them, into and out of a store, for the layers above it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ssdtable._arguments import Progress
from ssdtable._sizes import MIB, Size
from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.bulk import assembling
from ssdtable.store.bulk.assembling import Area, Block
from ssdtable.store.bulk.init import bulk_init, check_bulk_init
from ssdtable.store.bulk.load import PIECE_BYTES, Loader, load_budget
from ssdtable.store.bulk.staging import Job, staged
from ssdtable.store.rows import blocks, known
from ssdtable.store.rows.blocks import Columns
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table

__all__ = [
    "PIECE_BYTES",
    "Area",
    "Block",
    "Columns",
    "Job",
    "Loader",
    "check_bulk_init",
]

_CHUNK_BYTES = 24 * MIB


@contextmanager
def exclusive(store: Store, *, write: bool = False) -> Iterator[None]:
    """Keeps other threads from using the store for the length of the block."""
    with workspace_of(store).transactions.job(write=write):
        yield


def init_tables(
    store: Store, names: Sequence[str], size: Size, overwrite: bool, progress: Progress, job: Job
) -> None:
    """Does `Store.bulk_init` for several tables, in a way that can be resumed."""
    bulk_init(workspace_of(store), names, size, overwrite, progress, job)


@contextmanager
def loading(
    store: Store, table: Table, bounds: Table, size: Size, expected: int, overwrite: bool, job: Job
) -> Iterator[Loader]:
    """Gives a loader for about `expected` rows of `table`, which is created if need be.

    `bounds` is the table that ids are checked against, and `size` is the user's `chunk_bytes`.
    """
    space, budget = workspace_of(store), load_budget(table, size)
    with exclusive(store, write=True), staged(space, job) as staging:
        is_new = space.catalog.get(table.name) is None
        target = (
            staging.new_target(table)
            if is_new
            else staging.target_to_load(table.name, overwrite=overwrite)
        )
        yield Loader(staging, target, bounds, budget, expected)


def chunks(store: Store, name: str, *, dense: bool) -> Iterator[tuple[Ids, Floats]]:
    """Yields a table's stored rows and those in its files or, if `dense`, all of a bounded one."""
    return known.chunks(workspace_of(store), name, _CHUNK_BYTES, dense=dense)


def read_block(store: Store, columns: Columns, ids: range) -> Floats:
    with (space := workspace_of(store)).transaction():
        return blocks.read(space, columns, ids)


def write_block(store: Store, columns: Columns, ids: range, across: slice, values: Floats) -> None:
    with (space := workspace_of(store)).transaction(write=True):
        blocks.write(space, columns, ids, across, values)


def assemble(store: Store, jobs: Sequence[tuple[str, Area, Sequence[Block]]]) -> None:
    """Replaces each named table by an area of the blocks given for it: all of them or none."""
    with exclusive(store, write=True), staged(workspace_of(store)) as staging:
        staging.finish([assembling.assemble(staging, *job) for job in jobs])
