"""`ssdtable compact`."""

from argparse import Namespace
from typing import Any

from ssdtable._arguments import integer
from ssdtable._durations import parse_duration
from ssdtable._sizes import format_size
from ssdtable.cli.display import status_line
from ssdtable.errors import InvalidValueError
from ssdtable.store.inspection import disk_bytes, step_of
from ssdtable.store.store import Store


def run(arguments: Namespace) -> int:
    limits = _limits(arguments)
    with Store.open(arguments.store) as store, status_line() as announce:
        announce("Compacting")
        before = format_size(disk_bytes(store))
        if limits:
            print(f"Expired {store.expire(table=arguments.table, **limits):,} rows.")
            untrained = [f'"{name}"' for name in store.tables if not step_of(store, name)]
            if untrained and arguments.table is None and limits.keys() != {"steps"}:
                print(f"A table that was never trained needs --table: {', '.join(untrained)}.")
        store.compact()
        after, snapshots = format_size(disk_bytes(store)), store.snapshots
    print(f"Compacted {before} to {after}.")
    if snapshots:
        print("Snapshots keep the files that they had, until they are deleted.")
    return 0


def _limits(arguments: Namespace) -> dict[str, Any]:
    """Returns the arguments for `Store.expire`, checked under the names of their flags."""
    limits: dict[str, Any] = {}
    if arguments.expire_after is not None:
        limits["steps"] = integer("--expire-after", arguments.expire_after, 1)
    if arguments.older_than is not None:
        parse_duration("--older-than", arguments.older_than)
        limits["older_than"] = arguments.older_than
    if arguments.max_rows is not None:
        limits["max_rows"] = integer("--max-rows", arguments.max_rows, 1)
    if arguments.table is not None and not limits:
        raise InvalidValueError(
            f"--table {arguments.table} chooses whose rows expire; add --expire-after, "
            "--older-than or --max-rows, or leave it out"
        )
    return limits
