"""`ssdtable relocate`."""

from argparse import Namespace

from ssdtable.errors import InvalidValueError, StateError
from ssdtable.store import FromFiles, Store


def run(arguments: Namespace) -> int:
    with Store.open(arguments.store, init_files=arguments.paths) as store:
        inits = {n: t.init for n, t in store.tables.items() if isinstance(t.init, FromFiles)}
        if not inits:
            raise InvalidValueError(f"no table of the store at {store.path} starts from files")
        if store.read_only:
            raise StateError(
                f"the store at {store.path} is published, and so read-only; publish to it again, "
                "or have its readers pass init_files= (--init-files)"
            )
    for name, init in inits.items():
        folders = ", ".join(dict.fromkeys(str(path.parent) for path in init.paths))
        print(f'The files of table "{name}" are in {folders}.')
    return 0
