"""Keeps a store's record of where its tables' files are. The caller is in a transaction."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ssdtable.errors import InvalidValueError
from ssdtable.store.manifest import StoredTable
from ssdtable.store.table import Table
from ssdtable.store.tensors import finding
from ssdtable.store.tensors.from_files import FromFiles, digest_of, places_of
from ssdtable.store.workspace import Workspace


def find(tables: Iterable[Table], places: Sequence[Path]) -> dict[str, Path]:
    """Finds all these tables' files, first among `places`. Returns their paths by hash."""
    inits = {table.init: table.name for table in tables if isinstance(table.init, FromFiles)}
    found: dict[str, Path] = {}
    for init, name in inits.items():
        found |= finding.find_files(name, init, places)
    return found


def check_given(space: Workspace, stored: StoredTable, given: object) -> dict[str, Path]:
    """Checks the init that a caller has for an existing table, and the files that it will need.

    Returns the paths that the caller has for those files, by hash.
    """
    name, recorded = stored.table.name, stored.table.init
    if isinstance(recorded, FromFiles):
        init = given if isinstance(given, FromFiles) else recorded
        finding.check_same_files(name, recorded, init)
        space.init_files.check(name, init)
        return {} if init.paths == recorded.paths else places_of(init)
    if isinstance(given, FromFiles) and stored.copied_from != digest_of(given):
        start = "was copied from other files" if stored.copied_from else f"starts from {recorded}"
        raise InvalidValueError(
            f'table "{name}" in the store at {space.folder.root} {start}, and not from {given}; '
            "use a new store or another name, or leave init= out to take the table as it is"
        )
    return {}
