"""The commands and their flags. Each command's `run` is in the module of its name."""

from argparse import ArgumentParser, BooleanOptionalAction
from importlib.metadata import version

_OPTIMIZERS = ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "PartialRowwiseAdam")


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
        help=f"as in items:1000000x128:float16; {note}",
    )


def _table(command: ArgumentParser) -> None:
    command.add_argument("--table", required=True, metavar="NAME")


def _init_files(command: ArgumentParser) -> None:
    note = "a file or folder where the files that tables start from are now; it may be repeated"
    command.add_argument("--init-files", action="append", metavar="PATH", help=note)


def _bulk(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--chunk-bytes", default="64MiB", metavar="SIZE", help="memory for rows (default: 64MiB)")
    add("--resume", action="store_true", help="keep the files of a run that was stopped")


def _header(command: ArgumentParser) -> None:
    note = "whether a CSV has one; by default as it seems"
    command.add_argument("--header", action=BooleanOptionalAction, help=note)


def _init(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    _tables(command, True, "ROWS may be 'any', for every int64")
    _bulk(command)
    add("--seed", type=int, metavar="N", help="default: the store's, or 0")
    add("--lazy", action="store_true", help="create the tables and write no rows")
    add("--overwrite", action="store_true", help="replace stored rows")


def _load(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    add("files", nargs="+", metavar="FILE", help="or a folder of parts")
    _table(command)
    add("--format", metavar="F", help="by default from the extension")
    add("--tensor", metavar="KEY", help="or a pattern with *; by default the only 2-D one")
    add("--in-place", action="store_true", help="copy no rows, and read them from the files")
    add("--id-column", metavar="C", help="a name, a number from 0, or none; by default id")
    add("--vector-column", metavar="C", help="or FIRST:LAST, for a column a value")
    add("--string-ids", action="store_true", help="keep ids as tokens even if they are integers")
    _header(command)
    add("--dtype", metavar="D", help="of a new table: float32, float16 or bfloat16")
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
    add("--format", metavar="F", help="npy, safetensors, parquet or word2vec")
    add("--tensor", metavar="KEY", help="its name in a safetensors file; by default the table's")
    add("--since", metavar="SNAPSHOT", help="only the rows changed or deleted since, as Parquet")
    add("--snapshot", metavar="S", help="in place of the last commit")
    _init_files(command)


def _get(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    _table(command)
    add("rows", nargs="+", metavar="ID_OR_TOKEN", help="a token if there is one, or else an id")
    add("--ids", action="store_true", help="take them all as ids")
    add("--snapshot", metavar="S", help="in place of the last commit")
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
    add("--max-rows", type=int, metavar="N", help="keep each table's N last updated rows")
    add("--table", metavar="NAME", help="expire this table, in place of all trained ones")


def _publish(command: ArgumentParser) -> None:
    add = command.add_argument
    _store(command)
    add("destination", metavar="DEST", help="a new folder, or an earlier DEST")
    add("--dtype", metavar="D", help="such as float16, int8 or int4; by default as it is")
    add("--snapshot", metavar="S", help="in place of the last commit")
    _init_files(command)


def _relocate(command: ArgumentParser) -> None:
    _store(command)
    command.add_argument("paths", nargs="+", metavar="PATH", help="the files, or their folders")


def _plan(command: ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    add("ids", metavar="IDS", help="npy, Parquet, Arrow, CSV or a Criteo log")
    add("--dim", type=int, required=True, metavar="D")
    add("--batch-size", type=int, default=2048, metavar="N", help="samples a step" + default)
    add("--columns", nargs="+", metavar="C", help="names, or numbers from 0; by default all of ids")
    note = "those that join several ids in a cell, or none; by default as they seem"
    add("--bag-columns", nargs="+", metavar="C", help=note)
    _header(command)
    add("--samples", type=int, default=10**6, metavar="N", help="to read at most" + default)
    add("--cache", nargs="+", metavar="SIZE", help="by default from one batch to every row")
    add("--dtype", default="float32", metavar="D", help=default)
    add("--optimizer", default="RowwiseAdagrad", choices=_OPTIMIZERS, help=default)
    add("--lookahead", type=int, default=8, metavar="N", help="batches" + default)
    add("--steps-per-second", type=float, default=10, metavar="R", help=default)
    add("--write-ratio", type=float, default=5, metavar="R", help="for compaction" + default)
    add("--stored-rows", type=int, metavar="N", help="in the end; by default those of IDS")
    add("--plot", metavar="OUT.png", help="draw the curves")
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
        action.add_argument("name", metavar="NAME")
    action.add_argument("destination", metavar="DEST", help="a new or empty folder")


def _doctor(command: ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    add("path", nargs="?", default=".", metavar="PATH", help="where stores will be" + default)
    add("--device", default="cpu", help="such as cuda" + default)


def _bench(command: ArgumentParser) -> None:
    add, default = command.add_argument, " (default: %(default)s)"
    add("folder", nargs="?", default=".", metavar="FOLDER", help="on the disk to measure" + default)
    _tables(command, False, "by default 8 of 1000000x64")
    add("--batch-size", type=int, default=2048, metavar="N", help="samples a step" + default)
    add("--bag-size", type=int, default=8, metavar="N", help="ids a bag" + default)
    ids = command.add_mutually_exclusive_group().add_argument
    ids("--skew", type=float, default=1.05, help="Zipf's exponent; 0 is uniform" + default)
    ids("--ids", metavar="FILE.npy", help="recorded ids: [n], or [n, tables]")
    add("--cache", metavar="SIZE", help="default: a tenth of the tables")
    add("--host-cache", metavar="SIZE", help="in RAM, between a GPU and the disk")
    add("--io-memory", default="256MiB", metavar="SIZE", help="for RocksDB" + default)
    add("--optimizer", default="RowwiseAdagrad", choices=_OPTIMIZERS, help=default)
    add("--device", default="cpu", help=default)
    add("--engine", choices=("native", "rocksdict"))
    add("--steps", type=int, default=20, metavar="N", help="in each of three rounds" + default)
    add("--warmup-steps", type=int, default=100, metavar="N", help="to fill the cache" + default)
    _json(command)
