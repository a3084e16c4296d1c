"""`ssdtable compact`."""

from argparse import Namespace

from ssdtable._arguments import integer
from ssdtable._sizes import format_size
from ssdtable.cli.display import status_line
from ssdtable.store.store import Store


def run(arguments: Namespace) -> int:
    with Store.open(arguments.store) as store, status_line() as announce:
        announce("Compacting")
        before = _size(store)
        if arguments.expire_after is not None:
            steps = integer("--expire-after", arguments.expire_after, 1)
            print(f"Expired {store.expire(steps):,} rows.")
        store.compact()
        after, snapshots = _size(store), store.snapshots
    print(f"Compacted {before} to {after}.")
    if snapshots:
        print("Snapshots keep the files that they had, until they are deleted.")
    return 0


def _size(store: Store) -> str:
    return format_size(sum(file.size_bytes for file in store._database.engine.files()))
