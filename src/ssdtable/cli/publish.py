"""`ssdtable publish`."""

from argparse import Namespace

from ssdtable._sizes import format_size
from ssdtable.cli.display import progress_bar
from ssdtable.store.store import Store


def run(arguments: Namespace) -> int:
    with (
        Store.open(arguments.store, True, snapshot=arguments.snapshot) as store,
        progress_bar() as bar,
    ):
        done = store.publish(arguments.destination, arguments.dtype, progress=bar)
    size = format_size(done.written_bytes)
    print(f"Published {done.written:,} new or changed rows ({size}), and deleted {done.deleted:,}.")
    for name in done.dropped:
        print(f'Dropped table "{name}", which the store no longer has.')
    return 0
