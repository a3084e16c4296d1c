"""`ssdtable load`."""

import time
from argparse import Namespace

from ssdtable.cli.display import print_rate, progress_bar
from ssdtable.cli.opening import opened_or_created
from ssdtable.formats import load

_PASSED_ON = (
    "format", "tensor", "id_column", "vector_column", "string_ids", "header", "dtype",
    "chunk_bytes", "overwrite", "merge", "resume", "in_place",
)  # fmt: skip


def run(arguments: Namespace) -> int:
    start, options = time.perf_counter(), {name: getattr(arguments, name) for name in _PASSED_ON}
    with opened_or_created(arguments.store) as store, progress_bar() as progress:
        loaded = load(store, arguments.table, arguments.files, progress=progress, **options)
    table = loaded.table
    rows = "any int64 as an id" if table.rows is None else f"{table.rows:,} rows"
    if loaded.note:
        print(f"Read {loaded.note.encode(errors='backslashreplace').decode()}.")
    print(f'Table "{table.name}" has {rows}, at dim {table.dim} in {table.dtype}.')
    if loaded.repeated_tokens:
        print(f"Repeated tokens: {loaded.repeated_tokens:,}. Each names the last of its rows.")
    if arguments.in_place:
        print("Its rows stay in the files, so those must not be changed or removed.")
    else:
        print_rate("Loaded", loaded.rows, loaded.rows * table.row_bytes, start)
    return 0
