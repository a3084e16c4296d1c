"""One store from the ranks' stores."""

from ssdtable.store import Store, Table, upkeep
from ssdtable.store.files import PathLike, checked_path
from ssdtable.store.transfers import assemble
from ssdtable.torchrec.records import Records


def merge(
    path: PathLike,
    destination: PathLike,
    name: str | None = None,
    *,
    checkpoints: PathLike | None = None,
) -> None:
    """Makes a new store of a checkpoint's tables on SSD, whole and with their optimizer state.

    One process calls it, with no process group, and it must see every rank's store in `path`. It
    takes the checkpoint called `name`, or by default the newest. If the job was given
    `checkpoints=`, pass the same folder here.
    """
    root = checked_path(path)
    record = Records(root, checkpoints).required(name)
    tables = [Table(key, each.rows, each.dim, each.dtype) for key, each in record.tables.items()]
    jobs = [(key, each.area(), record.blocks(root, key)) for key, each in record.tables.items()]
    with Store.create(destination, tables) as store:
        try:
            assemble(store, jobs)
        except BaseException:
            upkeep.take_back(store)
            raise
