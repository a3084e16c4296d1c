"""`ssdtable export`."""

import time
from argparse import Namespace

from ssdtable.cli.display import advising, print_rate, progress_bar
from ssdtable.cli.opening import opened_to_read
from ssdtable.formats import export


def run(arguments: Namespace) -> int:
    start, name = time.perf_counter(), arguments.table
    with advising(), opened_to_read(arguments) as store:
        with progress_bar() as progress:
            rows = export(
                store,
                name,
                arguments.out,
                format=arguments.format,
                tensor=arguments.tensor,
                since=arguments.since,
                progress=progress,
            )
        print_rate("Exported", rows, rows * store.tables[name].row_bytes, start)
    return 0
