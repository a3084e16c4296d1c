"""`ssdtable publish`."""

from argparse import Namespace

from ssdtable._sizes import format_size
from ssdtable.cli.display import progress_bar
from ssdtable.cli.opening import opened_to_read


def run(arguments: Namespace) -> int:
    with (
        opened_to_read(arguments) as store,
        progress_bar() as bar,
    ):
        done = store.publish(arguments.destination, arguments.dtype, progress=bar)
    size = format_size(done.written_bytes)
    print(f"Published {done.written:,} new or changed rows ({size}), and deleted {done.deleted:,}.")
    for name in done.dropped:
        print(f'Dropped table "{name}", which the store no longer has.')
    return 0
