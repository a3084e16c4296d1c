"""`ssdtable export`."""

import time
from argparse import Namespace

from ssdtable.cli.display import print_rate, progress_bar
from ssdtable.formats import export
from ssdtable.store.store import Store


def run(arguments: Namespace) -> int:
    start, name = time.perf_counter(), arguments.table
    with Store.open(arguments.store, True, snapshot=arguments.snapshot) as store:
        with progress_bar() as progress:
            rows = export(store, name, arguments.out, format=arguments.format, progress=progress)
        print_rate("Exported", rows, rows * store.tables[name].row_bytes, start)
    return 0
