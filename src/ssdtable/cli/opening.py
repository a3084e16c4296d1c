"""Opens the store that a command names."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from ssdtable.store import upkeep
from ssdtable.store.inspection import holds_store
from ssdtable.store.store import Store


def opened_to_read(arguments: Namespace) -> Store:
    return Store.open(
        arguments.store, True, snapshot=arguments.snapshot, init_files=arguments.init_files
    )


@contextmanager
def opened_or_created(path: str, seed: int = 0) -> Iterator[Store]:
    """A failure takes a new store back. Ctrl-C leaves it, with the files to resume from."""
    with Store.open(path) if holds_store(path) else Store.create(path, seed=seed) as store:
        try:
            yield store
        except Exception:
            upkeep.take_back(store)
            raise
