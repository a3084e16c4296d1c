"""The commands and their flags. Each command's `run` is in the module of its name."""

import argparse
from importlib.metadata import version


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ssdtable", description="Embedding tables larger than memory, on SSD."
    )
    parser.add_argument("--version", action="version", version=f"ssdtable {version('ssdtable')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("store", metavar="STORE", help="the store's folder")
        return added

    init = command("init", "create tables and write their initial rows")
    init.add_argument(
        "--table",
        required=True,
        action="extend",
        nargs="+",
        metavar="NAME:ROWSxDIM[:DTYPE]",
        help="as in items:1000000x128:float16; ROWS may be 'any', for every int64",
    )
    init.add_argument(
        "--chunk-bytes", default="64MiB", metavar="SIZE", help="memory for rows (default: 64MiB)"
    )
    init.add_argument("--seed", type=int, metavar="N", help="default: the store's, or 0")
    init.add_argument("--lazy", action="store_true", help="create the tables and write no rows")
    init.add_argument("--overwrite", action="store_true", help="replace stored rows")

    info = command("info", "describe a store's last commit")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.add_argument(
        "--count", action="store_true", help="count stored rows, which reads them all"
    )
    return parser
