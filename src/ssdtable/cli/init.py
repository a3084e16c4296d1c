"""`ssdtable init`."""

import time
from argparse import Namespace

from ssdtable._sizes import parse_size
from ssdtable.cli.display import print_rate, progress_bar
from ssdtable.cli.opening import opened_or_created
from ssdtable.cli.table_spec import parse_table
from ssdtable.errors import InvalidValueError
from ssdtable.store.files import checked_path
from ssdtable.store.inspection import find_table, has_seed, has_stored, table_of
from ssdtable.store.store import Store
from ssdtable.store.table import Table, check_same_shape, table_list
from ssdtable.store.tensors.from_files import FromFiles
from ssdtable.store.transfers import Job, check_bulk_init, init_tables


def run(arguments: Namespace) -> int:
    tables = table_list([parse_table(spec) for spec in arguments.table])
    path = checked_path(arguments.store)
    parse_size("--chunk-bytes", arguments.chunk_bytes)
    if arguments.lazy and arguments.overwrite:
        raise InvalidValueError("--lazy writes no rows, so it cannot go with --overwrite")
    written = [table for table in tables if table.rows is not None and not arguments.lazy]
    check_bulk_init(written, arguments.chunk_bytes, path, "--lazy creates tables of any size")

    names = {table.name: table for table in written}
    start, overwrite = time.perf_counter(), arguments.overwrite
    with opened_or_created(arguments.store, arguments.seed or 0) as store:
        for table in tables:
            if find_table(store, table.name):
                _check_existing(store, table, arguments, table.name in names)
            else:
                store.add_table(table, seed=arguments.seed)
        with progress_bar() as progress:
            job = Job({"command": [arguments.table, arguments.seed, overwrite]}, arguments.resume)
            init_tables(store, list(names), arguments.chunk_bytes, overwrite, progress, job)

    if written:
        rows = sum(table.rows or 0 for table in written)
        size = sum((table.rows or 0) * table.row_bytes for table in written)
        print_rate("Wrote", rows, size, start)
    for table in tables:
        if table.name not in names:
            print(f'Table "{table.name}" is ready; rows that are not stored are computed.')
    return 0


def _check_existing(store: Store, table: Table, arguments: Namespace, writing: bool) -> None:
    check_same_shape(table_of(store, table.name), table, f"the store at {store.path}")
    if arguments.seed is not None and not has_seed(store, table.name, arguments.seed):
        raise InvalidValueError(
            f'table "{table.name}" was created with another seed than {arguments.seed}; '
            "leave --seed out, or use a new store"
        )
    keeps_rows = isinstance(table_of(store, table.name).init, FromFiles)
    if writing and not (arguments.overwrite or keeps_rows) and has_stored(store, table.name):
        raise InvalidValueError(
            f'table "{table.name}" has stored rows; use it as it is, '
            "or pass --overwrite to replace them with initial ones"
        )
