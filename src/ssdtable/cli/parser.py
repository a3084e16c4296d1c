"""The commands and their flags. Each command's `run` is in the module of its name."""

from argparse import ArgumentParser, BooleanOptionalAction
from importlib.metadata import version

_OPTIMIZERS = ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "PartialRowwiseAdam")
_DETECTED = " (default: detected)"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="ssdtable",
        description="Embedding tables larger than memory, on SSD.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ssdtable {version('ssdtable')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("init", "create tables and write their initial rows", _init),
        ("load", "load files of vectors into a table", _load),
        ("export", "write a table to a file", _export),
        ("get", "print rows, by id or token", _get),
        ("info", "describe a store's last commit", _info),
        ("verify", "read every checksum of the last commit and the snapshots", _verify),
        ("compact", "rewrite the store without its outdated rows", _compact),
        ("publish", "make or update a read-only store for serving", _publish),
        ("relocate", "record where the files that tables start from have moved", _relocate),
        ("plan", "replay your ids, to size the cache and the disk", _plan),
        ("snapshot", "list, create, restore, delete or copy snapshots", _snapshot),
        ("doctor", "check the install, a disk and every kernel on a device", _doctor),
        ("bench", "measure this disk and device, in a temporary store", _bench),
    ):
        add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def _store(command: ArgumentParser) -> None:
    command.add_argument("store", metavar="STORE", help="the store's folder")


def _json(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")


def _tables(command: ArgumentParser, required: bool, note: str) -> None:
    command.add_argument(
        "--table",
        required=required,
        action="extend",
        nargs="+",
        metavar="NAME:ROWSxDIM[:DTYPE]",
        help=f"the tables, each as in items:1000000x128:float16; {note}",
    )


def _table(command: ArgumentParser) -> None:
    command.add_argument("--table", required=True, metavar="NAME", help="the table's name")


def _from_snapshot(command: ArgumentParser) -> None:
    note = "read this snapshot in place of the last commit"
    command.add_argument("--snapshot", metavar="S", help=note)


def _init_files(command: ArgumentParser) -> None:
    note = "look here for the files that tables start from, if they have moved; it may be repeated"
    command.add_argument("--init-files", action="append", metavar="PATH", help=note)


def _bulk(command: ArgumentParser) -> None:
    add = command.add_argument
    note = "the memory for the rows being written (default: %(default)s)"
    add("--chunk-bytes", default="64MiB", metavar="SIZE", help=note)
    add("--resume", action="store_true", help="go on from a run that was stopped")


def _header(command: ArgumentParser) -> None:
    note = "whether a CSV's first row names its columns" + _DETECTED
    command.add_argument("--header", action=BooleanOptionalAction, help=note)


def _batch_size(command: ArgumentParser) -> None:
    note = "the samples in a step (default: %(default)s)"
    command.add_argument("--batch-size", type=int, default=2048, metavar="N", help=note)


def _optimizer(command: ArgumentParser) -> None:
    note = "the tables' optimizer (default: %(default)s)"
    command.add_argument("--optimizer", default="RowwiseAdagrad", choices=_OPTIMIZERS, help=note)


def _init(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    _tables(command, True, "if ROWS is 'any', every int64 is an id")
    _bulk(command)
    add("--seed", type=int, metavar="N", help="the seed of new tables (default: the store's, or 0)")
    add("--lazy", action="store_true", help="create the tables and write no rows")
    add("--overwrite", action="store_true", help="replace stored rows")


def _load(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    add("files", nargs="+", metavar="FILE", help="a file of vectors, or a folder of such files")
    _table(command)
    note = "the format, such as npy, parquet, csv, word2vec or glove (default: from the extension)"
    add("--format", metavar="F", help=note)
    note = "the name of the tensor to load, or a pattern with * (default: the only 2-D tensor)"
    add("--tensor", metavar="KEY", help=note)
    add("--in-place", action="store_true", help="copy no rows, and read them from the files")
    note = "the column of ids, by name or by number from 0; none numbers the rows in file order"
    add("--id-column", metavar="C", help=note + _DETECTED)
    note = "the column of vectors, or FIRST:LAST if each value has its own column"
    add("--vector-column", metavar="C", help=note + _DETECTED)
    add("--string-ids", action="store_true", help="keep ids as tokens even if they are integers")
    _header(command)
    add("--dtype", metavar="D", help="the dtype of a new table: float32, float16 or bfloat16")
    add("--dry-run", action="store_true", help="print the layout and first rows; write nothing")
    _bulk(command)
    stored = command.add_mutually_exclusive_group().add_argument
    stored("--overwrite", action="store_true", help="replace all stored rows")
    stored("--merge", action="store_true", help="keep the stored rows that the input lacks")


def _export(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    add("out", metavar="OUT", help="the file to write")
    _table(command)
    note = "the format: npy, safetensors, parquet or word2vec (default: from the extension)"
    add("--format", metavar="F", help=note)
    note = "the name of the tensor in a safetensors file (default: the table's name)"
    add("--tensor", metavar="KEY", help=note)
    note = "write only the rows that were changed or deleted after this snapshot, as Parquet"
    add("--since", metavar="SNAPSHOT", help=note)
    _from_snapshot(command)
    _init_files(command)


def _get(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    _table(command)
    note = "each is taken as a token if the table has that token, and otherwise as an id"
    add("rows", nargs="+", metavar="ID_OR_TOKEN", help=note)
    add("--ids", action="store_true", help="take every ID_OR_TOKEN as an id")
    _from_snapshot(command)
    _init_files(command)
    _json(command)


def _info(command: ArgumentParser) -> None:
    _store(command)
    _json(command)
    command.add_argument("--count", action="store_true", help="read all rows, to count them")


def _verify(command: ArgumentParser) -> None:
    _store(command)
    _init_files(command)


def _compact(command: ArgumentParser) -> None:
    _store(command)
    add = command.add_argument_group("expiry, which comes first").add_argument
    add("--expire-after", type=int, metavar="N", help="drop rows not updated in the last N steps")
    add("--older-than", metavar="TIME", help="drop rows not updated in this time, such as 30d")
    add("--max-rows", type=int, metavar="N", help="keep only the N rows of each table updated last")
    add("--table", metavar="NAME", help="expire this table, in place of all trained ones")


def _publish(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    add("destination", metavar="DEST", help="a new folder, or a published store to update")
    note = "the dtype of the published rows, such as float16, int8 or int4 (default: unchanged)"
    add("--dtype", metavar="D", help=note)
    _from_snapshot(command)
    _init_files(command)


def _relocate(command: ArgumentParser) -> None:
    _store(command)
    note = "the files in their new place, or the folders that hold them"
    command.add_argument("paths", nargs="+", metavar="PATH", help=note)


def _plan(command: ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    add("ids", metavar="IDS", help="the file of ids: npy, Parquet, Arrow, CSV or a Criteo log")
    add("--dim", type=int, required=True, metavar="D", help="the number of values in a row")
    _batch_size(command)
    note = "the columns to use, by name or by number from 0 (default: all that could hold ids)"
    add("--columns", nargs="+", metavar="C", help=note)
    note = "the columns whose cells join several ids, or none"
    add("--bag-columns", nargs="+", metavar="C", help=note + _DETECTED)
    _header(command)
    note = "the most samples to read"
    add("--samples", type=int, default=10**6, metavar="N", help=note + default)
    note = "the sizes of cache to try (default: several, from one batch to every row)"
    add("--cache", nargs="+", metavar="SIZE", help=note)
    add("--dtype", default="float32", metavar="D", help="the tables' dtype" + default)
    _optimizer(command)
    note = "the number of batches that are fetched ahead"
    add("--lookahead", type=int, default=8, metavar="N", help=note + default)
    note = "the speed of training, for the bytes written a day"
    add("--steps-per-second", type=float, default=10, metavar="R", help=note + default)
    note = "the bytes that reach the SSD for each byte of rows, with compaction"
    add("--write-ratio", type=float, default=5, metavar="R", help=note + default)
    note = "the rows that the store will hold in the end (default: the distinct rows of IDS)"
    add("--stored-rows", type=int, metavar="N", help=note)
    add("--plot", metavar="OUT.png", help="draw the hit rates and the disk traffic in this file")
    _json(command)


def _snapshot(command: ArgumentParser) -> None:
    _store(command)
    actions = command.add_subparsers(dest="action", required=True, metavar="ACTION")
    _json(
        actions.add_parser(
            "list", help="show each snapshot and the disk that it holds", allow_abbrev=False
        )
    )
    for name, summary in (
        ("create", "keep the last commit under a name"),
        ("restore", "return the store to a snapshot"),
        ("delete", "remove a snapshot"),
        ("copy", "make a new store from a snapshot, as on another disk"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("name", metavar="NAME", help="the snapshot's name")
    action.add_argument("destination", metavar="DEST", help="a new or empty folder")


def _doctor(command: ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    add("path", nargs="?", default=".", metavar="PATH", help="where your stores will be" + default)
    add("--device", default="cpu", help="the device to check, such as cuda" + default)


def _bench(command: ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    note = "a folder on the disk to measure"
    add("folder", nargs="?", default=".", metavar="FOLDER", help=note + default)
    _tables(command, False, "the default is 8 tables of 1000000x64")
    _batch_size(command)
    add("--bag-size", type=int, default=8, metavar="N", help="the ids in a bag" + default)
    ids = command.add_mutually_exclusive_group().add_argument
    note = "the exponent of the ids' Zipf distribution; 0 is uniform"
    ids("--skew", type=float, default=1.05, help=note + default)
    ids("--ids", metavar="FILE.npy", help="replay these ids, of shape [n] or [n, tables]")
    add("--cache", metavar="SIZE", help="the size of the cache (default: a tenth of the tables)")
    add("--host-cache", metavar="SIZE", help="the size of a cache in RAM below a GPU's")
    add("--io-memory", default="256MiB", metavar="SIZE", help="the store's memory budget" + default)
    _optimizer(command)
    add("--device", default="cpu", help="the device to train on" + default)
    add("--engine", choices=("native", "rocksdict"), help="the storage engine")
    note = "the steps in each of three rounds"
    add("--steps", type=int, default=20, metavar="N", help=note + default)
    note = "the steps beforehand, which fill the cache"
    add("--warmup-steps", type=int, default=100, metavar="N", help=note + default)
    _json(command)
