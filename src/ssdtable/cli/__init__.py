"""The `ssdtable` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ssdtable.cli.parser import build_parser
from ssdtable.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    arguments: argparse.Namespace = build_parser().parse_args(argv)
    try:
        # Imported late, so that --help does not wait for NumPy.
        status: int = import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print(f"ssdtable: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ssdtable: interrupted; the store is at its last commit", file=sys.stderr)
        return 130
    return status
