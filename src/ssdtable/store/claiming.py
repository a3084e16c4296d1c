"""Makes a store's tables ready for a module that is being built. The caller is in a job."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ssdtable._memory import memory_limit
from ssdtable.errors import InvalidValueError, StateError
from ssdtable.store import upkeep
from ssdtable.store.init import Init
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows import access
from ssdtable.store.rows.sketch import checked_sketch_bytes
from ssdtable.store.store import Store, workspace_of
from ssdtable.store.table import Table, check_same_shape
from ssdtable.store.tensors.finding import check_same_files
from ssdtable.store.tensors.from_files import FromFiles, Places, digest_of, places_of
from ssdtable.store.workspace import Workspace


class Claim(NamedTuple):
    """What a module asks of the store."""

    tables: Sequence[Table]
    optimizer: str | None
    reset_state: bool
    seed: int | None


def claim_tables(store: Store, claim: Claim, fill: Callable[[], None]) -> Sequence[Table]:
    """Checks the tables that exist, adds the others, and calls `fill` to write their first rows.

    Returns the tables in the dtypes that the store has them in.
    """
    space = workspace_of(store)
    catalog = space.catalog
    with space.transaction():
        tables = [_checked(space, table, claim) for table in claim.tables]
        moves = [_checked_files(space, s, t.init) for t in tables if (s := catalog.get(t.name))]
    new = [table for table in tables if not catalog.get(table.name)]
    for table in new:
        store.add_table(table, seed=claim.seed)
    try:
        fill()
    except BaseException:
        with space.transaction():
            access.drop(space, [table.name for table in new])
        raise
    with space.transaction():
        for places in filter(None, moves):
            catalog.move_files(places, lasting=not store.read_only)
        for table in tables if claim.optimizer else ():
            stored = catalog[table.name]
            if (wanted := _with_admission(stored, table)) != stored.table:
                catalog.put(stored._replace(table=wanted))
    if claim.reset_state and (trained := [t.name for t in tables if catalog[t.name].optimizer]):
        upkeep.reset_state(store, trained)
    return tables


def _checked(space: Workspace, table: Table, claim: Claim) -> Table:
    catalog, where = space.catalog, f"the store at {space.folder.root}"
    if catalog.published and claim.optimizer:
        raise StateError(f"{where} is published for serving; pass optimizer=None")
    stored = catalog[table.name] if space.settings.read_only else catalog.get(table.name)
    if (
        claim.optimizer
        and (trained := _with_admission(stored, table) if stored else table).admit_after
    ):
        checked_sketch_bytes(trained)
    if not stored:
        return table
    if space.in_use(table.name):
        raise InvalidValueError(
            f'table "{table.name}" of this store belongs to another module; '
            "use that module again, close it, or give this table another name"
        )
    if (
        stored.trained_dtype == table.dtype
    ):  # a module may ask for a published table as it was trained
        table = replace(table, dtype=stored.table.dtype)
    check_same_shape(stored.table, table, where)
    if claim.optimizer and not claim.reset_state:
        stored.check_optimizer(claim.optimizer)
    return table


def _checked_files(space: Workspace, stored: StoredTable, given: Init) -> Places:
    """Checks the module's init against the table's files. Returns their paths if they moved."""
    name, recorded = stored.table.name, stored.table.init
    if isinstance(recorded, FromFiles):
        init = given if isinstance(given, FromFiles) else recorded
        check_same_files(name, recorded, init)
        space.init_files.check(name, init)
        return {} if init.paths == recorded.paths else places_of(recorded, init.paths)
    if isinstance(given, FromFiles) and stored.former_files != digest_of(given):
        start = "started from other files" if stored.former_files else f"starts from {recorded}"
        raise InvalidValueError(
            f'table "{name}" in the store at {space.folder.root} {start}, and not from {given}; '
            "use a new store or another name, or leave init= out to take the table as it is"
        )
    return {}


def _with_admission(stored: StoredTable, wanted: Table) -> Table:
    """Returns the store's table as it will be once a module that asks for `wanted` trains it."""
    table = stored.table
    if not wanted.admit_after or (
        table.admit_after == wanted.admit_after and int(table.sketch_bytes) <= memory_limit()
    ):
        return table
    size = (table if stored.counts else wanted).sketch_bytes
    return replace(table, admit_after=wanted.admit_after, sketch_bytes=size)
